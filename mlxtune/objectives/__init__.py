"""What training minimizes. Each objective is one file, which knows its rows, loss and metrics."""

import dataclasses
from importlib import import_module
from typing import Any

from mlxtune.config import Config
from mlxtune.objectives.base import Objective

__all__ = ["Objective", "objective_of"]


def objective_of(config: Config) -> Objective:
    """Make the objective that a config names. Its fields are the settings of the same names.

    Its file and its class are named as it is, apart from the class's capitals.
    """
    module = import_module(f"{__name__}.{config.objective}")
    members = vars(module)
    cls: Any = next(value for name, value in members.items() if name.lower() == config.objective)
    return cls(**{field.name: getattr(config, field.name) for field in dataclasses.fields(cls)})
