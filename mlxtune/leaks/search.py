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
    """Begins when it is made, and sees what grows from then on."""

    def wait(self) -> None:
        """Call after each iteration."""

    def finish(self, grown_bytes: float) -> str | None:
        """Names the holder of so many bytes, if it can."""

    def cancel(self) -> None: ...


class ArraySearch:
    """For MLX's memory. `ignored` gives objects whose arrays are known to come and go."""

    def __init__(self, ignored: Callable[[], Iterable[object]], begins_now: bool = True) -> None:
        """Unless it `begins_now`, it takes all that is held outside a model for growth."""
        self._ignored, self._before = ignored, None
        with suppress(Exception):  # Such as a dictionary that another thread is changing.
            self._before = self._census() if begins_now else None

    def wait(self) -> None:
        """Nothing runs between the two censuses."""

    def finish(self, grown_bytes: float) -> str | None:
        holder = None
        with suppress(Exception):
            now = self._census()
            holder = now.culprit(self._before, grown_bytes)
            if not holder and self._before and self._before.is_whole and now.is_whole:
                holder = _out_of_reach(now.compiled, grown_bytes)
        return holder

    def cancel(self) -> None:
        """There is nothing to undo."""

    def _census(self) -> Census:
        """A garbage collection in the middle of it would change what is measured."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return Census.take(self._ignored())
        finally:
            if was_enabled:
                gc.enable()


def _out_of_reach(compiled: list[str], grown_bytes: float) -> str:
    """What is left when no variable leads to the growth."""
    before = mx.get_active_memory()
    gc.collect()
    if before - mx.get_active_memory() >= 2 * grown_bytes:
        return "objects in reference cycles, which only `gc.collect()` frees"
    such = f" such as {' or '.join(compiled[:3])}" * bool(compiled)
    return (
        f"MLX itself, since nothing in Python was found to hold it. A compiled function{such} keeps"
        " a trace for every new shape"
    )


class HostSearch:
    """For the rest of the process. It leaves a trace of the user's own running."""

    def __init__(self) -> None:
        is_ours = not tracemalloc.is_tracing()
        self._before = Counter[str]() if is_ours else _allocated()
        self._after: Counter[str] | None = None
        self._iters = 0
        self.cancel = weakref.finalize(self, tracemalloc.stop if is_ours else lambda: None)
        if is_ours:
            tracemalloc.start(_FRAMES)

    def wait(self) -> None:
        self._iters += 1
        is_large = tracemalloc.get_tracemalloc_memory() > _LARGEST_TRACE_BYTES
        if self._after is None and (is_large or self._iters >= _LONGEST_TRACE_ITERS):
            self._end()

    def finish(self, grown_bytes: float) -> str | None:
        was_cut_short = self._after is not None
        for line, held in (self._end() - self._before).most_common(1):
            if held >= min(grown_bytes / 4, 2**20 if was_cut_short else grown_bytes):
                return f"what {line} allocates ({size(held)} in {self._iters:,} iterations)"
        if was_cut_short or not self._after:
            return None
        return "native code such as MLX's or a tokenizer's, since nothing in Python holds it"

    def _end(self) -> Counter[str]:
        self._after = _allocated() if self._after is None else self._after
        self.cancel()
        return self._after


def _allocated() -> Counter[str]:
    """The traced bytes that are still held, by the innermost line that is not a library's."""
    found = Counter[str]()
    with suppress(Exception):  # Someone else may have stopped the trace.
        if tracemalloc.get_tracemalloc_memory() < 4 * _LARGEST_TRACE_BYTES:
            for group in tracemalloc.take_snapshot().statistics("traceback"):
                frames = group.traceback[::-1]
                frame = next((f for f in frames if not heap.is_library(f.filename)), frames[0])
                found[f"{frame.filename}:{frame.lineno}"] += group.size
    return found
