"""Which of a model's parts the frozen cache can stand in for."""

import sys
from dataclasses import dataclass

import mlx.nn as nn
from mlx_lm.utils import get_total_parameters

from mlxtune.engine import Engine, Support, WeightLoader
from mlxtune.engine.check import support_of
from mlxtune.engine.split import Split
from mlxtune.engine.traversal import NotStreamableError
from mlxtune.layers import embedding_table
from mlxtune.model.lora import dense_weight

NO_TILES = "the model does not run in tiles"


class ObstacleError(Exception):
    """The frozen cache cannot serve this run, for the reason given."""


@dataclass(frozen=True)
class Boundary:
    """The place above a model's lowest `blocks` at which a step starts from the frozen cache.

    Such a step needs none of the `unused` modules. `work_below` counts a token's multiplications
    below the boundary, and `work_above` those of the forward and backward pass above it.
    """

    split: Split
    blocks: int
    unused: list[nn.Module]
    work_below: int
    work_above: int

    @classmethod
    def of(cls, model: nn.Module) -> "Boundary":
        """Find the highest boundary without reading any weight, or raise `ObstacleError`."""
        engine = Engine(model, Support.TILES)
        split = engine.split
        table = embedding_table(model)
        _check_cacheable(engine)
        try:
            calls = split.sample()[1]
        except Exception:  # Model code may raise anything when taken apart.
            raise ObstacleError(NO_TILES) from None

        blocks = split.first_trained
        for call in reversed(calls):  # A block that hands its keys to one that runs has to run too.
            if call.index >= blocks:
                blocks = min([blocks, *(link.block for link in call.takes)])
        if not blocks:
            raise ObstacleError("the trained blocks take their keys from the first block")
        lower, upper = split.blocks[:blocks], split.blocks[blocks:]
        if any(_has_dropout(block) for block in lower):
            raise ObstacleError("the frozen blocks have dropout")

        needs_table = any(call.reads_stem for call in calls[blocks:]) or is_tied(model, table)
        weights_above = sum(map(get_total_parameters, upper)) + dense_weight(table).size
        return cls(
            split,
            blocks,
            unused=lower if needs_table else [*lower, table],
            work_below=sum(map(get_total_parameters, lower)),
            work_above=2 * weights_above,
        )


def _check_cacheable(engine: Engine) -> None:
    """Raise `ObstacleError` unless the lowest blocks give the same output for a row every time."""
    if engine.split.outer:
        raise ObstacleError("the embedding or the head trains")
    if not engine.split.parameters:
        raise ObstacleError("there is no adapter")
    if not engine.split.first_trained:
        raise ObstacleError("all blocks train")
    if engine.max_tiled_width < sys.maxsize:
        raise ObstacleError("the model's position embeddings depend on a batch's length")


def _has_dropout(block: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module._p_1 < 1 for module in block.modules())


def engine_above(
    blocks: int,
    model: nn.Module,
    loader: WeightLoader | None,
    whole_loader: WeightLoader | None,
    holds_all: bool,
) -> Engine:
    """Make an engine whose steps start above the lowest `blocks`, or raise `ObstacleError`.

    `whole_loader` also reads the weights that those steps do without. An unknown architecture is
    checked first, most strictly if memory `holds_all` of the weights meanwhile.
    """
    try:
        support, _ = support_of(model, None if holds_all else whole_loader)
    except NotStreamableError:
        raise ObstacleError(NO_TILES) from None
    if support is not Support.TILES:
        raise ObstacleError(NO_TILES)
    engine = Engine(model, support, loader)
    engine.boundary = blocks
    engine.whole_loader = whole_loader or engine.loader
    engine.whole_loader.drop()
    return engine


def is_tied(model: nn.Module, table: nn.Module) -> bool:
    """Tell whether the embedding `table` is also the head, as no other layer could be."""
    in_blocks = {id(module) for block in model.layers for module in block.modules()}
    vocabulary = table.weight.shape[0]
    return not any(
        isinstance(module, nn.Linear | nn.QuantizedLinear)
        and id(module) not in in_blocks
        and module.weight.shape[0] == vocabulary
        for module in model.modules()
    )
