"""Write a file so that a crash or a full disk leaves either the old one or the new one."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mlxtune.device import failures
from mlxtune.errors import InputError, MlxtuneError, first_line

PARTIAL = ".partial-"
_UNSUPPORTED = errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path`."""
    partial = path.with_name(PARTIAL + path.name)  # MLX insists on the suffix.
    try:
        yield partial
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    except (OSError, RuntimeError) as error:  # MLX reports a failed write as the latter.
        if failures.recognize(error):
            raise
        raise MlxtuneError(
            f"{path} could not be written: {first_line(error)}. Make room on the disk, or choose"
            " another place. Earlier files are whole."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def writable(flag: str, name: str) -> Path:
    """Return the file that a flag names. Call this before the work whose result goes there."""
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{flag}: cannot write {path}. Name a file in a folder that exists.")
    return path


def lock(file: IO[bytes], output: Path) -> None:
    """Lock the `file` that stands for writing an `output`, until it is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"Another process is writing {output}. Wait for it, or name another --output."
        ) from None


def flush(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, would survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not _flushed_by_macos(descriptor):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_sidecar(path: Path) -> bool:
    """Tell whether a file is a `._NAME`, in which macOS keeps the attributes of `NAME`.

    It does so on exFAT or SMB, and renames and deletes that file along with `NAME`.
    """
    return path.name.startswith("._")


def _flushed_by_macos(descriptor: int) -> bool:
    """Flush with macOS's `F_FULLFSYNC` where that is offered, and tell whether it was.

    On macOS, `fsync` leaves the data in the drive's own cache.
    """
    command = getattr(fcntl, "F_FULLFSYNC", None)
    if not command:
        return False
    try:
        fcntl.fcntl(descriptor, command)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True
