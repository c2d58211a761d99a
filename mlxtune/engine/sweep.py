"""The recomputing step: up through the blocks, through the head, and down again."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine import block
from mlxtune.engine.batch import Batch
from mlxtune.engine.call import Call
from mlxtune.engine.head import Head, Loss
from mlxtune.engine.split import Split
from mlxtune.engine.spool import Spool, Tiles
from mlxtune.engine.trees import Arrays, add, pull_back
from mlxtune.errors import InputError

UNTAPED_SHARE = 1 / 4


class NotStreamableError(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"This model's weights cannot be streamed from disk: {reason}.")


class Weights:
    """Told which weights are needed when. These are all in memory, so there is nothing to do."""

    streamed = False

    def need(self, current: nn.Module | None, following: nn.Module | None = None) -> None:
        """`current` is a block, or None for the stem and the tail."""

    def release(self) -> None:
        """None are needed for now."""


def lowest_taped(first: int, depth: int) -> int:
    """The lowest block whose input the forward pass keeps in memory.

    The peak comes at the top block, under a full tape. The lowest blocks' inputs are not needed
    until that memory is free again, so they are rebuilt then: a quarter less tape for at most
    8% more arithmetic.
    """
    return max(first, int(depth * UNTAPED_SHARE))


class Sweep:
    """One batch, which is cut into tiles already."""

    def __init__(
        self, split: Split, weights: Weights, batch: Batch, tile_tokens: int, seed: int
    ) -> None:
        self._split, self._weights, self._batch, self._seed = split, weights, batch, seed
        self._blocks = split.blocks
        self._head = Head(split, batch, tile_tokens, seed)
        self._shared = block.Shared()
        self._grid: list[Sequence[Call]] = []  # By block, then by tile.

    def sums(self) -> mx.array:
        depth = len(self._blocks)
        hidden = self._climb(depth, depth, list)[1]
        self._weights.need(None)
        return self._head.sums(hidden)

    def gradients(self, loss: Loss, spool: Spool | None) -> tuple[mx.array, Arrays]:
        split, depth = self._split, len(self._blocks)
        outer, first = split.outer, split.first_trained
        if spool:
            tape, cotangents = self._climb(first, depth, spool.keep)
        else:
            tape, cotangents = self._climb(lowest_taped(first, depth), depth, list)
        self._weights.need(None)
        sums, grads = self._head.backward(cotangents, loss)

        for index in reversed(range(first, depth)):
            if not tape:
                lower, top = self._climb(first, index, list)
                tape = [*lower, top]
                del lower, top
            self._weights.need(
                self._blocks[index], self._blocks[index - 1] if index > first else None
            )
            to_input = index > first or bool(outer)
            calls, trained = self._grid[index], split.by_block[index]
            grads |= block.backward(calls, trained, tape.pop(), cotangents, self._shared, to_input)
        if outer:
            self._weights.need(None)
            grads = add(grads, self._stem_backward(cotangents))
        return sums, grads

    def _climb(
        self, low: int, high: int, keep: Callable[[list[mx.array]], Tiles]
    ) -> tuple[list[Tiles], list[mx.array]]:
        """Run the blocks below `high`. Returns their inputs from `low` up, and the last output."""
        self._weights.need(None)
        hidden, self._grid = self._split.trace(self._batch, self._seed)
        if self._weights.streamed:
            mx.eval(hidden)  # So that the embedding can go.
        tape = []
        for index in range(high):
            self._weights.need(
                self._blocks[index], self._blocks[index + 1] if index + 1 < high else None
            )
            if index >= low:
                tape.append(keep(hidden))
            block.forward(self._grid[index], hidden, self._shared)
        return tape, hidden

    def _stem_backward(self, cotangents: list[mx.array]) -> Arrays:
        split = self._split

        def stem(parameters: Arrays) -> Arrays:
            split.outer.put(parameters)
            return {str(i): x for i, x in enumerate(split.trace(self._batch, self._seed)[0])}

        with split.outer.restored() as outer:
            return pull_back(stem, [outer], {str(i): c for i, c in enumerate(cotangents)})[0]
