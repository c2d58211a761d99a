"""What training minimizes. Each objective is one file, which knows its rows, loss and metrics."""

import dataclasses
from importlib import import_module

from mlxtune.config import TrainingSettings
from mlxtune.objectives.base import Objective

__all__ = ["Objective", "objective_of"]


def objective_of(settings: TrainingSettings) -> Objective:
    """The objective that a config names. Its fields are the settings of the same names."""
    name = settings.objective
    cls = getattr(import_module(f"{__name__}.{name}"), name.upper())
    return cls(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(cls)})
