"""Find what holds memory that is suspected of growing. A search never raises."""

import gc
import tracemalloc
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

import mlx.core as mx

from mlxtune.leaks import heap
from mlxtune.leaks.holders import Census
from mlxtune.text import size

_FRAMES = 8  # Enough to get from inside NumPy or a logger back to the user's line.
_LONGEST_TRACE_ITERS = 2000  # Tracing slows Python down.
_LARGEST_TRACE_BYTES = 32 * 2**20


class Search(Protocol):
    """A search for a holder. It begins when it is made, and sees what grows from then on."""

    def wait(self) -> None:
        """Let one more iteration pass."""

    def finish(self, grown_bytes: float) -> str | None:
        """Name the holder of so many bytes, if it can be found."""

    def cancel(self) -> None:
        """Stop whatever the search has running."""


class ArraySearch:
    """Searches MLX's memory, by comparing a census at its start with one at its end.

    `ignored` gives objects whose arrays are known to come and go. Unless it `begins_now`, it takes
    all that is held outside a model for growth.
    """

    def __init__(self, ignored: Callable[[], Iterable[object]], begins_now: bool = True) -> None:
        self._ignored = ignored
        self._before: Census | None = None
        if begins_now:
            with suppress(Exception):  # Such as a dictionary that another thread is changing.
                self._before = self._census()

    def wait(self) -> None:
        """Do nothing, since nothing runs between the two censuses."""

    def finish(self, grown_bytes: float) -> str | None:
        holder = None
        with suppress(Exception):
            now = self._census()
            holder = now.culprit(self._before, grown_bytes)
            if not holder and self._before and self._before.is_whole and now.is_whole:
                holder = _out_of_reach(now.compiled, grown_bytes)
        return holder

    def cancel(self) -> None:
        """Do nothing, since there is nothing to undo."""

    def _census(self) -> Census:
        """Take a census with garbage collection off, since that would change what is measured."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return Census.take(self._ignored())
        finally:
            if was_enabled:
                gc.enable()


def _out_of_reach(compiled: list[str], grown_bytes: float) -> str:
    """Name what must hold the growth if no variable leads to it."""
    before = mx.get_active_memory()
    gc.collect()
    if before - mx.get_active_memory() >= 2 * grown_bytes:
        return "objects in reference cycles, which only `gc.collect()` frees"
    such = f" such as {' or '.join(compiled[:3])}" if compiled else ""
    return (
        f"MLX itself, since nothing in Python was found to hold it. A compiled function{such} keeps"
        " a trace for every new shape"
    )


class HostSearch:
    """Searches the rest of the process with `tracemalloc`. A trace of the user's own runs on."""

    def __init__(self) -> None:
        self._after: Counter[str] | None = None
        self._iters = 0
        self._stop_trace: Callable[[], object] | None = None
        if tracemalloc.is_tracing():
            self._before = _allocated()
        else:
            self._before = Counter[str]()
            # The trace also stops if this search is dropped without being cancelled.
            self._stop_trace = weakref.finalize(self, tracemalloc.stop)
            tracemalloc.start(_FRAMES)

    def wait(self) -> None:
        self._iters += 1
        is_large = tracemalloc.get_tracemalloc_memory() > _LARGEST_TRACE_BYTES
        if self._after is None and (is_large or self._iters >= _LONGEST_TRACE_ITERS):
            self._end()

    def finish(self, grown_bytes: float) -> str | None:
        was_cut_short = self._after is not None
        gained = self._end() - self._before
        if gained:
            line, held = gained.most_common(1)[0]
            enough = min(grown_bytes / 4, 2**20 if was_cut_short else grown_bytes)
            if held >= enough:
                return f"what {line} allocates ({size(held)} in {self._iters:,} iterations)"
        if was_cut_short or not self._after:
            return None
        return "native code such as MLX's or a tokenizer's, since nothing in Python holds it"

    def cancel(self) -> None:
        if self._stop_trace:
            self._stop_trace()

    def _end(self) -> Counter[str]:
        """Stop tracing, and return what was held when it stopped."""
        if self._after is None:
            self._after = _allocated()
        self.cancel()
        return self._after


def _allocated() -> Counter[str]:
    """Count the traced bytes that are still held, by the innermost line that is the user's."""
    found = Counter[str]()
    with suppress(Exception):  # Someone else may have stopped the trace.
        if tracemalloc.get_tracemalloc_memory() < 4 * _LARGEST_TRACE_BYTES:
            for group in tracemalloc.take_snapshot().statistics("traceback"):
                frames = group.traceback[::-1]
                users = (frame for frame in frames if not heap.is_library(frame.filename))
                frame = next(users, frames[0])
                found[f"{frame.filename}:{frame.lineno}"] += group.size
    return found
