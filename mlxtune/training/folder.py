"""A run's folder: who may use it, what happens to an earlier run's files, and saved adapters."""

import dataclasses
import fcntl
import itertools
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, finalize

from mlxtune.atomic import PARTIAL, replacing
from mlxtune.config import OutputSettings
from mlxtune.config.stored import run_folder
from mlxtune.data.ledger import Ledger
from mlxtune.engine import Plan
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError, MlxtuneError, switch
from mlxtune.events import Event
from mlxtune.model import adapter_files
from mlxtune.output import metrics
from mlxtune.places import (
    BEST_FOLDER,
    EVALUATION_FILE,
    REPORT_FILE,
    ROWS_FILE,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TENSORBOARD_FOLDER,
)
from mlxtune.session import checkpoint, reference
from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.progress import Progress
from mlxtune.session.updates import Updater
from mlxtune.training.throttle import Throttle

log = logging.getLogger(__name__)

_HOME = Path(__file__).parents[2]
_OURS = (
    *(checkpoint.FILE, adapter_files.WEIGHTS_FILE, SETTINGS_FILE, BEST_FOLDER, TEMPLATE_FILE),
    *(EVALUATION_FILE, ROWS_FILE),
    *(reference.WEIGHTS_FILE, reference.TABLE_FILE, metrics.FILE, REPORT_FILE, TENSORBOARD_FOLDER),
)
_NUMBERED = re.compile(r"(\d{7,})_" + re.escape(adapter_files.WEIGHTS_FILE))


_holders: WeakValueDictionary[Path, "RunFolder"] = WeakValueDictionary()  # Within this process.


