"""LoRA fine-tuning for Apple Silicon that fits in memory and finishes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlxtune import blas as _blas  # noqa: F401  (must come before MLX)
from mlxtune.errors import InputError, MlxtuneError, OutOfMemoryError

if TYPE_CHECKING:
    from mlxtune.config import Config
    from mlxtune.events import Event
    from mlxtune.grad import value_and_grad
    from mlxtune.leaks.memory_watch import MemoryWatch
    from mlxtune.objectives import Objective
    from mlxtune.rows import Example
    from mlxtune.training.reporter import Result
    from mlxtune.training.trainer import Trainer, train

__all__ = [
    "Config",
    "Event",
    "Example",
    "InputError",
    "MemoryWatch",
    "MlxtuneError",
    "Objective",
    "OutOfMemoryError",
    "Result",
    "Trainer",
    "evaluate",
    "export",
    "init",
    "load",
    "questions",
    "train",
    "value_and_grad",
]

# Imported on first use: mlx-lm takes seconds to import, and `--help` should not.
_HOMES = {
    "Config": "config",
    "Event": "events",
    "Example": "rows",
    "MemoryWatch": "leaks.memory_watch",
    "Objective": "objectives",
    "Result": "training.reporter",
    "Trainer": "training.trainer",
    "evaluate": "evaluation.compare",
    "export": "exporting.export",
    "init": "drafting.first_config",
    "load": "prediction.tuned_model",
    "questions": "questioning.job",
    "train": "training.trainer",
    "value_and_grad": "grad",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mlxtune' has no attribute {name!r}")
    return getattr(import_module(f"mlxtune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
