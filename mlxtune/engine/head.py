"""The head: log-probabilities of the trained positions, a few at a time.

The logits of a whole batch never exist.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxtune.engine.batch import Batch
from mlxtune.engine.pace import Deferred, Pace, Stage
from mlxtune.engine.scorer import Piece, Scorer
from mlxtune.engine.seeds import derive_seed
from mlxtune.engine.split import Split
from mlxtune.engine.tile import Tile
from mlxtune.engine.trees import Arrays, add, with_cotangents

Loss = Callable[[mx.array], mx.array]
"""Turns a batch's log-probabilities, of shape (rows, width), into a scalar."""


@dataclass(frozen=True)
class Head:
    """Scores the tiles of one batch, given the last block's output for each."""

    split: Split
    batch: Batch
    scorer: Scorer
    tile_tokens: int
    seed: int

    def scores(self, hidden: list[mx.array], pace: Pace | Deferred) -> list[mx.array]:
        """Return the log-probabilities of each tile."""
        scores = [mx.zeros(tile.inputs.shape) for tile in self.batch.tiles]
        for number, tile in enumerate(self.batch.tiles):
            for piece in self._pieces(tile):
                logits = self.split.tail(hidden[number][piece.at])
                scores[number] = scores[number].at[piece.at].add(self.scorer.scores(logits, piece))
                del logits
                pace.launch(scores[number])  # Frees these logits.
        return scores

    def backward(
        self, hidden: list[mx.array], loss: Loss, pace: Pace | Deferred
    ) -> tuple[mx.array, Arrays]:
        """Return the rows' log-probabilities, and the loss's gradient for the tail's parameters.

        Replaces each of `hidden` with the loss's gradient for it.

        The loss just scales each position's gradient, and that is done afterwards. A
        parameter's gradient mixes the positions, so it needs the scales first, from one more pass.
        """
        scales_of = mx.grad(lambda scores: -loss(self.batch.by_row(scores)))
        early_scales = scales_of(self.scores(hidden, pace)) if self.split.outer else None
        scores = [mx.zeros(tile.inputs.shape) for tile in self.batch.tiles]
        grads: Arrays = {}
        for number, tile in enumerate(self.batch.tiles):
            cotangent = mx.zeros_like(hidden[number])
            for piece in self._pieces(tile):
                at = piece.at
                scale = early_scales[number][at] if early_scales else None
                found, d_picked, d_tail = self._differentiate(hidden[number][at], piece, scale)
                scores[number] = scores[number].at[at].add(found)
                grads = add(grads, d_tail)
                cotangent = cotangent.at[at].add(d_picked)
                del found, d_picked, d_tail
                pace.launch(scores[number], cotangent, grads)  # Frees the logits and the gradient.
            hidden[number] = cotangent
        late_scales = [] if early_scales else scales_of(scores)
        pace.run_ahead(1)  # These are too small to be worth a wait.
        pace.launch(late_scales)  # So that no later stage sees the loss.
        pace.run_ahead(0)
        for number, scales in enumerate(late_scales):
            scales = mx.expand_dims(scales, list(range(2, hidden[number].ndim)))
            hidden[number] = (hidden[number] * scales).astype(hidden[number].dtype)
        pace.finish(Stage("head"))
        return self.batch.by_row(scores), grads

    def _pieces(self, tile: Tile) -> Iterator[Piece]:
        """Yield the tile's wanted positions, a few at a time."""
        lines, columns = np.nonzero(tile.wanted.reshape(-1, *tile.inputs.shape).any(axis=0))
        size = min(self.tile_tokens, self.scorer.positions)
        for start in range(0, len(lines), size):
            at = lines[start : start + size], columns[start : start + size]
            # Both passes over the head draw the same dropout masks.
            mx.random.seed(derive_seed(self.seed, -2, tile.number, start))
            yield Piece(tile.number, (mx.array(at[0]), mx.array(at[1])), mx.array(tile.targets[at]))

    def _differentiate(
        self, picked: mx.array, piece: Piece, scale: mx.array | None
    ) -> tuple[mx.array, mx.array, Arrays]:
        """Return a piece's scores, and the gradients for `picked` and the tail's parameters."""

        def total(picked: mx.array, parameters: Arrays) -> tuple[mx.array, mx.array]:
            self.split.outer.put(parameters)
            logits = self.split.tail(picked)
            scores, descent = self.scorer.with_gradient(mx.stop_gradient(logits), piece)
            if scale is not None:
                descent = (descent * scale[:, None]).astype(logits.dtype)
            return with_cotangents([logits], [descent]), scores

        with self.split.outer.restored() as parameters:
            (_, scores), grads = mx.value_and_grad(total, argnums=(0, 1))(picked, parameters)
        return scores, grads[0], grads[1]
