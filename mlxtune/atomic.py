"""Write a file so that a crash or a full disk leaves either the old one or the new one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlxtune import failures
from mlxtune.errors import InputError, MlxtuneError, first_line

PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    partial = path.with_name(PARTIAL + path.name)  # MLX insists on the suffix.
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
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
    """The file that a flag names, checked before the work whose result goes there."""
    if (path := Path(name).expanduser()).is_dir() or not path.parent.is_dir():
        raise InputError(f"{flag}: cannot write {path}. Name a file in a folder that exists.")
    return path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
