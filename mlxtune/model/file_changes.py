"""Notice when a file that a run keeps reading is edited, replaced or removed."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_SAMPLES = 1024
_SAMPLE_BYTES = 4096


class WatchedFile:
    """A file as it was when this object was made. Asking about it costs one `stat`."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._stamp, self._ctime = self._stat()
        self._sample = self._digest()

    def has_changed(self) -> bool:
        try:
            stamp, ctime = self._stat()
            # A backup or a chmod moves the ctime alone, but so does an edit that keeps the mtime.
            if stamp != self._stamp or (ctime != self._ctime and self._digest() != self._sample):
                return True
        except OSError:
            return True
        self._ctime = ctime
        return False

    def _stat(self) -> tuple[tuple[int, int, int], int]:
        facts = self._path.stat()
        return (facts.st_ino, facts.st_size, facts.st_mtime_ns), facts.st_ctime_ns

    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for sample in samples(self._path):
            digest.update(sample)
        return digest.digest()


def samples(path: Path) -> Iterator[bytes]:
    """Yield about 4 MB from all over a file, or the whole of a smaller one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)
