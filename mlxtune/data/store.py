"""Rows on disk, read one at a time.

They are read with `pread`. A memory map's pages would count towards the process as the first
epoch touched them, which looks like a leak.
"""

import hashlib
import json
import os
import struct
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO

import numpy as np

from mlxtune.data.pipeline import Place
from mlxtune.data.read.sources import Part
from mlxtune.data.summary import Summary
from mlxtune.errors import MlxtuneError, switch
from mlxtune.rows import Row

# A file is the rows' tokens, an entry for each row, a JSON trailer, the trailer's length, and a
# checksum of all that. Each entry is followed by a checksum of its own.
_ENTRY = struct.Struct("<QIIIQIQQ")  # Offset, bytes, size, part, line, checksum, identity.
_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 4
_CHUNK_BYTES = 2**16
_IDENTITY = slice(_ENTRY.size - 16, _ENTRY.size)


class DamagedStoreError(MlxtuneError):
    """A store does not match its checksums."""

    def __init__(self) -> None:
        super().__init__(
            "The token cache was damaged while it was in use. Start again, with"
            f" {switch('resume')} if it was training, and the cache is rebuilt. If this recurs,"
            " check the disk."
        )


def write_store(file: IO[bytes], rows: Iterable[tuple[Place, Row]], summary: Summary) -> None:
    checksum = 0
    for piece in _pieces(rows, summary):
        file.write(piece)
        checksum = zlib.crc32(piece, checksum)
    file.write(checksum.to_bytes(_CHECKSUM_BYTES))
    file.flush()


def _pieces(rows: Iterable[tuple[Place, Row]], summary: Summary) -> Iterator[bytes]:
    digest, offset, count = hashlib.sha256(), 0, 0
    with tempfile.TemporaryFile() as entries:
        for place, row in rows:
            stored = row.to_bytes()
            digest.update(_LENGTH.pack(len(stored)) + stored)
            entry = _ENTRY.pack(
                offset, len(stored), row.size, *place, zlib.crc32(stored), *row.identity
            )
            entries.write(entry + zlib.crc32(entry).to_bytes(_CHECKSUM_BYTES))
            offset, count = offset + len(stored), count + 1
            yield stored
        entries.seek(0)
        yield from iter(partial(entries.read, _CHUNK_BYTES), b"")
    facts = {"entries": offset, "count": count, "fingerprint": digest.hexdigest()}
    trailer = json.dumps(facts | {"summary": vars(summary)}).encode()
    yield trailer + _LENGTH.pack(len(trailer))


class RowStore:
    """The whole file is checked as it is opened, and each row again as it is read.

    It stays readable if it is deleted.
    """

    def __init__(self, file: IO[bytes], parts: Sequence[Part]) -> None:
        self.parts = parts
        self._file = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - _CHECKSUM_BYTES
        self._verify(end)
        end -= _LENGTH.size
        [length] = _LENGTH.unpack(self._read(_LENGTH.size, end))
        facts = json.loads(self._read(length, end - length))
        self._entries, self._count = facts["entries"], facts["count"]
        self.fingerprint: str = facts["fingerprint"]
        counters = {key: Counter(facts["summary"][key]) for key in ("counts", "forms")}
        self.summary = Summary(**facts["summary"] | counters)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        offset, length, _, part, line, checksum = self._entry(index)[:6]
        if zlib.crc32(stored := self._read(length, offset)) != checksum:
            raise DamagedStoreError
        return Row.from_bytes(stored, self.parts[part].origin(line))

    def size(self, index: int) -> int:
        """A row's size, without reading it."""
        return self._entry(index)[2]

    def place(self, index: int) -> tuple[Part, int]:
        part, line = self._entry(index)[3:5]
        return self.parts[part], line

    def identities(self) -> np.ndarray:
        """A line for each row, without reading the rows."""
        size, found = _ENTRY.size + _CHECKSUM_BYTES, np.zeros((self._count, 2), np.uint64)
        for start in range(0, self._count, _CHUNK_BYTES):
            count = min(_CHUNK_BYTES, self._count - start)
            entries = np.frombuffer(self._read(count * size, self._entries + start * size), "u1")
            found[start : start + count] = (
                entries.reshape(count, size)[:, _IDENTITY].copy().view("<u8")
            )
        return found

    def _entry(self, index: int) -> tuple[int, ...]:
        size = _ENTRY.size + _CHECKSUM_BYTES
        stored = self._read(size, self._entries + index * size)
        if zlib.crc32(stored[: _ENTRY.size]) != int.from_bytes(stored[_ENTRY.size :]):
            raise DamagedStoreError
        return _ENTRY.unpack_from(stored)

    def _verify(self, end: int) -> None:
        checksum = 0
        for offset in range(0, end, _CHUNK_BYTES):
            checksum = zlib.crc32(self._read(min(_CHUNK_BYTES, end - offset), offset), checksum)
        if end <= _LENGTH.size or checksum != int.from_bytes(self._read(_CHECKSUM_BYTES, end)):
            raise DamagedStoreError

    def _read(self, count: int, offset: int) -> bytes:
        try:
            stored = os.pread(self._file, count, offset)
        except OSError as error:
            raise DamagedStoreError from error
        if len(stored) < count:
            raise DamagedStoreError
        return stored
