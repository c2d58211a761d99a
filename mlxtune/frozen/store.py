"""Hidden states on disk: one checked file for each segment, in a folder for each model.

A file appears whole or not at all, and its name says what it holds. So runs can share the folder
without locks. Whatever goes wrong with it, the answer is that the entry is not there.
"""

import math
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from mlxtune import notices, text
from mlxtune.config import MemorySettings
from mlxtune.errors import first_line
from mlxtune.places import FROZEN_FOLDER, cache_folder

MODEL_FILE = "model.txt"  # Names the model, for `mlxtune cache`.
_MODEL_KEY = re.compile("[0-9a-f]{24}")
# A segment's hidden states, one level of an image's features, or either while it is written.
_ENTRY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{16}-\d+|tmp\w{8}\.partial")
_FULL_NOTICE = "frozen-cache-full"
_CHECKSUM_BYTES = 8
_RECOUNT_SECONDS = 10  # Other runs take room too.
_NEARLY_HALF = 0.49  # The free disk changes from one reading to the next.


class HiddenStateStore:
    """The entries of one model, by key. The frozen blocks, a teacher and a tower each have a store.

    All stores together take `limit` bytes at most, and half of the free disk.
    """

    def __init__(self, model_key: str, model_name: str, limit: int) -> None:
        self.folder = cache_folder() / FROZEN_FOLDER / model_key
        self.is_full = False
        self._model_name = model_name
        self._limit = limit
        self._room = 0  # The bytes that may still be written.
        self._counted_at = -math.inf
        self._opened_ns = time.time_ns()
        self._notices = notices.Once()

    def allowed_bytes(self) -> int:
        """Return the most that all stores together may take, given the free disk."""
        return self._allowed(used_bytes())

    def keep_quiet(self) -> None:
        """Do not say when it is full: outside training, no row would be read again."""
        self._notices.dismiss(_FULL_NOTICE)

    def has(self, key: str) -> bool:
        return os.access(self.folder / key, os.R_OK)

    def touch(self, key: str) -> bool:
        """Count an entry as just used, so that it is evicted last. False if there is none."""
        try:
            os.utime(self.folder / key)
        except OSError:
            return False
        return True

    def make_room(self, wanted: int, count: int) -> None:
        """Make room for `count` entries of `wanted` bytes in all, before they are written.

        This evicts what was used longest ago, but nothing that this run has used.
        """
        wanted += count * _CHECKSUM_BYTES
        is_recent = time.monotonic() < self._counted_at + _RECOUNT_SECONDS
        if is_recent and (self._room >= wanted or self.is_full):
            return
        self._counted_at = time.monotonic()
        found = sorted(entries(), key=lambda entry: entry[1].st_mtime_ns)
        used = sum(status.st_size for _, status in found)
        self._room = self._allowed(used) - used
        for path, status in found:
            if self._room >= wanted or status.st_mtime_ns >= self._opened_ns:
                break
            with suppress(OSError):
                path.unlink()
                self._room += status.st_size

    def read(self, key: str, size: int) -> memoryview | None:
        """Return an entry of `size` bytes, or None if it is missing. A damaged one is deleted."""
        try:
            stored = memoryview((self.folder / key).read_bytes())
        except OSError:
            return None
        if len(stored) == size + _CHECKSUM_BYTES and stored[size:] == _checksum(key, stored[:size]):
            self.touch(key)
            return stored[:size]
        self._notices.warn(
            "frozen-cache-damaged",
            f"An entry in {self.folder} is damaged, so it is computed again.",
        )
        with suppress(OSError):
            (self.folder / key).unlink()
            self._room += len(stored)
        return None

    def write(self, key: str, values: memoryview) -> None:
        """Store an entry in the room that `make_room` has made. If that fails, set `is_full`."""
        size = len(values) + _CHECKSUM_BYTES
        if self._room < size:
            if not self.is_full:
                allowed = self.allowed_bytes()
                self._refuse(f"it has reached {text.size(allowed)}", remedy_for(allowed))
            return
        try:
            self._create_folder()
            self._write_whole(key, values)
        except FileNotFoundError:  # The cache is being cleared.
            return
        except OSError as error:
            self._refuse(error.strerror or first_line(error), "another folder in MLXTUNE_CACHE")
            return
        self._room -= size

    def _write_whole(self, key: str, values: memoryview) -> None:
        """Write an entry under a name of its own, and then rename it.

        `atomic.replacing` would not do: several runs may write the same entry at once. Nor does
        an entry need flushing, since its checksum shows what a loss of power has damaged.
        """
        descriptor, partial = tempfile.mkstemp(".partial", dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([values, _checksum(key, values)])
            Path(partial).replace(self.folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _create_folder(self) -> None:
        if not (self.folder / MODEL_FILE).exists():
            for folder in (cache_folder(), self.folder.parent, self.folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / MODEL_FILE).touch(0o600)
            (self.folder / MODEL_FILE).write_bytes(os.fsencode(self._model_name))

    def _allowed(self, used: int) -> int:
        return min(self._limit, (used + _free_bytes()) // 2)

    def _refuse(self, reason: str, remedy: str) -> None:
        self.is_full = True
        self._notices.warn(
            _FULL_NOTICE,
            f"The frozen cache in {self.folder.parent} takes no more: {reason}. Rows that are not"
            f" in it are computed each time, which is slower. It needs {remedy}.",
        )


class NoStore(HiddenStateStore):
    """A store that has nothing and keeps nothing."""

    def __init__(self) -> None:
        pass

    def make_room(self, wanted: int, count: int) -> None:
        pass

    def read(self, key: str, size: int) -> None:
        pass

    def write(self, key: str, values: memoryview) -> None:
        pass


def disk_limit(settings: MemorySettings, is_needed: bool = False) -> int:
    """Return what a run lets the cache take: a tenth of the free disk, counting its own as free.

    That gives way to a `cache_limit` of the user's own, and to a cache that `is_needed` to fit.
    """
    limit = int(settings.cache_limit)
    if is_needed or "cache_limit" in settings.model_fields_set:
        return limit
    return min(limit, (used_bytes() + _free_bytes()) // 10)


def remedy_for(allowed: int) -> str:
    """Say what would let the cache take more than the bytes that it is `allowed`."""
    if allowed >= _NEARLY_HALF * (used_bytes() + _free_bytes()):
        return "more room on the disk"
    return f"a cache_limit above {text.size(allowed)}"


def entries() -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the entries of all models, with any that a killed run has left unfinished."""
    for folder in _model_folders():
        try:
            paths = [path for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
        except OSError:  # The cache may be cleared meanwhile.
            continue
        for path in paths:
            try:
                status = path.lstat()
            except OSError:  # Another run may have evicted it.
                continue
            if stat.S_ISREG(status.st_mode):
                yield path, status


def used_bytes() -> int:
    return sum(status.st_size for _, status in entries())


def clear() -> None:
    """Delete all entries, and the folders that this leaves empty."""
    folders = _model_folders()
    for path, _ in entries():
        path.unlink(missing_ok=True)
    for folder in folders:
        (folder / MODEL_FILE).unlink(missing_ok=True)
        with suppress(OSError):  # It holds something else.
            folder.rmdir()
            folder.parent.rmdir()


def _model_folders() -> list[Path]:
    """List the folders that are ours: they are named by a key, and have a `MODEL_FILE`."""
    try:
        found = list((cache_folder() / FROZEN_FOLDER).iterdir())
    except OSError:
        return []
    keyed = (folder for folder in found if _MODEL_KEY.fullmatch(folder.name))
    return [folder for folder in keyed if os.access(folder / MODEL_FILE, os.F_OK)]


def _free_bytes() -> int:
    """Return the free space on the cache's disk, even if its folder does not exist yet."""
    folder = (cache_folder() / FROZEN_FOLDER).absolute()
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        return shutil.disk_usage(existing).free
    except OSError:
        return 0


def _checksum(key: str, values: memoryview) -> bytes:
    """Hash the values with their key, so that a file that was copied to another name fails."""
    return xxhash.xxh3_64_digest(values, seed=int(key[:16], 16))
