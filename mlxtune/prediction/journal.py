"""The answers so far, in a file beside the output, from which a stopped command continues.

The first line says what the answers were made from. Each further line has one batch. Lines are
only appended, so a kill can tear the last one and no other.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mlxtune.atomic import lock
from mlxtune.errors import InputError
from mlxtune.prediction.answers import Answer

_VERSION_KEY = "mlxtune_progress_format"
_VERSION = 1
_OPENING = f'{{"{_VERSION_KEY}"'.encode()


@contextmanager
def open_journal(output: Path, sources: Mapping[str, str]) -> Iterator["Journal"]:
    """Open the journal of an output, or begin one. It is deleted if it ends with no answer.

    `sources` has a digest of each thing that the answers depend on, under a name for messages.
    """
    path = output.with_name(output.name + ".progress")
    with path.open("a+b") as file:
        lock(file, output)
        journal = Journal(path, file, sources)
        try:
            yield journal
        finally:
            if not journal.done:
                path.unlink(missing_ok=True)


class Journal:
    """The answers of `done` rows. It holds the numbers of one window's rows at most."""

    def __init__(self, path: Path, file: IO[bytes], sources: Mapping[str, str]) -> None:
        self.path = path
        self._file = file
        self._first_missing = 0
        self._later: set[int] = set()  # The answered rows after the first that is missing.
        header = self._read_header()
        end = file.tell()
        for batch in self._batches():
            self._mark(batch)
            end = file.tell()
        if self.done:
            self._check_sources(header, sources)
            file.truncate(end)
        else:
            file.truncate(0)
            self._append({_VERSION_KEY: _VERSION, "sources": sources})

    @property
    def done(self) -> int:
        return self._first_missing + len(self._later)

    def has(self, number: int) -> bool:
        return number < self._first_missing or number in self._later

    def add(self, batch: Mapping[int, Answer]) -> None:
        self._append({number: answer.filled() for number, answer in batch.items()})
        self._mark(batch)

    def answers(self) -> Iterator[Answer]:
        """Yield the answers in the order of their rows."""
        self._read_header()
        waiting: dict[int, Answer] = {}
        number = 0
        for batch in self._batches():
            waiting |= batch
            while number in waiting:
                yield waiting.pop(number)
                number += 1

    def _mark(self, batch: Mapping[int, Answer]) -> None:
        self._later.update(batch)
        while self._first_missing in self._later:
            self._later.remove(self._first_missing)
            self._first_missing += 1

    def _append(self, value: object) -> None:
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())

    def _read_header(self) -> dict[str, Any]:
        """Read the first line, which is empty if it is missing or torn."""
        self._file.seek(0)
        line = self._file.readline()
        if not _OPENING.startswith(line[: len(_OPENING)]):
            raise InputError(
                f"The progress would be saved in {self.path}, but that is another file. Move it, or"
                " name another --output."
            )
        header = _parsed(line) or {}
        if header.get(_VERSION_KEY, _VERSION) != _VERSION:
            raise InputError(
                f"{self.path} was written by a later mlxtune. Upgrade to continue, or delete that"
                " file to start again."
            )
        return header

    def _batches(self) -> Iterator[dict[int, Answer]]:
        """Read on, up to the end or to a torn line."""
        while batch := _parsed(self._file.readline()):
            yield {int(number): Answer(**parts) for number, parts in batch.items()}

    def _check_sources(self, header: Mapping[str, Any], sources: Mapping[str, str]) -> None:
        stored = header.get("sources", {})
        changed = [name for name, digest in sources.items() if stored.get(name) != digest]
        if changed:
            raise InputError(
                f"{self.path} has the answers to {self.done:,} rows, but since then"
                f" {' and '.join(changed)} changed. Undo that to continue, or delete that file to"
                " start again."
            )


def _parsed(line: bytes) -> Any:
    """Return a line's JSON, or None if it was not written to its end."""
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
