"""Build an export beside its place, and move it there only when all of it is on the disk."""

import fcntl
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mlxtune import notices
from mlxtune.atomic import flush, is_sidecar
from mlxtune.errors import TerminatedError

# It is not hidden, so that the user sees what a killed export has left.
_UNFINISHED = "mlxtune-unfinished-export-"


@contextmanager
def staged(place: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder to, which is then renamed to `place`.

    What is written beside that path ends up beside `place`.
    """
    place.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(place.parent)
    with _signals_raising(), _locked_scratch(place.parent) as scratch:
        yield scratch / place.name
        for path in scratch.rglob("*"):
            if not is_sidecar(path):
                flush(path)  # Some file systems find only now that they are full.
        (scratch / place.name).replace(place)
        for path in list(scratch.iterdir()):
            if not is_sidecar(path):
                path.replace(place.with_name(path.name))
        flush(place.parent)


@contextmanager
def _locked_scratch(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder, with a lock that marks it as in use.

    The system drops the lock however the process ends.
    """
    while True:
        with ExitStack() as stack:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=parent))
            with suppress(OSError):  # Where nothing can be locked, nothing is removed either.
                descriptor = stack.enter_context(_opened(Path(name)))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if Path(name).exists():  # Another export may have removed it before it was locked.
                yield Path(name)
                return


def _remove_abandoned(parent: Path) -> None:
    """Remove the temporary folders that no running export has locked."""
    for folder in parent.glob(_UNFINISHED + "[a-z0-9_]" * 8):  # As tempfile names them.
        with suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)  # A sidecar may be gone before its turn.
            if not folder.exists():
                notices.inform(
                    "leftover-removed", f"Removed {folder}, which a killed export had left behind."
                )


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _signals_raising() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise. By default they leave no chance to clean up."""

    def stop(number: int, _: object) -> None:
        raise TerminatedError(f"The export was stopped by {signal.Signals(number).name}.")

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, stop)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
