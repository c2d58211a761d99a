"""Hidden states on disk: one checked file for each segment, in a folder for each model.

A file appears whole or not at all, and its name says what it holds. So runs can share the folder
without locks. Whatever goes wrong with it, the answer is that the entry is not there.
"""

import logging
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

from mlxtune import text
from mlxtune.config import MemorySettings
from mlxtune.errors import first_line
from mlxtune.places import FROZEN_FOLDER, cache_folder

log = logging.getLogger(__name__)

MODEL_FILE = "model.txt"  # Names the model, for `mlxtune cache`.
_MODEL_KEY = re.compile("[0-9a-f]{24}")
# A segment's hidden states, one level of an image's features, or either while it is written.
_ENTRY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{16}-\d+|tmp\w{8}\.partial")
_CHECKSUM_BYTES = 8
_RECOUNT_SECONDS = 10  # Other runs take room too.
_NEARLY_HALF = 0.49  # The free disk changes from one reading to the next.


class HiddenStateStore:
    """All models' entries together take `limit` bytes at most, and half of the free disk."""

    def __init__(self, model_key: str, model_name: str, limit: int) -> None:
        self.folder = cache_folder() / FROZEN_FOLDER / model_key
        self._model_name, self._limit = model_name, limit
        self.is_full = False
        self._room, self._counted_at, self._opened_ns = 0, -math.inf, time.time_ns()
        self._said: set[str] = set()

    def allowed_bytes(self) -> int:
        return self._allowed(used_bytes())

    def keep_quiet(self) -> None:
        """Do not say when it is full: outside training, no row would be read again."""
        self._said.add("refusal")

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
        """For `count` entries. It evicts what was used longest ago, but nothing of this run's."""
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
        try:
            stored = memoryview((self.folder / key).read_bytes())
        except OSError:
            return None
        if len(stored) == size + _CHECKSUM_BYTES and stored[size:] == _checksum(key, stored[:size]):
            self.touch(key)
            return stored[:size]
        self._say("damage", f"An entry in {self.folder} is damaged, so it is computed again.")
        with suppress(OSError):
            (self.folder / key).unlink()
            self._room += len(stored)
        return None

    def write(self, key: str, values: memoryview) -> None:
        if self._room < (size := len(values) + _CHECKSUM_BYTES):
            if self.is_full:
                return None
            allowed = self.allowed_bytes()
            return self._refuse(f"it has reached {text.size(allowed)}", remedy_for(allowed))
        try:
            self._create_folder()
            descriptor, partial = tempfile.mkstemp(".partial", dir=self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines([values, _checksum(key, values)])
                Path(partial).replace(self.folder / key)
            finally:
                Path(partial).unlink(missing_ok=True)
        except FileNotFoundError:  # The cache is being cleared.
            return None
        except OSError as error:
            return self._refuse(
                error.strerror or first_line(error), "another folder in MLXTUNE_CACHE"
            )
        self._room -= size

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
        self._say(
            "refusal",
            f"The frozen cache in {self.folder.parent} takes no more: {reason}. Rows that are not"
            f" in it are computed each time, which is slower. It needs {remedy}.",
        )

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", message)


class NoStore(HiddenStateStore):
    """Has nothing, and keeps nothing."""

    def __init__(self) -> None:
        pass

    def make_room(self, wanted: int, count: int) -> None:
        pass

    def read(self, key: str, size: int) -> None:
        pass

    def write(self, key: str, values: memoryview) -> None:
        pass


def disk_limit(settings: MemorySettings, is_needed: bool = False) -> int:
    """What a run lets the cache take: a tenth of the free disk, counting what it holds as free.

    That gives way to a `cache_limit` of the user's own, and to a cache that `is_needed` to fit.
    """
    limit = int(settings.cache_limit)
    if is_needed or "cache_limit" in settings.model_fields_set:
        return limit
    return min(limit, (used_bytes() + _free_bytes()) // 10)


def remedy_for(allowed: int) -> str:
    """What would let the cache take more than the bytes that it is `allowed`."""
    if allowed >= _NEARLY_HALF * (used_bytes() + _free_bytes()):
        return "more room on the disk"
    return f"a cache_limit above {text.size(allowed)}"


def entries() -> Iterator[tuple[Path, os.stat_result]]:
    """Those of all models, with any that a killed run has left unfinished, and no other file."""
    for folder in _model_folders():
        with suppress(OSError):  # The cache may be cleared meanwhile.
            for path in folder.iterdir():
                with suppress(OSError):  # Another run may have evicted it.
                    if _ENTRY.fullmatch(path.name) and stat.S_ISREG(
                        (found := path.lstat()).st_mode
                    ):
                        yield path, found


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
    """The cache's folder may hold anything. Ours are named by a key, and have a `MODEL_FILE`."""
    try:
        found = list((cache_folder() / FROZEN_FOLDER).iterdir())
    except OSError:
        return []
    keyed = (folder for folder in found if _MODEL_KEY.fullmatch(folder.name))
    return [folder for folder in keyed if os.access(folder / MODEL_FILE, os.F_OK)]


def _free_bytes() -> int:
    folder = (cache_folder() / FROZEN_FOLDER).absolute()
    try:
        return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    except OSError:
        return 0


def _checksum(key: str, values: memoryview) -> bytes:
    """It covers the key too, so a file that was copied to another name does not pass."""
    return xxhash.xxh3_64_digest(values, seed=int(key[:16], 16))
