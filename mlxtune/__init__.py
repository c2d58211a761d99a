"""LoRA fine-tuning for Apple Silicon that fits in memory and finishes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlxtune import blas as _blas  # noqa: F401  (must come before MLX)
from mlxtune.errors import InputError, MlxtuneError, OutOfMemoryError

if TYPE_CHECKING:
    from mlxtune.config import Config
    from mlxtune.events import Event
    from mlxtune.grad import value_and_grad
    from mlxtune.memory.watch import MemoryWatch
    from mlxtune.run.train import Result, train

__all__ = [
    "Config",
    "Event",
    "InputError",
    "MemoryWatch",
    "MlxtuneError",
    "OutOfMemoryError",
    "Result",
    "train",
    "value_and_grad",
]

# Imported on first use: mlx-lm takes seconds to import, and `--help` should not.
_HOMES = {
    "Config": "config",
    "Event": "events",
    "MemoryWatch": "memory.watch",
    "Result": "run.train",
    "train": "run.train",
    "value_and_grad": "grad",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mlxtune' has no attribute {name!r}")
    return getattr(import_module(f"mlxtune.{_HOMES[name]}"), name)
