"""Block inputs on disk. A thread writes and reads them while other tiles compute."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlxtune.errors import MlxtuneError


class BlockInputs(Protocol):
    """One block's input: a list of arrays, or the same on disk."""

    def __getitem__(self, tile: int, /) -> mx.array: ...
    def pop(self) -> mx.array: ...


class _Place(NamedTuple):
    """Where a tile lies in the file, and how to read it as an array."""

    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: mx.Dtype


class ActivationOffload:
    """An open file that takes the block inputs of one step."""

    def __init__(self, descriptor: int, worker: ThreadPoolExecutor) -> None:
        self._file = descriptor
        self._worker = worker
        self._end = 0
        self._writes: list[Future[None]] = []

    def keep(self, tiles: list[mx.array]) -> BlockInputs:
        """Start writing the tiles, and return what reads them back.

        Each tile's memory is free once it is written and the caller lets go of it.
        """
        places = []
        for tile in tiles:
            raw = np.asarray(mx.contiguous(tile).view(mx.uint8)).reshape(-1)
            self._writes.append(self._worker.submit(self._write, raw, self._end))
            places.append(_Place(self._end, tile.nbytes, tile.shape, tile.dtype))
            self._end += tile.nbytes
        return _OnDisk(self, places)

    def read(self, place: _Place) -> Future[bytes]:
        """Start reading one tile."""
        return self._worker.submit(os.pread, self._file, place.nbytes, place.offset)

    def finish_writing(self) -> None:
        """Wait for all writes, and raise the error of one that failed."""
        while self._writes:
            self._writes.pop().result()

    def _write(self, raw: np.ndarray, offset: int) -> None:
        written = 0
        while written < len(raw):
            written += os.pwrite(self._file, raw[written:].data, offset + written)


class _OnDisk:
    """One block's input in the file.

    It reads one tile ahead: upwards when it is indexed, and downwards when it is popped.
    """

    def __init__(self, offload: ActivationOffload, places: list[_Place]) -> None:
        self._offload = offload
        self._places = places
        self._ahead: dict[int, Future[bytes]] = {}

    def __getitem__(self, tile: int) -> mx.array:
        return self._take(tile, tile + 1)

    def pop(self) -> mx.array:
        last = len(self._places) - 1
        found = self._take(last, last - 1)
        self._places.pop()
        return found

    def _take(self, tile: int, following: int) -> mx.array:
        place = self._places[tile]
        reading = self._ahead.pop(tile, None) or self._offload.read(place)
        if 0 <= following < len(self._places):
            self._ahead = {following: self._offload.read(self._places[following])}
        raw = np.frombuffer(reading.result(), np.uint8)
        return mx.array(raw).view(place.dtype).reshape(place.shape)


@contextmanager
def offload_to(folder: Path) -> Iterator[ActivationOffload]:
    """Open a scratch file for block inputs in `folder`.

    The file never has a name, so nobody else can open it and no exit can leave it behind.
    """
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file, ThreadPoolExecutor(1) as worker:
            if no_cache := getattr(fcntl, "F_NOCACHE", None):  # macOS would keep a copy in RAM.
                fcntl.fcntl(file, no_cache, 1)
            yield ActivationOffload(file.fileno(), worker)
    except OSError as error:
        raise MlxtuneError(
            f"Block inputs could not be kept in {folder}: {error.strerror}. Make room on the disk,"
            " or name another folder in MLXTUNE_CACHE."
        ) from None
