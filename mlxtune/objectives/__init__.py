"""What training minimizes. Each objective is one file, which knows its rows, loss and metrics."""

import dataclasses
from typing import Any

from mlxtune.config import Config
from mlxtune.objectives.base import Objective
from mlxtune.objectives.distill import Distill
from mlxtune.objectives.dpo import DPO
from mlxtune.objectives.grpo import GRPO
from mlxtune.objectives.kto import KTO
from mlxtune.objectives.orpo import ORPO
from mlxtune.objectives.sft import SFT

__all__ = ["GRPO", "Objective", "objective_of"]

_BUILT_IN: dict[str, Any] = {c.__name__.lower(): c for c in (SFT, DPO, ORPO, KTO, GRPO, Distill)}


def objective_of(config: Config) -> Objective:
    """The objective that a config names. Its fields are the settings of the same names."""
    cls = _BUILT_IN[config.objective]
    return cls(**{field.name: getattr(config, field.name) for field in dataclasses.fields(cls)})
