"""The budget of a run, and MLX's process-wide limits."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import mlx.core as mx

from mlxtune.errors import SilentRankError
from mlxtune.memory import system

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
        ceiling = system.ceiling_bytes()
        if memory_budget and memory_budget <= ceiling:
            return cls(memory_budget, memory_budget, False)
        target = int(_SHARE_OF_RAM * ceiling)
        return cls(min(target, _recommended_bytes() or target), ceiling, True)


def wired_bytes(setting: str | int, weights_bytes: int) -> int:
    """Wiring only the weights keeps short-lived buffers out, which have caused kernel panics."""
    wanted = setting if isinstance(setting, int) else {"auto": weights_bytes, "off": 0}[setting]
    return min(wanted, _recommended_bytes() or 0)  # Metal rejects more.


def buffer_limit() -> int | None:
    """How many live buffers the device allows."""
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


def _recommended_bytes() -> int | None:
    return _device_figure("max_recommended_working_set_size")


def _device_figure(name: str) -> int | None:
    return int(mx.device_info().get(name, 0)) or None
