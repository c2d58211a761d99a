"""The budget of a run, and MLX's process-wide limits."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import mlx.core as mx

from mlxtune.device import system
from mlxtune.device.backend import on_gpu
from mlxtune.errors import SilentRankError

_SHARE_OF_RAM = 0.9


@dataclass(frozen=True)
class Budget:
    """Bytes for the whole process. A run plans for `target` and never passes `limit`.

    The two differ only by default: a run that fits in the machine, though not in the
    recommended part of it, is warned and not turned away.
    """

    target: int
    limit: int
    is_default: bool

    @classmethod
    def of(cls, memory_budget: int | None) -> "Budget":
        """Take the user's `memory_budget` if the machine has that much, and else the default."""
        ceiling = system.ceiling_bytes()
        if memory_budget and memory_budget <= ceiling:
            return cls(target=memory_budget, limit=memory_budget, is_default=False)
        share = int(_SHARE_OF_RAM * ceiling)
        target = min(share, recommended_bytes() or share)
        return cls(target=target, limit=ceiling, is_default=True)


def wired_bytes(setting: str | int) -> int:
    """Return how much memory to wire, which is none unless the `setting` is a size.

    MLX fills the quota from all buffers and not only the weights, and wiring short-lived ones has
    caused kernel panics.
    """
    return min(setting, recommended_bytes() or 0) if isinstance(setting, int) else 0


def bound_cache(cache_bytes: int, step_bytes: int, peak_bytes: int) -> None:
    """Let MLX's memory with its buffer cache pass `peak_bytes` by only `cache_bytes`.

    A GPU's allocator evicts from the cache as it nears the memory limit. So there the cache can
    also carry the `step_bytes` of one step over to the next, which spares fetching them again.
    """
    if on_gpu():
        mx.set_memory_limit(peak_bytes + cache_bytes)
        mx.set_cache_limit(cache_bytes + step_bytes)
    else:
        mx.set_cache_limit(cache_bytes)


def buffer_limit() -> int | None:
    """Return how many live buffers the device allows, if it has a limit."""
    return _device_figure("resource_limit")


@contextmanager
def holding(set_limit: Callable[[int], int], value: int) -> Iterator[None]:
    """Use one of `mx.set_*_limit`, and put the old value back."""
    previous = set_limit(value)
    try:
        yield
    finally:
        if not isinstance(sys.exception(), SilentRankError):  # MLX would wait for that stream.
            set_limit(previous)


def recommended_bytes() -> int | None:
    """Return Metal's recommended working set, or None on another back end."""
    return _device_figure("max_recommended_working_set_size")


def _device_figure(name: str) -> int | None:
    return int(mx.device_info().get(name, 0)) or None
