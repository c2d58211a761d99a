"""Read MLX's counters and the process's footprint together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import mlx.core as mx

from mlxtune.memory import system


@dataclass(frozen=True)
class Reading:
    peak_bytes: int
    active_bytes: int
    cache_bytes: int
    process_bytes: int


def active_bytes() -> int:
    mx.synchronize()  # Metal releases a buffer a moment after the evaluation that used it.
    return mx.get_active_memory()


def read() -> Reading:
    """The peak is that since `mx.reset_peak_memory`."""
    active = active_bytes()
    peak = max(mx.get_peak_memory(), active)
    return Reading(peak, active, mx.get_cache_memory(), system.process_bytes())


@contextmanager
def bounded_cache(limit_bytes: int) -> Iterator[None]:
    """Batches of many lengths would otherwise fill the buffer cache without bound."""
    previous = mx.set_cache_limit(limit_bytes)
    try:
        yield
    finally:
        mx.set_cache_limit(previous)
