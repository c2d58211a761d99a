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
from typing import IO, NamedTuple

import numpy as np

from mlxtune.data.pipeline import Place
from mlxtune.data.read.sources import Part
from mlxtune.data.summary import Summary
from mlxtune.errors import MlxtuneError, as_option
from mlxtune.rows import Row

# A file is the rows' tokens, an entry for each row, a JSON trailer, the trailer's length, and a
# checksum of all that. Each entry is followed by a checksum of its own.
_ENTRY = struct.Struct("<QIIIQIQQ")  # The fields of an `_Entry`.
_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 4
_ENTRY_BYTES = _ENTRY.size + _CHECKSUM_BYTES
_CHUNK_BYTES = 2**16
_CHUNK_ENTRIES = 2**16
_IDENTITY = slice(_ENTRY.size - 16, _ENTRY.size)


class _Entry(NamedTuple):
    """Where a row's bytes are in the file, and what is known of the row without reading them."""

    offset: int
    byte_count: int
    size: int
    part: int
    line: int
    checksum: int
    prompt_digest: int
    whole_digest: int


class DamagedStoreError(MlxtuneError):
    """A store does not match its checksums."""

    def __init__(self) -> None:
        super().__init__(
            "The token cache was damaged while it was in use. Start again, with"
            f" {as_option('resume')} if it was training, and the cache is rebuilt. If this recurs,"
            " check the disk."
        )


def write_store(file: IO[bytes], rows: Iterable[tuple[Place, Row]], summary: Summary) -> None:
    """Write rows, and then their `summary`, which is complete once they have been iterated."""
    checksum = 0
    for piece in _pieces(rows, summary):
        file.write(piece)
        checksum = zlib.crc32(piece, checksum)
    file.write(checksum.to_bytes(_CHECKSUM_BYTES))
    file.flush()


def _pieces(rows: Iterable[tuple[Place, Row]], summary: Summary) -> Iterator[bytes]:
    """Yield the bytes of a store, all but its final checksum."""
    digest = hashlib.sha256()
    offset = 0
    count = 0
    with tempfile.TemporaryFile() as entries:  # On disk, so that memory does not grow with the set.
        for (part, line), row in rows:
            stored = row.to_bytes()
            digest.update(_LENGTH.pack(len(stored)) + stored)
            entry = _Entry(
                offset=offset,
                byte_count=len(stored),
                size=row.size,
                part=part,
                line=line,
                checksum=zlib.crc32(stored),
                prompt_digest=row.identity.prompt,
                whole_digest=row.identity.whole,
            )
            packed = _ENTRY.pack(*entry)
            entries.write(packed + zlib.crc32(packed).to_bytes(_CHECKSUM_BYTES))
            offset += len(stored)
            count += 1
            yield stored
        entries.seek(0)
        while chunk := entries.read(_CHUNK_BYTES):
            yield chunk
    facts = {"entries": offset, "count": count, "fingerprint": digest.hexdigest()}
    trailer = json.dumps(facts | {"summary": vars(summary)}).encode()
    yield trailer + _LENGTH.pack(len(trailer))


class RowStore:
    """The rows in a file that `write_store` wrote.

    The whole file is checked as it is opened, and each row again as it is read.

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
        self._entries_start: int = facts["entries"]
        self._count: int = facts["count"]
        self.fingerprint: str = facts["fingerprint"]
        counters = {key: Counter(facts["summary"][key]) for key in ("counts", "forms")}
        self.summary = Summary(**(facts["summary"] | counters))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        entry = self._entry(index)
        stored = self._read(entry.byte_count, entry.offset)
        if zlib.crc32(stored) != entry.checksum:
            raise DamagedStoreError
        return Row.from_bytes(stored, self.parts[entry.part].origin(entry.line))

    def size(self, index: int) -> int:
        """Return a row's size, without reading the row."""
        return self._entry(index).size

    def place(self, index: int) -> tuple[Part, int]:
        """Return the part and the line that a row came from."""
        entry = self._entry(index)
        return self.parts[entry.part], entry.line

    def identities(self) -> np.ndarray:
        """Return the `Identity` of each row, in the shape (rows, 2), without reading the rows."""
        found = np.zeros((self._count, 2), np.uint64)
        for start in range(0, self._count, _CHUNK_ENTRIES):
            count = min(_CHUNK_ENTRIES, self._count - start)
            entries = np.frombuffer(self._read_entries(start, count), np.uint8)
            digests = entries.reshape(count, _ENTRY_BYTES)[:, _IDENTITY]
            found[start : start + count] = digests.copy().view("<u8")
        return found

    def _entry(self, index: int) -> _Entry:
        stored = self._read_entries(index, 1)
        packed, checksum = stored[: _ENTRY.size], stored[_ENTRY.size :]
        if zlib.crc32(packed) != int.from_bytes(checksum):
            raise DamagedStoreError
        return _Entry._make(_ENTRY.unpack(packed))

    def _read_entries(self, start: int, count: int) -> bytes:
        return self._read(count * _ENTRY_BYTES, self._entries_start + start * _ENTRY_BYTES)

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
