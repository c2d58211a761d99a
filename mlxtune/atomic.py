"""Write a file so that a crash or a full disk leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlxtune.errors import MlxtuneError, first_line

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
        raise MlxtuneError(
            f"{path} could not be written: {first_line(error)}. Make room on the disk, or choose"
            " another place. Earlier files are whole."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
