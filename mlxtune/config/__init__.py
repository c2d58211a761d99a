"""Settings: what they are, and how they are read from files, mappings and flags."""

from mlxtune.config.schema import Config, Features, HubSet, LoraParameters, Schedule
from mlxtune.config.sources import ConfigSource, load_config

__all__ = [
    "Config",
    "ConfigSource",
    "Features",
    "HubSet",
    "LoraParameters",
    "Schedule",
    "load_config",
]
