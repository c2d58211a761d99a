"""Rows on disk, read one at a time.

They are read with `pread`. A memory map's pages would count towards the process as the first
epoch touched them, which looks like a leak.
"""

import hashlib
import json
import os
import shutil
import struct
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO

from mlxtune.data.pipeline import Place
from mlxtune.data.read.sources import Part
from mlxtune.data.rows import Row
from mlxtune.data.summary import Summary

# A file is the rows' tokens, an entry for each row, a JSON trailer, and the trailer's length.
_ENTRY = struct.Struct("<QIIIQ")  # Offset, length, targets, part, line.
_LENGTH = struct.Struct("<Q")


def write_store(file: IO[bytes], rows: Iterable[tuple[Place, Row]], summary: Summary) -> None:
    digest, offset, count = hashlib.sha256(), 0, 0
    with tempfile.TemporaryFile() as entries:
        for place, row in rows:
            stored = row.to_bytes()
            digest.update(_LENGTH.pack(len(stored)) + stored)
            entries.write(_ENTRY.pack(offset, row.size, row.targets, *place))
            offset, count = offset + file.write(stored), count + 1
        entries.seek(0)
        shutil.copyfileobj(entries, file)
    facts = {"entries": offset, "count": count, "fingerprint": digest.hexdigest()}
    trailer = json.dumps(facts | {"summary": vars(summary)}).encode()
    file.write(trailer + _LENGTH.pack(len(trailer)))
    file.flush()


class Store:
    """Raises ValueError if the file is not whole. It stays readable if it is deleted."""

    def __init__(self, file: IO[bytes], parts: Sequence[Part]) -> None:
        self.parts = parts
        self._file = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - _LENGTH.size
        [length] = _LENGTH.unpack(self._read(_LENGTH.size, end))
        facts = json.loads(self._read(length, end - length))
        self._entries, self._count = facts["entries"], facts["count"]
        self.fingerprint: str = facts["fingerprint"]
        counters = {key: Counter(facts["summary"][key]) for key in ("counts", "forms")}
        self.summary = Summary(**facts["summary"] | counters)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        offset, length, _, part, line = self._entry(index)
        return Row.from_bytes(self._read(4 * length, offset), self.parts[part].origin(line))

    def sizes(self, index: int) -> tuple[int, int]:
        """A row's size and targets, without reading it."""
        return self._entry(index)[1:3]

    def place(self, index: int) -> tuple[Part, int]:
        part, line = self._entry(index)[3:]
        return self.parts[part], line

    def _entry(self, index: int) -> tuple[int, int, int, int, int]:
        return _ENTRY.unpack(self._read(_ENTRY.size, self._entries + index * _ENTRY.size))

    def _read(self, count: int, offset: int) -> bytes:
        if offset < 0:
            raise ValueError("the file is cut short")
        return os.pread(self._file, count, offset)
