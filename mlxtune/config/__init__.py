"""Settings: what they are, and how they are read from files, mappings and flags."""

from mlxtune.config.schema import (
    AdapterSettings,
    Config,
    DataSettings,
    EvaluationSettings,
    Features,
    HubSet,
    LoraParameters,
    MemorySettings,
    ModelSettings,
    OutputSettings,
    Schedule,
    TrainingSettings,
)
from mlxtune.config.sources import ConfigSource, load_config

__all__ = [
    "AdapterSettings",
    "Config",
    "ConfigSource",
    "DataSettings",
    "EvaluationSettings",
    "Features",
    "HubSet",
    "LoraParameters",
    "MemorySettings",
    "ModelSettings",
    "OutputSettings",
    "Schedule",
    "TrainingSettings",
    "load_config",
]
