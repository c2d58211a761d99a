"""Read MLX's counters together with the process's footprint, and the time."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxtune.device import system


@dataclass(frozen=True)
class Reading:
    """MLX's three counters and the process's footprint, at one moment."""

    peak_bytes: int
    active_bytes: int
    cache_bytes: int
    process_bytes: int

    @property
    def host_bytes(self) -> int:
        """The part of the process that is not MLX's."""
        return self.process_bytes - self.active_bytes - self.cache_bytes


def active_bytes() -> int:
    """Wait for the device, and return the bytes of MLX's live arrays.

    This raises if any work so far has failed, which Metal may not have reported yet.
    """
    mx.synchronize()  # Metal releases a buffer a moment after the evaluation that used it.
    return mx.get_active_memory()


def read(trim: bool = False) -> Reading:
    """Take a reading, whose peak is that since `mx.reset_peak_memory`.

    `trim` first has `malloc` give freed memory back, so that the footprint counts only what
    is in use. The next step pays to fetch it again.
    """
    active = active_bytes()
    if trim:
        system.trim()
    peak = max(mx.get_peak_memory(), active)
    return Reading(peak, active, mx.get_cache_memory(), system.process_bytes())


def clock() -> float:
    """Return the time in seconds by which the device's work is timed."""
    return time.perf_counter()


def recover() -> None:
    """Let the work that was queued behind a failure fail too, and free what it had."""
    with suppress(RuntimeError):
        mx.synchronize()
    mx.clear_cache()


def tree_bytes(tree: Any) -> int:
    """Sum the sizes of the arrays in a tree, whether or not they are evaluated."""
    return sum(leaf.nbytes for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array))
