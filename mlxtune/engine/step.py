"""The sweep: a loss and its exact gradient, with or without recomputation."""

import enum
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine import block
from mlxtune.engine.batch import Batch
from mlxtune.engine.head import Head, Objective, log_probs
from mlxtune.engine.split import Call, Split, derive
from mlxtune.engine.trees import Arrays, add, assign, pull_back, restoring, trainable


class Support(enum.Enum):
    """How finely a model's step can be cut."""

    TILES = "tiles"
    BLOCKS = "blocks"
    WHOLE = "whole"


@dataclass(frozen=True)
class Plan:
    """How to run a step. All plans give the same gradients, to rounding.

    A batch with more than `part_tokens` positions is for the caller to run in parts, by rows.
    """

    recompute: bool
    tile_tokens: int
    part_tokens: int | None = None

    def rows_at_once(self, width: int) -> int:
        return max(1, self.part_tokens // width) if self.part_tokens else sys.maxsize


@dataclass(frozen=True)
class Step:
    """An evaluated step: the loss, the rows' sums, and float32 gradients by parameter path."""

    loss: mx.array
    sums: mx.array
    grads: Arrays


class Engine:
    """Runs steps of one model. `engine_for` finds the `support` that is right for it."""

    def __init__(
        self, model: nn.Module, support: Support, only: Sequence[int] | None = None
    ) -> None:
        """`only` leaves out all other blocks, which is for measuring a part of a step."""
        self.model = model
        self.support = support
        self.split = Split(model, only)
        # Past its trained length a dynamic RoPE depends on the row's length, which no tile knows.
        self._max_tiled_width = min(
            (m.max_position_embeddings for m in model.modules() if _is_dynamic_rope(m)),
            default=None,
        )

    def step(self, batch: Batch, objective: Objective, plan: Plan) -> Step:
        with _own_random_stream() as seed:
            if self.support is Support.WHOLE:
                sums, grads = self._plain(batch, objective)
            elif plan.recompute:
                sums, grads = self._recomputing(batch, objective, plan.tile_tokens, seed)
            else:
                sums, grads = self._keeping(batch, objective, plan.tile_tokens, seed)
        step = Step(objective(sums), sums, grads)
        mx.eval(step.loss, step.sums, step.grads)  # No graph leaves the engine.
        return step

    def score(self, batch: Batch, tile_tokens: int) -> mx.array:
        """Each row's weighted sum of log-probabilities, holding one block's input at a time."""
        with _own_random_stream() as seed:
            if self.support is Support.WHOLE:
                sums = self._plain_sums(batch)
            else:
                tiles = self.tiles(batch, tile_tokens)
                hidden, grid = self._trace(tiles, seed)
                [hidden] = _tape(grid, hidden, len(grid), len(grid))
                sums = Head(self.split, tiles, tile_tokens, seed).sums(hidden)
        mx.eval(sums)
        return sums

    def tiles(self, batch: Batch, tile_tokens: int) -> list[Batch]:
        too_long = self._max_tiled_width is not None and batch.width > self._max_tiled_width
        if self.support is not Support.TILES or too_long:
            return [batch]
        return batch.tiles(tile_tokens)

    def _trace(self, tiles: list[Batch], seed: int) -> tuple[list[mx.array], list[Sequence[Call]]]:
        """The first block's input by tile, and the calls by block and tile."""
        offsets = accumulate((tile.width for tile in tiles[:-1]), initial=0)
        traces = [
            self.split.stem(tile.inputs, offset, len(tiles) > 1, seed)
            for tile, offset in zip(tiles, offsets, strict=True)
        ]
        grid: list[Sequence[Call]] = list(zip(*(calls for _, calls in traces), strict=True))
        return [hidden for hidden, _ in traces], grid

    def _recomputing(
        self, batch: Batch, objective: Objective, tile_tokens: int, seed: int
    ) -> tuple[mx.array, Arrays]:
        tiles = self.tiles(batch, tile_tokens)
        outer = self.split.outer_parameters()
        first, depth = self.split.first_trained(), len(self.split.blocks)
        hidden, grid = self._trace(tiles, seed)
        tape = _tape(grid, hidden, lowest_taped(first, depth), depth)

        cotangents = tape.pop()  # The head turns the last block's output into its gradient.
        head = Head(self.split, tiles, tile_tokens, seed)
        sums, grads = head.backward(cotangents, objective, outer)

        for index in reversed(range(first, depth)):
            tape = tape or _tape(grid, self._trace(tiles, seed)[0], first, index)
            to_input = index > first or bool(outer)
            found = block.backward(grid[index], tape.pop(), cotangents, to_input)
            grads |= {self.split.prefixes[index] + name: grad for name, grad in found.items()}
        if outer:
            grads = add(grads, self._stem_backward(tiles, cotangents, outer, seed))
        return sums, grads

    def _stem_backward(
        self, tiles: list[Batch], cotangents: list[mx.array], outer: Arrays, seed: int
    ) -> Arrays:
        def stem(parameters: Arrays) -> Arrays:
            assign(self.model, parameters)
            return {str(i): hidden for i, hidden in enumerate(self._trace(tiles, seed)[0])}

        with restoring(self.model, outer):
            return pull_back(stem, [outer], {str(i): c for i, c in enumerate(cotangents)})[0]

    def _keeping(
        self, batch: Batch, objective: Objective, tile_tokens: int, seed: int
    ) -> tuple[mx.array, Arrays]:
        """One graph for all blocks, so nothing is computed twice; the head is as lean as ever."""
        outer = self.split.outer_parameters()
        parameters = self.split.inner_parameters() | outer
        head = Head(self.split, [batch], tile_tokens, seed)

        def surrogate(parameters: Arrays) -> tuple[mx.array, tuple[mx.array, Arrays]]:
            assign(self.model, parameters)
            hidden, calls = self.split.stem(batch.inputs, 0, False, seed)
            for call in calls:
                hidden, _ = call(hidden, {})
            assign(self.model, outer)  # The head finds the tail's gradients by itself.
            cotangent = [mx.stop_gradient(hidden)]
            found = head.backward(cotangent, objective, outer, eager=False)
            # This product has the loss's gradient. Its value is never computed.
            return (hidden * mx.stop_gradient(cotangent[0])).sum(), found

        with restoring(self.model, parameters):
            (_, (sums, tail_grads)), grads = mx.value_and_grad(surrogate)(parameters)
        return sums, add(tail_grads, grads)

    def _plain(self, batch: Batch, objective: Objective) -> tuple[mx.array, Arrays]:
        def loss(parameters: Arrays) -> tuple[mx.array, mx.array]:
            assign(self.model, parameters)
            sums = self._plain_sums(batch)
            return objective(sums), sums

        parameters = trainable(self.model)
        with restoring(self.model, parameters):
            (_, sums), grads = mx.value_and_grad(loss)(parameters)
        return sums, add({}, grads)

    def _plain_sums(self, batch: Batch) -> mx.array:
        logits = self.model(mx.array(batch.inputs)).flatten(0, 1)
        scores = log_probs(logits, mx.array(batch.targets).flatten())
        return (scores.reshape(batch.weights.shape) * mx.array(batch.weights)).sum(axis=1)


def lowest_taped(first: int, depth: int) -> int:
    """The lowest block whose input the forward pass keeps.

    The peak comes at the top block, under a full tape. The lowest blocks' inputs are not needed
    until that memory is free again, so they are rebuilt then: an eighth less tape for at most
    4% more arithmetic.
    """
    return max(first, depth // 8)


def _tape(
    grid: list[Sequence[Call]], hidden: list[mx.array], low: int, high: int
) -> list[list[mx.array]]:
    """The inputs of blocks `low` to `high`, where the head counts as one more block.

    Consumes `hidden`, the first block's input.
    """
    tape = []
    for index in range(high):
        if index >= low:
            tape.append(list(hidden))
        block.forward(grid[index], hidden)
    return [*tape, hidden]


def _is_dynamic_rope(module: nn.Module) -> bool:
    return type(module).__name__ == "DynamicNTKScalingRoPE"  # mlx-lm defines it more than once.


@contextmanager
def _own_random_stream() -> Iterator[int]:
    """A seed for one step. The step reseeds freely; the caller's stream moves on by one draw."""
    seed = int(mx.random.randint(0, 2**31 - 1))
    try:
        yield seed
    finally:
        mx.random.seed(derive(seed))
