"""One training step as a grid of blocks and token tiles. It knows no config, file or terminal."""

from mlxtune.engine.batch import Batch
from mlxtune.engine.check import engine_for
from mlxtune.engine.head import Loss
from mlxtune.engine.schedule import Plan
from mlxtune.engine.scorer import Scorer
from mlxtune.engine.step import Engine, Gradient, Support
from mlxtune.engine.traversal import WeightLoader

__all__ = [
    "Batch",
    "Engine",
    "Gradient",
    "Loss",
    "Plan",
    "Scorer",
    "Support",
    "WeightLoader",
    "engine_for",
]
