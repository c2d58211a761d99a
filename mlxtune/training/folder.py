"""A run's folder: who may use it, what happens to an earlier run's files, and saved adapters."""

import fcntl
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, finalize

from mlxtune import notices
from mlxtune.atomic import PARTIAL, replacing
from mlxtune.config import OutputSettings
from mlxtune.config.stored import VALIDATION_ROWS_FILE, run_folder
from mlxtune.data.ledger import Ledger
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError, MlxtuneError, as_option
from mlxtune.events import Event
from mlxtune.model import adapter_files
from mlxtune.output import metrics, rollouts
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

_IMPORT_ROOT = Path(__file__).parents[2]  # Where another process finds this copy of mlxtune.
_RUN_FILES = (
    checkpoint.FILE,
    adapter_files.WEIGHTS_FILE,
    SETTINGS_FILE,
    BEST_FOLDER,
    TEMPLATE_FILE,
    EVALUATION_FILE,
    ROWS_FILE,
    VALIDATION_ROWS_FILE,
    reference.WEIGHTS_FILE,
    reference.TABLE_FILE,
    metrics.FILE,
    rollouts.FILE,
    REPORT_FILE,
    TENSORBOARD_FOLDER,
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
        self.is_open = False
        self._settings = settings
        self._checkpoint_path = path / checkpoint.FILE
        self._lock: int | None = None  # The folder's file descriptor, while it is locked.
        self._is_in_use = False
        self._holds_this_run = False  # Whether its checkpoint is that of this run.
        self._has_events = False
        self._last_seen: tuple[int, ...] | None = None  # The checkpoint's version when unlocked.
        self._descriptions: dict[str, bytes] = {}
        self._copies: dict[Path, tuple[int, ...] | None] = {}  # With the versions that were saved.
        self._reports = Throttle()
        _check_writable(path)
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
        """Keep a newer trainer in the same process from taking the folder over."""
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
        """Open the checkpoint to continue from, if any. Raises rather than lose one by accident."""
        resumes = self._settings.resume or self._holds_this_run
        found = None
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
            notices.warn(
                "nothing-to-resume", f"{self.path} has nothing to resume, so the run starts anew."
            )
        self.is_open = False
        self._holds_this_run = found is not None
        self.saved_at = found.done if found else 0
        return found

    def describe(
        self,
        settings: str,
        template: str | None,
        run: dict[str, Any],
        ledger: Callable[[], Ledger],
    ) -> None:
        """Take note of what is stored with the run. The `ledger` is made only to be written."""
        self._descriptions = {SETTINGS_FILE: settings.encode()}
        if template is not None:
            self._descriptions[TEMPLATE_FILE] = template.encode()
        self._run = run
        self._ledger = ledger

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
        if not self._holds_this_run:
            self._set_earlier_run_aside()
        self._write_descriptions(self.path)
        self._keep_ledger()
        self.is_open = True

    def rewind(self, progress: Progress) -> None:
        """Forget the events and episodes that came after the point from which the run goes on."""
        if self._holds_this_run:
            metrics.rewind(self.path / metrics.FILE, progress.done, progress.still_to_report)
            rollouts.rewind(self.path / rollouts.FILE, progress.done)
            notices.inform("resuming", f"Resuming after iteration {progress.done}.")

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
        """Make the error for a folder that `is_gone`."""
        return MlxtuneError(
            f"Stopped, because the run's folder {self.path} was deleted or moved. Leave it in"
            " place while the run trains."
        )

    def check(self) -> None:
        """Raise if the folder is gone. Call it before writing, as another may have its path."""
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
        self.saved_at = 0
        self.is_open = True
        notices.warn(
            "folder-made-again",
            f"{self.path} was made again, without its earlier saves and metrics.",
        )
        return True

    def save(self, trained: Arrays, numbered: int | None) -> Path:
        """Write the adapter and return its file. With `numbered`, keep a copy of that iteration."""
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
        self, updater: Updater, progress: Progress, data: str, choices: dict[str, Any]
    ) -> None:
        """Write the checkpoint. `data` is the training data's fingerprint."""
        run = self._run | {"data": data} | choices
        checkpoint.save(self._checkpoint_path, updater, progress, run)
        self.saved_at = progress.done
        self._holds_this_run = True

    def save_best(self, trained: Arrays) -> None:
        self.check()
        self._write_descriptions(self.path / BEST_FOLDER)
        adapter_files.save_weights(trained, self.path / BEST_FOLDER / adapter_files.WEIGHTS_FILE)

    def save_copy(self, trained: Arrays, folder: Path) -> None:
        """Write the adapter into another folder, as mlx-lm loads it."""
        weights = folder / adapter_files.WEIGHTS_FILE
        earlier = _run_files_in(folder)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Choose another name for the adapter's folder.")
        is_a_run = any(file.name in (checkpoint.FILE, metrics.FILE) for file in earlier)
        if is_a_run or run_folder(folder) != folder.resolve():
            raise InputError(
                f"{folder} holds a run. Call save() without a path for this trainer's own folder,"
                " or choose another."
            )
        has_adapter = weights.exists() or (folder / SETTINGS_FILE).exists()
        is_own_copy = self._copies.get(folder.resolve(), ()) == _version(weights)
        if has_adapter and not is_own_copy:
            if not self._is_origin_of(folder):
                raise InputError(f"{folder} holds another run's adapter. Choose another folder.")
            aside = _set_aside(earlier)
            notices.warn(
                "earlier-copy-moved", f"The copy of an earlier trainer was moved to {aside}."
            )
        self._write_descriptions(folder)
        self._ledger().write(folder / ROWS_FILE)
        adapter_files.save_weights(trained, weights)
        self._copies[folder.resolve()] = _version(weights)

    def request_report(self) -> None:
        """Write the report, or have that done later if a loop asks for it too often."""
        self._reports.request(self._write_report)

    def record(self, event: Event) -> None:
        """Add an event to the run's metrics, if the folder is open."""
        if self.is_open:
            self.check()
            metrics.append(self.path / metrics.FILE, event)
            self._has_events = True

    def record_episodes(self, iteration: int, episodes: Sequence[rollouts.Episode]) -> None:
        """Add the episodes that an iteration has trained on to the run's rollouts."""
        self.check()
        rollouts.append(self.path / rollouts.FILE, iteration, episodes)

    def _set_earlier_run_aside(self) -> None:
        earlier = _run_files_in(self.path) + self._numbered()
        if earlier:
            aside = _set_aside(earlier)
            notices.warn("earlier-run-moved", f"The files of an earlier run were moved to {aside}.")

    def _check_finished(self) -> None:
        """Refuse to replace an unfinished run, unless `overwrite` is set."""
        if self._settings.overwrite:
            return
        found = Checkpoint.open(self._checkpoint_path)
        if found.is_unfinished:
            raise InputError(
                f"{self.path} holds an unfinished run, saved at iteration {found.done:,}. Continue"
                f" it with {as_option('resume')}, or start again with {as_option('overwrite')}."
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

    def _write_descriptions(self, folder: Path) -> None:
        for name in self._descriptions:
            self._write_description(folder / name)

    def _write_description(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(self._descriptions[path.name])

    def _write_report(self) -> None:
        """Write the report in a process of its own, since this one may be out of memory."""
        command = [sys.executable, "-P", "-m", "mlxtune", "report", str(self.path.absolute())]
        import_paths = [str(_IMPORT_ROOT)]
        if inherited := os.environ.get("PYTHONPATH"):
            import_paths.append(inherited)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
        try:
            subprocess.run(command, env=environment, capture_output=True, check=True, timeout=300)
        except (OSError, subprocess.SubprocessError):
            notices.warn("no-report", "The report could not be written. mlxtune report says why.")
        else:
            notices.inform("report", f"The report is in {self.path / REPORT_FILE}.")

    def _numbered(self) -> list[Path]:
        """List the adapters that were saved under an iteration's number, oldest first."""
        found = []
        for file in self.path.iterdir():
            if match := _NUMBERED.fullmatch(file.name):
                found.append((int(match[1]), file))
        return [file for _, file in sorted(found)]

    def _release(self) -> None:
        if self._lock is not None:
            self._last_seen = _version(self._checkpoint_path)
            self._lock = None
            self.is_open = False
            self._unlock()

    def _hold(self) -> None:
        """Lock the folder. The system drops the lock when the process ends, however it ends."""
        holder = _holders.get(self.path.resolve())
        if holder and not holder._is_in_use:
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
            notices.warn(
                "folder-not-locked",
                f"{self.path} cannot be locked against other runs: {error.strerror}.",
            )
        self._lock = descriptor
        _holders[self.path.resolve()] = self
        self._unlock = finalize(self, os.close, descriptor)
        _delete_partial_files(self.path)
        _delete_partial_files(self.path / BEST_FOLDER)


def _check_writable(path: Path) -> None:
    """Raise unless the path, or else its nearest parent that exists, is a writable folder."""
    existing = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(
            f"adapter_path: {existing} is not a folder that can be written to. Choose another."
        )


def _run_files_in(folder: Path) -> list[Path]:
    return [folder / name for name in _RUN_FILES if (folder / name).exists()]


def _delete_partial_files(folder: Path) -> None:
    """Delete what writes that were cut short have left."""
    for leftover in folder.glob(PARTIAL + "*"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def _version(file: Path) -> tuple[int, ...] | None:
    """Return what changes whenever the file is written, or None if there is none."""
    if not file.exists():
        return None
    status = file.stat()
    return status.st_ino, status.st_mtime_ns


def _set_aside(files: list[Path]) -> Path:
    """Move files of one folder into a new `earlier-N` in it, and return that."""
    places = (files[0].parent / f"earlier-{n}" for n in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    aside.mkdir()
    for file in files:
        file.rename(aside / file.name)
    return aside
