"""A step, block by block: up through the blocks, through the head, and down again."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine import block, keep
from mlxtune.engine.activation_offload import ActivationOffload, BlockInputs
from mlxtune.engine.batch import Batch
from mlxtune.engine.call import Call
from mlxtune.engine.head import Head, Loss
from mlxtune.engine.pace import Deferred, Pace, Stage
from mlxtune.engine.recipes import recipes_for_norms
from mlxtune.engine.schedule import Schedule
from mlxtune.engine.split import Split
from mlxtune.engine.trees import Arrays, add, pull_back, widen
from mlxtune.errors import InputError


class NotStreamableError(InputError):
    """The model cannot run with its weights left on disk."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This model's weights cannot be streamed from disk: {reason}.")


class WeightLoader:
    """Makes weights available when they are needed. This one has them all in memory."""

    streamed = False

    def need(self, current: nn.Module | None, following: nn.Module | None = None) -> None:
        """Load the weights of `current`, start on those of `following`, and let go of the rest.

        `current` is a block, or None for the stem and the tail.
        """

    def release(self) -> None:
        """Let go of the weights that were asked for."""

    def drop(self) -> None:
        """Let go of all weights, also of those that a plain call of the model has read."""


@dataclass(frozen=True)
class TiledBatch:
    """A batch that is cut into tiles of about `tile_tokens`, and the seed of a pass over it."""

    batch: Batch
    tile_tokens: int
    seed: int


class Traversal:
    """One pass over a batch, from the block `start` up."""

    def __init__(
        self, split: Split, loader: WeightLoader, tiled: TiledBatch, pace: Pace, start: int = 0
    ) -> None:
        self._split = split
        self._blocks = split.blocks
        self._loader = loader
        self._batch = tiled.batch
        self._seed = tiled.seed
        self._pace = pace
        self._start = start
        scorer = tiled.batch.scorer.for_tiles(tiled.batch.tiles)
        self._head = Head(split, tiled.batch, scorer, tiled.tile_tokens, tiled.seed)
        self._shared = block.Shared()
        self._grid: list[Sequence[Call]] = []  # By block, then by tile.

    def hidden_states(self, blocks: int) -> list[mx.array]:
        """Return each tile's output of the lowest `blocks`."""
        hidden = self._stem()
        self._forward(hidden, range(self._start, blocks))
        return hidden

    def logprobs(self) -> mx.array:
        """Return the rows' log-probabilities, and keep nothing for a backward pass."""
        hidden = self.hidden_states(len(self._blocks))
        self._loader.need(None)
        return self._batch.by_row(self._head.scores(hidden, self._pace))

    def gradients(
        self, loss: Loss, schedule: Schedule, offload: ActivationOffload | None
    ) -> tuple[mx.array, Arrays]:
        """Return the rows' log-probabilities, and the float32 gradients of their `loss`."""
        hidden = self._stem()
        if not schedule.recomputed:
            # What the kept blocks will fill is still free, and a frozen block's launch holds about
            # what two of them keep. The device works through these while Python builds their graph.
            self._pace.run_ahead((len(self._blocks) - schedule.lowest_kept) // 2)
        lower = range(self._start, schedule.lowest_kept)
        inputs = self._forward(hidden, lower, schedule.stored, offload)
        self._loader.need(None)
        logprobs, grads = self._top(hidden, loss, schedule.lowest_kept)
        cotangents = hidden
        for index in reversed(schedule.recomputed):
            if index not in inputs:
                inputs = self._rebuild(inputs.pop(schedule.first), schedule.first, index)
            below = self._blocks[index - 1] if index > schedule.first else None
            self._loader.need(self._blocks[index], below)
            grads |= self._backward(index, inputs.pop(index), cotangents)
        widen(grads)  # Only at the end, when no block's activations are beside them.
        if self._split.outer:
            self._loader.need(None)
            grads = add(grads, self._stem_backward(cotangents))
        return logprobs, grads

    def _stem(self) -> list[mx.array]:
        """Trace the blocks' calls, and return each tile's input of the first block that runs."""
        given = self._batch.hidden(self._batch.tiles) if self._batch.hidden else None
        self._loader.need(None)
        hidden, self._grid = self._split.trace(self._batch, self._seed)
        hidden = given or hidden  # The embedding is lazy, so it is not read then.
        if self._loader.streamed or self._pace.observer:
            # So that the embedding can go, and no block is charged for what all of them take.
            grid = self._grid[self._start :]
            for number, tile in enumerate(hidden):
                self._pace.launch(tile, [calls[number].arguments for calls in grid])
        self._pace.finish(Stage("embed"))
        return hidden

    def _forward(
        self,
        hidden: list[mx.array],
        blocks: range,
        stored: Sequence[int] = (),
        offload: ActivationOffload | None = None,
    ) -> dict[int, BlockInputs]:
        """Take `hidden` up through these blocks. Returns the inputs of those that are `stored`."""
        inputs: dict[int, BlockInputs] = {}
        for index in blocks:
            above = self._blocks[index + 1] if index + 1 in blocks else None
            self._loader.need(self._blocks[index], above)
            if index in stored:
                inputs[index] = offload.keep(hidden) if offload else hidden.copy()
            block.forward(self._grid[index], hidden, self._shared, self._pace)
            if offload:
                # So a slow disk holds one block's input in memory at most.
                offload.finish_writing()
            self._pace.finish(Stage("forward", self._split.chosen[index]))
        return inputs

    def _rebuild(self, lowest: BlockInputs, first: int, last: int) -> dict[int, BlockInputs]:
        """Compute the inputs of the blocks from `first` to `last` again, from that of the first."""
        hidden = [lowest[tile.number] for tile in self._batch.tiles]
        blocks = range(first, last)
        return self._forward(hidden, blocks, stored=blocks) | {last: hidden}

    def _top(self, hidden: list[mx.array], loss: Loss, lowest: int) -> tuple[mx.array, Arrays]:
        """Run the kept blocks and the head, and turn `hidden` into the loss's gradient for it."""
        if lowest == len(self._blocks):
            return self._head.backward(hidden, loss, self._pace)
        head_results = []

        def head(output: list[mx.array], later: Deferred) -> None:
            head_results.append(self._head.backward(output, loss, later))

        kept = [self._trained_block(index) for index in range(lowest, len(self._blocks))]
        with self._split.activations.recomputed(), recipes_for_norms():
            grads = keep.gradients(kept, hidden, self._shared, head, self._pace)
        [(logprobs, tail_grads)] = head_results
        return logprobs, tail_grads | grads

    def _backward(self, index: int, inputs: BlockInputs, cotangents: list[mx.array]) -> Arrays:
        trained = self._trained_block(index)
        grads = block.backward(trained, inputs, cotangents, self._shared, self._pace)
        self._pace.finish(Stage("backward", self._split.chosen[index]))
        return grads

    def _trained_block(self, index: int) -> block.TrainedBlock:
        trains_below = index > self._split.first_trained or bool(self._split.outer)
        return block.TrainedBlock(self._grid[index], self._split.by_block[index], trains_below)

    def _stem_backward(self, cotangents: list[mx.array]) -> Arrays:
        """Return the gradients that reach the outer parameters through the embedding."""
        split = self._split

        def by_number(tiles: list[mx.array]) -> Arrays:
            return {str(number): tile for number, tile in enumerate(tiles)}

        def stem(parameters: Arrays) -> Arrays:
            split.outer.put(parameters)
            hidden, _ = split.trace(self._batch, self._seed)
            return by_number(hidden)

        with split.outer.restored() as outer:
            return pull_back(stem, [outer], by_number(cotangents))[0]
