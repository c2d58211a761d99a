"""Which of a model's parts the frozen cache can stand in for."""

import sys
from dataclasses import dataclass

import mlx.nn as nn
from mlx_lm.utils import get_total_parameters

from mlxtune.engine import Engine, Support, WeightLoader
from mlxtune.engine.check import support_of
from mlxtune.engine.neftune import embedding_table
from mlxtune.engine.split import Split
from mlxtune.engine.traversal import NotStreamableError
from mlxtune.model.lora import dense_weight

NO_TILES = "the model does not run in tiles"


class ObstacleError(Exception):
    """The frozen cache cannot serve this run, for the reason given."""


@dataclass(frozen=True)
class Boundary:
    """A model divided above its lowest `blocks`. A step from there needs none of `unused`.

    `lower` and `upper` are a token's multiplications below it, and above it there and back.
    """

    split: Split
    blocks: int
    unused: list[nn.Module]
    lower: int
    upper: int

    @classmethod
    def of(cls, model: nn.Module) -> "Boundary":
        """No weight is read."""
        engine = Engine(model, Support.TILES)
        split, table = engine.split, embedding_table(model)
        if split.outer:
            raise ObstacleError("the embedding or the head trains")
        if not split.parameters:
            raise ObstacleError("there is no adapter")
        if not (blocks := split.first_trained):
            raise ObstacleError("all blocks train")
        if engine.max_tiled_width < sys.maxsize:
            raise ObstacleError("the model's position embeddings depend on a batch's length")
        try:
            calls = split.sample()[1]
        except Exception:  # Model code may raise anything when taken apart.
            raise ObstacleError(NO_TILES) from None
        for call in reversed(calls):  # A block that hands its keys to one that runs has to run too.
            if call.index >= blocks:
                blocks = min([blocks, *(link.block for link in call.takes)])
        if not blocks:
            raise ObstacleError("the trained blocks take their keys from the first block")
        lower, upper = split.blocks[:blocks], split.blocks[blocks:]
        if any(isinstance(m, nn.Dropout) and m._p_1 < 1 for b in lower for m in b.modules()):
            raise ObstacleError("the frozen blocks have dropout")
        is_needed = any(call.reads_stem for call in calls[blocks:]) or is_tied(model, table)
        below, above = (sum(map(get_total_parameters, part)) for part in (lower, upper))
        unused = lower if is_needed else [*lower, table]
        return cls(split, blocks, unused, below, 2 * (above + dense_weight(table).size))


def engine_above(
    blocks: int,
    model: nn.Module,
    loader: WeightLoader | None,
    whole_loader: WeightLoader | None,
    holds_all: bool,
) -> Engine:
    """The check of an unknown model is strictest if memory `holds_all` weights meanwhile."""
    try:
        support, _ = support_of(model, None if holds_all else whole_loader)
    except NotStreamableError:
        raise ObstacleError(NO_TILES) from None
    if support is not Support.TILES:
        raise ObstacleError(NO_TILES)
    engine = Engine(model, support, loader)
    engine.boundary, engine.whole_loader = blocks, whole_loader or engine.loader
    engine.whole_loader.drop()
    return engine


def is_tied(model: nn.Module, table: nn.Module) -> bool:
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.QuantizedLinear))
    inner = {id(module) for block in model.layers for module in block.modules()}
    return all(id(m) in inner or m.weight.shape[0] != table.weight.shape[0] for m in layers)
