"""The log-probabilities that a reference has given, on disk. A damaged table starts anew."""

import json
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from mlxtune import notices
from mlxtune.errors import MlxtuneError, as_option, first_line

T = TypeVar("T")

FORMAT_VERSION = 2
# These say that the file cannot be used just now. Any other error says that it is damaged.
_NOT_DAMAGE = ("FULL", "IOERR", "CANTOPEN", "READONLY", "PERM", "BUSY", "LOCKED", "NOMEM")


class ReferenceTable:
    """Maps a row's hash to the summed log-probabilities of each of its examples."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, keys: Sequence[str]) -> dict[str, list[float]]:
        """Return the entries that the table has for these keys."""

        def read(table: sqlite3.Connection) -> dict[str, list[float]]:
            query = "SELECT sums, checksum FROM sums WHERE row = ?"
            found = {}
            for key in keys:
                for text, checksum in table.execute(query, [key]):
                    if checksum != _checksum(key, text):
                        raise sqlite3.DatabaseError("an entry does not match its checksum")
                    found[key] = json.loads(text)
            return found

        return self._use(read)

    def add(self, entries: dict[str, list[float]]) -> None:
        """Store these entries. One that is there already stays as it is."""
        texts = {key: json.dumps(sums) for key, sums in entries.items()}
        lines = [(key, text, _checksum(key, text)) for key, text in texts.items()]
        self._use(
            lambda table: table.executemany("INSERT OR IGNORE INTO sums VALUES (?, ?, ?)", lines)
        )

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do the `work` in a transaction. If the table is damaged, do it again on a new one."""
        try:
            try:
                return self._transact(work)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                if any(name in getattr(error, "sqlite_errorname", "") for name in _NOT_DAMAGE):
                    raise
                notices.warn(
                    "reference-table-damaged",
                    f"{self._path} is damaged ({first_line(error)}), so the reference scores its"
                    " rows again.",
                )
            self._path.unlink()
            return self._transact(work)
        except (sqlite3.Error, OSError) as error:
            raise MlxtuneError(
                f"{self._path}: {first_line(error)}. Make room on the disk, or delete the file and"
                f" use {as_option('resume')}; its rows are then scored again."
            ) from None

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with closing(sqlite3.connect(self._path)) as table, table:
            [version] = table.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise MlxtuneError(
                    f"{self._path} was written by a newer mlxtune. Upgrade, or delete the file and"
                    f" use {as_option('resume')}; its rows are then scored again."
                )
            if version == 1:
                notices.inform(
                    "reference-table-outdated",
                    f"{self._path} has no checksums, so its rows are scored again.",
                )
            if version < FORMAT_VERSION:
                table.executescript(
                    "BEGIN; DROP TABLE IF EXISTS sums;"
                    " CREATE TABLE sums (row PRIMARY KEY, sums, checksum);"
                    f" PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
                )
            return work(table)


def _checksum(key: str, text: object) -> int:
    return zlib.crc32(repr([key, text]).encode())