class RunFolder:
    """The folder in `adapter_path`, locked against other runs.

    Nothing is written before `open`, so a mistake leaves no trace. Leaving it as a context writes
    the report and unlocks it.
    """

    def __init__(self, settings: OutputSettings) -> None:
        self.path = path = Path(settings.adapter_path)
        self.saved_at = 0
        self.is_open = self._is_in_use = False
        self._settings, self._checkpoint_path = settings, path / checkpoint.FILE
        self._lock: int | None = None
        self._holds_this_run = self._has_events = False
        self._last_seen: tuple[int, ...] | None = None
        self._descriptions: dict[str, bytes] = {}
        self._copies: dict[Path, tuple[int, ...] | None] = {}  # With the versions that were saved.
        self._reports = Throttle()
        existing = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"adapter_path: {existing} is not a folder that can be written to. Choose another."
            )
        if path.is_dir():
            self._hold()

    def __enter__(self) -> None:
        self._has_events = False

    def __exit__(self, *_: object) -> None:
        try:
            if self._has_events and not self.is_gone:
                self._reports.run(self._write_report)
        finally:
            self._release()

    @contextmanager
    def in_use(self, release_on_error: bool = False) -> Iterator[None]:
        """Outside this, a newer trainer in the same process may take the folder over."""
        self._is_in_use = True
        try:
            yield
        except BaseException:
            if release_on_error:
                self._release()
            raise
        finally:
            self._is_in_use = False

    def to_resume(self) -> Checkpoint | None:
        """The checkpoint to continue from. Refuses to lose one by accident."""
        resumes, found = self._settings.resume or self._holds_this_run, None
        if self._checkpoint_path.exists() and resumes:
            found = Checkpoint.open(self._checkpoint_path)
        elif self._checkpoint_path.exists():
            self._check_finished()
        elif resumes and (self.path / adapter_files.WEIGHTS_FILE).exists():
            raise InputError(
                f"Cannot resume {self.path}: it has no {checkpoint.FILE}. To train its adapter"
                " further, name that in resume_adapter_file instead."
            )
        elif resumes:
            log.warning("%s has nothing to resume, so the run starts anew.", self.path)
        self.is_open, self._holds_this_run = False, bool(found)
        self.saved_at = found.done if found else 0
        return found

    def describe(
        self,
        settings: str,
        template: str | None,
        run: dict[str, Any],
        ledger: Callable[[], Ledger],
    ) -> None:
        """What is stored with the run. The `ledger` of its rows is made only to be written."""
        texts = {SETTINGS_FILE: settings, TEMPLATE_FILE: template}
        self._descriptions = {k: text.encode() for k, text in texts.items() if text is not None}
        self._run, self._ledger = run, ledger

    def open(self) -> None:
        """Make room for a new run, or go on with this one. Nothing of an earlier one is lost."""
        if self.is_open:
            return
        if self._lock is None:  # Another run may have been here since we looked.
            if self._holds_this_run and self._last_seen != _version(self._checkpoint_path):
                raise InputError(
                    f"{self.path} has been changed by another run since this trainer used it. Make"
                    " a new trainer, or save this one's adapter elsewhere with save(path)."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self._hold()
            if not self._holds_this_run and self._checkpoint_path.exists():
                self._check_finished()
        earlier = [self.path / name for name in _OURS if (self.path / name).exists()]
        if not self._holds_this_run and (earlier := earlier + self._numbered()):
            log.warning("The files of an earlier run were moved to %s.", _set_aside(earlier))
        for name in self._descriptions:
            self._write_description(self.path / name)
        self._keep_ledger()
        self.is_open = True

    def rewind(self, progress: Progress) -> None:
        """Forget the events that came after the point from which the run goes on."""
        if self._holds_this_run:
            metrics.rewind(self.path / metrics.FILE, progress.done, progress.still_to_report)
            log.info("Resuming after iteration %d.", progress.done)

    def set_best_aside(self) -> Path | None:
        """Keep the best adapter from being replaced. Returns where it is now."""
        best = self.path / BEST_FOLDER
        return _set_aside([best]) / BEST_FOLDER if best.exists() else None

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
        try:
            self.path.mkdir(parents=True)
            self._release()
            self._hold()
        except (OSError, InputError):
            return False
        self.saved_at, self.is_open = 0, True
        log.warning("%s was made again, without its earlier saves and metrics.", self.path)
        return True

    def save(self, trained: Arrays, numbered: int | None) -> Path:
        self.check()
        for name in self._descriptions:
            if not (self.path / name).exists():
                self._write_description(self.path / name)
        self._keep_ledger()
        if numbered is not None:
            adapter_files.save_weights(
                trained, self.path / f"{numbered:07d}_{adapter_files.WEIGHTS_FILE}"
            )
        adapter_files.save_weights(trained, self.path / adapter_files.WEIGHTS_FILE)
        if limit := self._settings.save_total_limit:
            for file in self._numbered()[:-limit]:
                file.unlink()
        return self.path / adapter_files.WEIGHTS_FILE

    def save_checkpoint(
        self, updater: Updater, progress: Progress, data: str, plan: Plan, is_cached: bool
    ) -> None:
        run = self._run | {"data": data, "plan": dataclasses.asdict(plan), "is_cached": is_cached}
        checkpoint.save(self._checkpoint_path, updater, progress, run)
        self.saved_at, self._holds_this_run = progress.done, True

    def save_best(self, trained: Arrays) -> None:
        self.check()
        for name in self._descriptions:
            self._write_description(self.path / BEST_FOLDER / name)
        adapter_files.save_weights(trained, self.path / BEST_FOLDER / adapter_files.WEIGHTS_FILE)

    def save_copy(self, trained: Arrays, folder: Path) -> None:
        """Write the adapter into another folder, as mlx-lm loads it."""
        weights = folder / adapter_files.WEIGHTS_FILE
        earlier = [folder / name for name in _OURS if (folder / name).exists()]
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Choose another name for the adapter's folder.")
        is_a_run = any(file.name in (checkpoint.FILE, metrics.FILE) for file in earlier)
        if is_a_run or run_folder(folder) != folder.resolve():
            raise InputError(
                f"{folder} holds a run. Call save() without a path for this trainer's own folder,"
                " or choose another."
            )
        has_adapter = weights.exists() or (folder / SETTINGS_FILE).exists()
        if has_adapter and self._copies.get(folder.resolve(), ()) != _version(weights):
            if not self._is_origin_of(folder):
                raise InputError(f"{folder} holds another run's adapter. Choose another folder.")
            log.warning("The copy of an earlier trainer was moved to %s.", _set_aside(earlier))
        for name in self._descriptions:
            self._write_description(folder / name)
        self._ledger().write(folder / ROWS_FILE)
        adapter_files.save_weights(trained, weights)
        self._copies[folder.resolve()] = _version(weights)

    def request_report(self) -> None:
        """Write the report, or have that done later if a loop asks for it too often."""
        self._reports.request(self._write_report)

    def record(self, event: Event) -> None:
        if self.is_open:
            self.check()
            metrics.append(self.path / metrics.FILE, event)
            self._has_events = True

    def _check_finished(self) -> None:
        if (
            not self._settings.overwrite
            and (found := Checkpoint.open(self._checkpoint_path)).is_unfinished
        ):
            raise InputError(
                f"{self.path} holds an unfinished run, saved at iteration {found.done:,}. Continue"
                f" it with {switch('resume')}, or start again with {switch('overwrite')}."
            )

    def _is_origin_of(self, copy: Path) -> bool:
        """Tell whether a trainer with this `adapter_path` saved the adapter in `copy`."""
        try:
            stored = json.loads((copy / SETTINGS_FILE).read_bytes())
            origin = Path(stored["mlxtune_working_directory"], stored["adapter_path"])
        except (OSError, ValueError, KeyError, TypeError):
            return False
        return origin.resolve() == self.path.resolve()

    def _keep_ledger(self) -> None:
        if not (self.path / ROWS_FILE).exists():
            self._ledger().write(self.path / ROWS_FILE)

    def _write_description(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(self._descriptions[path.name])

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

    def _release(self) -> None:
        if self._lock is not None:
            self._last_seen, self._lock, self.is_open = _version(self._checkpoint_path), None, False
            self._unlock()

    def _hold(self) -> None:
        """The system drops this lock when the process ends, however it ends."""
        if (holder := _holders.get(self.path.resolve())) and not holder._is_in_use:
            holder._release()  # As when a notebook's cell is run again.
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
        self._lock, _holders[self.path.resolve()] = descriptor, self
        self._unlock = finalize(self, os.close, descriptor)
        for folder in (self.path, self.path / BEST_FOLDER):
            for leftover in folder.glob(PARTIAL + "*"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def _version(file: Path) -> tuple[int, ...] | None:
    """Return what changes whenever the file is written, or None if there is none."""
    status = file.stat() if file.exists() else None
    return status and (status.st_ino, status.st_mtime_ns)


def _set_aside(files: list[Path]) -> Path:
    """Move files of one folder into a new `earlier-N` in it, and return that."""
    places = (files[0].parent / f"earlier-{n}" for n in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    aside.mkdir()
    for file in files:
        file.rename(aside / file.name)
    return aside
