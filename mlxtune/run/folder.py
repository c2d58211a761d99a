"""A run's folder: who may use it, what happens to an earlier run's files, and saved adapters."""

import fcntl
import itertools
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Self

from mlxtune import metrics
from mlxtune.atomic import PARTIAL, replacing
from mlxtune.config import Config
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError, MlxtuneError
from mlxtune.events import Event
from mlxtune.model import adapters
from mlxtune.places import (
    BEST_FOLDER,
    REPORT_FILE,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TENSORBOARD_FOLDER,
)
from mlxtune.run import checkpoint, reference
from mlxtune.run.checkpoint import Checkpoint, Progress

log = logging.getLogger(__name__)

_HOME = Path(__file__).parents[2]
_OURS = (
    *(checkpoint.FILE, adapters.WEIGHTS_FILE, SETTINGS_FILE, BEST_FOLDER, TEMPLATE_FILE),
    *(reference.WEIGHTS_FILE, reference.TABLE_FILE, metrics.FILE, REPORT_FILE, TENSORBOARD_FOLDER),
)
_NUMBERED = re.compile(r"(\d{7,})_" + re.escape(adapters.WEIGHTS_FILE))


class RunFolder:
    """Nothing is written before `begin` or `resume`, so a mistake leaves no trace."""

    def __init__(self, config: Config) -> None:
        self.path = path = Path(config.adapter_path)
        self.checkpoint_path = path / checkpoint.FILE
        self._config = config
        self._lock: int | None = None
        self._has_events = False
        self._descriptions: dict[str, bytes] = {}
        existing = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"adapter_path: {existing} is not a folder that can be written to. Choose another."
            )

    def __enter__(self) -> Self:
        if self.path.is_dir():
            self._hold()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._has_events and not self.is_gone:
                self._write_report()
        finally:
            if self._lock is not None:
                os.close(self._lock)

    def to_resume(self, resume: bool) -> Checkpoint | None:
        """The checkpoint to continue from. Refuses to lose one by accident."""
        if not self.checkpoint_path.exists():
            if resume and (self.path / adapters.WEIGHTS_FILE).exists():
                raise InputError(
                    f"Cannot resume {self.path}: it has no {checkpoint.FILE}. To train its adapter"
                    " further, name that in resume_adapter_file instead."
                )
            if resume:
                log.warning("%s has nothing to resume, so the run starts anew.", self.path)
            return None
        if self._config.overwrite and not resume:
            return None
        found = Checkpoint.open(self.checkpoint_path)
        if not resume and found.progress.done and not found.progress.finished:
            raise InputError(
                f"{self.path} holds an unfinished run, saved at iteration {found.progress.done:,}."
                " Continue it with --resume, or start again with --overwrite."
            )
        return found if resume else None

    def begin(self) -> None:
        """Make room for a new run. Nothing of an earlier one is lost."""
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._hold()
            self.to_resume(False)  # Another run may have been here since we looked.
        earlier = [self.path / name for name in _OURS if (self.path / name).exists()]
        if earlier := earlier + self._numbered():
            log.warning("The files of an earlier run were moved to %s.", self._set_aside(earlier))

    def set_best_aside(self) -> Path | None:
        """Keep the best adapter from being replaced. Returns where it is now."""
        best = self.path / BEST_FOLDER
        return self._set_aside([best]) / BEST_FOLDER if best.exists() else None

    @property
    def is_gone(self) -> bool:
        """Whether the path no longer leads to the folder that this run holds."""
        assert self._lock is not None
        try:
            return not os.path.samestat(os.fstat(self._lock), self.path.stat())
        except OSError:
            return True

    def gone_error(self) -> MlxtuneError:
        return MlxtuneError(
            f"Stopped, because the run's folder {self.path} was deleted or moved. Leave it in"
            " place while the run trains."
        )

    def check(self) -> None:
        """Call this before writing, since another run's folder may have taken the path."""
        if self.is_gone:
            raise self.gone_error()

    def recreate(self) -> bool:
        """Replace a folder that is gone, unless something else is in its place."""
        former = self._lock
        assert former is not None
        try:
            self.path.mkdir(parents=True)
            self._hold()
        except (OSError, InputError):
            return False
        os.close(former)
        return True

    def resume(self, progress: Progress) -> None:
        metrics.rewind(
            self.path / metrics.FILE, progress.done, progress.validated_at == progress.done
        )
        log.info("Resuming after iteration %d.", progress.done)

    def describe(self, config: Config, keys: list[str], template: str | None) -> None:
        """Store the settings, and a template that the model itself does not have."""
        adapters.save_config(config, keys, self.path)
        self._descriptions = {SETTINGS_FILE: (self.path / SETTINGS_FILE).read_bytes()}
        if template is not None:
            self._descriptions[TEMPLATE_FILE] = template.encode()
            self._write_description(self.path / TEMPLATE_FILE)

    def save(self, trained: Arrays, numbered: int | None) -> Path:
        self.check()
        for name in self._descriptions:
            if not (self.path / name).exists():
                self._write_description(self.path / name)
        if numbered is not None:
            adapters.save_weights(trained, self.path / f"{numbered:07d}_{adapters.WEIGHTS_FILE}")
        adapters.save_weights(trained, self.path / adapters.WEIGHTS_FILE)
        if limit := self._config.save_total_limit:
            for file in self._numbered()[:-limit]:
                file.unlink()
        return self.path / adapters.WEIGHTS_FILE

    def save_best(self, trained: Arrays) -> None:
        """As a folder that mlx-lm loads."""
        self.check()
        self._write_description(self.path / BEST_FOLDER / SETTINGS_FILE)
        adapters.save_weights(trained, self.path / BEST_FOLDER / adapters.WEIGHTS_FILE)

    def record(self, event: Event) -> None:
        self.check()
        metrics.append(self.path / metrics.FILE, event)
        self._has_events = True

    def _write_description(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.parent.mkdir(exist_ok=True)
            partial.write_bytes(self._descriptions[path.name])

    def _set_aside(self, files: list[Path]) -> Path:
        places = (self.path / f"earlier-{n}" for n in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        for file in files:
            file.rename(aside / file.name)
        return aside

    def _write_report(self) -> None:
        """In a process of its own: ours may have stopped for lack of memory."""
        command = [sys.executable, "-P", "-m", "mlxtune", "report", str(self.path.absolute())]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_HOME), os.environ.get("PYTHONPATH")]))
        }
        try:
            subprocess.run(command, env=environment, capture_output=True, check=True, timeout=300)
        except (OSError, subprocess.SubprocessError):
            log.warning("The report could not be written. mlxtune report says why.")
        else:
            log.info("The report is in %s.", self.path / REPORT_FILE)

    def _numbered(self) -> list[Path]:
        matches = (_NUMBERED.fullmatch(file.name) for file in self.path.iterdir())
        return [self.path / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]

    def _hold(self) -> None:
        """The system drops this lock when the process ends, however it ends."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose another adapter_path."
            ) from None
        except OSError as error:
            log.warning("%s cannot be locked against other runs: %s.", self.path, error.strerror)
        self._lock = descriptor
        for folder in (self.path, self.path / BEST_FOLDER):
            for leftover in folder.glob(PARTIAL + "*"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
