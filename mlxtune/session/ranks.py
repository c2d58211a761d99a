"""Data-parallel training: the processes that `mlx.launch` starts, and all that they exchange.

Every rank reads the whole of each batch, and computes a share of it. Gradients are summed in every
iteration, so all ranks hold the same state, and rank 0 can save it whatever became of the others.

Each exchange starts with a message from every rank. One that has to stop says so in its next.
"""

import json
import multiprocessing
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxtune.engine.trees import Arrays, in_groups
from mlxtune.errors import (
    InputError,
    MlxtuneError,
    OutOfMemoryError,
    SilentRankError,
    TerminatedError,
    first_line,
)

_BYTES_AT_ONCE = 8 * 2**20
# If one rank stops with one of these, the others raise the same.
_SHARED_ERRORS: dict[str, type[BaseException]] = {
    kind.__name__: kind
    for kind in (KeyboardInterrupt, TerminatedError, OutOfMemoryError, InputError)
}


class Ranks:
    """The processes of a run. Without `mlx.launch` there is one, and nothing is exchanged."""

    def __init__(self, timeout_seconds: float) -> None:
        try:
            self._group = mx.distributed.init()
        except (RuntimeError, ValueError) as error:
            raise MlxtuneError(
                f"The ranks could not connect: {first_line(error)}. Check the hosts and ports."
            ) from None
        self.rank = self._group.rank()
        self.size = self._group.size()
        self._inbox = defaultdict[str, list[tuple[int, Any]]](list)
        self._outbox: list[tuple[str, Any]] = []
        self._timeout = timeout_seconds
        if self.size > 1:
            # MLX would wait for ever for a Mac that has lost power. So the waiting is left to a
            # thread and a stream that nothing else needs, and that do not hold up an exit.
            self._thread = ThreadPool(1)
            self._stream = self._thread.apply(mx.new_stream, [mx.cpu])
            weakref.finalize(self, self._thread.close)
        self._in_step = self.size > 1  # False during an exchange, and for good if one fails.
        self._all_know_of_stop = False

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which prints and saves."""
        return self.rank == 0

    @cached_property
    def scratch(self) -> Path:
        """A folder that is gone when this object is."""
        path = tempfile.mkdtemp(prefix="mlxtune-")
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Path(path)

    def share(self, sizes: Sequence[int]) -> list[int]:
        """Return the indices of this rank's rows, given each row's size in tokens.

        The longest row that is left goes to the rank that has the fewest tokens.
        """
        loads = [0] * self.size
        mine = []
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[index]
            if rank == self.rank:
                mine.append(index)
        return sorted(mine)

    def post(self, topic: str, news: Any) -> None:
        """Send news to the other ranks, which can `take` it after the next exchange."""
        if self.size > 1:
            self._outbox.append((topic, news))

    def take(self, topic: str) -> list[tuple[int, Any]]:
        """Return the news that has arrived on a topic, each with the rank that sent it."""
        return self._inbox.pop(topic, [])

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which travels as JSON. Raises if a rank has stopped."""
        if self.size == 1:
            return [value]
        messages = self._exchange({"value": value, "news": self._outbox})
        self._outbox = []
        for rank, message in enumerate(messages):
            if "stop" in message:
                self._all_know_of_stop = True
                kind, reason = message["stop"]
                error_class = _SHARED_ERRORS.get(kind, MlxtuneError)
                raise error_class(f"Rank {rank} stopped the run. {reason}")
            if rank != self.rank:
                for topic, news in message["news"]:
                    self._inbox[topic].append((rank, news))
        return [message["value"] for message in messages]

    def check_agree(self, values: dict[str, Any]) -> None:
        """Raise unless all ranks have the same `values`. The keys name them in the error."""
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, 1):
            if names := [name for name in first if theirs.get(name) != first[name]]:
                raise InputError(
                    f"Ranks 0 and {rank} differ in {', '.join(names)}. Make them the same."
                )

    def reduce(self, value: Any, grads: Arrays) -> list[Any]:
        """Replace `grads` with their sums over the ranks, and return every rank's `value`."""
        values = self.gather(value)
        if self.size == 1:
            return values
        with self._exchanging():
            for names in in_groups(grads, _BYTES_AT_ONCE):
                shapes = [grads[name].shape for name in names]
                edges = list(accumulate(grads[name].size for name in names))[:-1]
                total = self._sum(mx.concatenate([grads.pop(name).flatten() for name in names]))
                pieces = zip(names, mx.split(total, edges), shapes, strict=True)
                grads |= {name: piece.reshape(shape) for name, piece, shape in pieces}
        return values

    def from_leader(self, path: Path) -> Path:
        """Return where this rank finds rank 0's file. The others get a copy, if it exists."""
        if self.size == 1:
            return path
        own_bytes = path.stat().st_size if path.is_file() else None
        name, file_bytes = self.gather([path.name, own_bytes])[0]
        if not self.leads:
            path = self.scratch / name
        if file_bytes is None:
            return path
        with self._exchanging(), path.open("rb" if self.leads else "wb") as file:
            for start in range(0, file_bytes, _BYTES_AT_ONCE):
                size = min(_BYTES_AT_ONCE, file_bytes - start)
                # The other ranks add zeros, so the sum is rank 0's piece.
                piece = np.frombuffer(file.read(size) if self.leads else bytes(size), np.uint8)
                total = self._sum(mx.array(piece))
                if not self.leads:
                    file.write(np.asarray(total).data)
        return path

    @contextmanager
    def together(self) -> Iterator[None]:
        """Tell the other ranks if this one ends with an error, and wait for them in any case.

        None leaves before all have saved, since `mlx.launch` ends the rest when one fails.
        """
        self._all_know_of_stop = False
        try:
            yield
            self.gather(None)
        except BaseException as error:
            with suppress(MlxtuneError):
                if self._in_step and not self._all_know_of_stop:
                    self._exchange(_stop_message(error))
                if self._in_step:
                    self._exchange({})
            raise

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        text = json.dumps(message).encode()
        with self._exchanging():
            longest = self._all_gather(np.array([len(text)], np.int32)).max()
            texts = self._all_gather(np.frombuffer(text.ljust(longest), np.uint8))
        return [json.loads(line.tobytes()) for line in texts.reshape(self.size, -1)]

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        self._in_step = False
        yield
        self._in_step = self.size > 1

    def _all_gather(self, values: np.ndarray) -> np.ndarray:
        return np.array(self._collective(mx.distributed.all_gather, mx.array(values)))

    def _sum(self, values: mx.array) -> mx.array:
        return self._collective(mx.distributed.all_sum, values)

    def _collective(self, operation: Callable[..., mx.array], values: mx.array) -> mx.array:
        def run() -> mx.array:
            result = operation(values, group=self._group, stream=self._stream)
            mx.eval(result)
            mx.synchronize(self._stream)  # Only then are its buffers let go.
            return result

        mx.eval(values)  # So that the device never waits for a peer.
        mx.synchronize()  # And so that no peer gets what the device has failed to compute.
        try:
            return self._thread.apply_async(run).get(self._timeout)
        except multiprocessing.TimeoutError:
            raise SilentRankError(
                f"Another rank has not answered for {self._timeout:g} seconds. Check its machine"
                " and the cable; if it is only slow, raise rank_timeout."
            ) from None
        except RuntimeError as error:
            raise MlxtuneError(
                f"Another rank has died or cannot be reached ({first_line(error)}). See its output."
            ) from None


def _stop_message(error: BaseException) -> dict[str, Any]:
    """Describe an error, so that the other ranks can raise one like it."""
    kind = next((name for name, cls in _SHARED_ERRORS.items() if isinstance(error, cls)), None)
    reason = str(error) if isinstance(error, MlxtuneError) else repr(error)
    return {"stop": [kind, reason]}
