"""Find the token cache's own files. Its folder may hold anything else, which is never touched."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_DIGEST = "[0-9a-f]{24}"
_UNFINISHED = r"\.\w{8}\.partial"


def finished(folder: Path, family: str = _DIGEST) -> dict[Path, os.stat_result]:
    """Find the tokenized sets, or the versions of one `family`."""
    return dict(_matching(folder, rf"{family}-{_DIGEST}\.rows"))


def unfinished(folder: Path) -> dict[Path, os.stat_result]:
    """Find the sets that are being written, or that a killed run has left."""
    return dict(_matching(folder, rf"{_DIGEST}-{_DIGEST}\.rows{_UNFINISHED}"))


def _matching(folder: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        if re.fullmatch(pattern, path.name):
            with suppress(FileNotFoundError):  # Another run may have deleted it.
                yield path, path.stat()
