"""The head: log-probabilities of the trained positions, a few at a time.

The logits of a whole batch never exist.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from mlxtune.engine.batch import Batch, Tile
from mlxtune.engine.kernels import on_gpu
from mlxtune.engine.pace import Deferred, Pace, Stage
from mlxtune.engine.split import Split, derive
from mlxtune.engine.trees import Arrays, add, with_cotangents

Loss = Callable[[mx.array], mx.array]
"""Turns a batch's weighted sums of log-probabilities into a scalar loss."""


def piece_positions() -> int:
    """How many positions are scored at once. The vocabulary is wide, so few keep a device busy.

    Either number makes about a kilobyte for each word of the vocabulary.
    """
    return 256 if on_gpu() else 128


def log_probs(logits: mx.array, targets: mx.array) -> mx.array:
    """Float32 log-probabilities (n,) of `targets` (n,) under `logits` (n, vocabulary)."""
    if on_gpu():  # Its kernel sums in float32 without a copy. The CPU's sums in the logits' type.
        return -mx.fast.cross_entropy(logits, targets)
    picked = mx.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    return picked - mx.logsumexp(logits.astype(mx.float32), axis=-1)


def _with_gradient(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
    """`log_probs`, and minus the gradient of each.

    Without a fused kernel, autodiff would take every exponential twice, and keep the softmax, a
    dense one-hot gradient and their sum side by side.
    """
    if on_gpu():
        losses = partial(mx.fast.cross_entropy, targets=targets)
        [loss], [descent] = mx.vjp(losses, [logits], [mx.ones(targets.shape)])
        return -loss, descent
    each = mx.arange(targets.size)
    descent = mx.softmax(logits.astype(mx.float32), axis=-1).at[each, targets].subtract(1)
    # Reading the softmax before that would cost a copy of it. So a target that is not likely
    # is measured against its best rival, whose probability cannot underflow.
    rivals, miss = descent.argmax(axis=-1), descent[each, targets]
    gap = logits[each, targets].astype(mx.float32) - logits[each, rivals]
    scores = mx.where(miss > -0.5, mx.log1p(miss), gap + mx.log(descent[each, rivals]))
    return scores, descent.astype(logits.dtype)


@dataclass(frozen=True)
class _Positions:
    """Some trained positions of one tile, as arrays of shape (n,).

    `owners` and `weights` are (k, n): a position counts for k sums.
    """

    lines: mx.array
    columns: mx.array
    targets: mx.array
    owners: mx.array
    weights: mx.array

    def credit(self, sums: mx.array, scores: mx.array) -> mx.array:
        return sums.at[self.owners].add(scores * self.weights)


@dataclass(frozen=True)
class Head:
    """Scores the tiles of one batch, given the last block's output for each."""

    split: Split
    batch: Batch
    tile_tokens: int
    seed: int

    def sums(self, hidden: list[mx.array], pace: Pace | Deferred) -> mx.array:
        """Each row's weighted sum of log-probabilities."""
        sums = self.batch.no_sums()
        for tile, output in zip(self.batch.tiles, hidden, strict=True):
            for at in self._positions(tile):
                logits = self.split.tail(output[at.lines, at.columns])
                sums = at.credit(sums, log_probs(logits, at.targets))
                del logits
                pace.launch(sums)  # Frees these logits.
        return sums

    def backward(
        self, hidden: list[mx.array], loss: Loss, pace: Pace | Deferred
    ) -> tuple[mx.array, Arrays]:
        """The rows' sums, and the loss's gradient for the tail's parameters.

        Replaces each of `hidden` with the loss's gradient for it.

        The loss just scales each position's gradient, and that is done afterwards. A
        parameter's gradient mixes the positions, so it needs the scales first, from one more pass.
        """
        by_row = mx.grad(loss)(self.sums(hidden, pace)) if self.split.outer else None
        sums, grads = self.batch.no_sums(), Arrays()
        for number, tile in enumerate(self.batch.tiles):
            cotangent = mx.zeros_like(hidden[number])
            for at in self._positions(tile):
                picked = hidden[number][at.lines, at.columns]
                scale = None if by_row is None else -_scales(tile, by_row)[at.lines, at.columns]
                scores, d_picked, more = self._differentiate(picked, at, scale)
                sums, grads = at.credit(sums, scores), add(grads, more)
                cotangent = cotangent.at[at.lines, at.columns].add(d_picked)
                del picked, scores, d_picked, more
                pace.launch(sums, cotangent, grads)  # Frees these logits and their gradient.
            hidden[number] = cotangent
        if by_row is None:
            by_row = -mx.grad(loss)(sums)
            for number, (tile, unscaled) in enumerate(zip(self.batch.tiles, hidden, strict=True)):
                scales = mx.expand_dims(_scales(tile, by_row), list(range(2, unscaled.ndim)))
                hidden[number] = (unscaled * scales).astype(unscaled.dtype)
        pace.finish(Stage("head"))
        return sums, grads

    def _positions(self, tile: Tile) -> Iterator[_Positions]:
        weights = tile.weights.reshape(-1, *tile.inputs.shape)
        owners = tile.owners.reshape(-1, tile.lines)
        all_lines, all_columns = np.nonzero(weights.any(axis=0))
        size = min(self.tile_tokens, piece_positions())
        for start in range(0, len(all_lines), size):
            at = lines, columns = all_lines[start : start + size], all_columns[start : start + size]
            mx.random.seed(derive(self.seed, -2, tile.number, start))  # Both passes, same dropout.
            arrays = *at, tile.targets[at], owners[:, lines], weights[:, lines, columns]
            yield _Positions(*map(mx.array, arrays))

    def _differentiate(
        self, picked: mx.array, at: _Positions, scale: mx.array | None
    ) -> tuple[mx.array, mx.array, Arrays]:
        def total(picked: mx.array, parameters: Arrays) -> tuple[mx.array, mx.array]:
            self.split.outer.put(parameters)
            logits = self.split.tail(picked)
            scores, descent = _with_gradient(mx.stop_gradient(logits), at.targets)
            if scale is not None:
                descent = (descent * scale[:, None]).astype(logits.dtype)
            return with_cotangents([logits], [descent]), scores

        with self.split.outer.restored() as parameters:
            (_, scores), grads = mx.value_and_grad(total, argnums=(0, 1))(picked, parameters)
        return scores, grads[0], grads[1]


def _scales(tile: Tile, by_row: mx.array) -> mx.array:
    """The loss's gradient for each position's log-probability, (lines, width)."""
    scales = by_row[mx.array(tile.owners)][:, None] * mx.array(tile.weights)
    return scales.reshape(-1, *tile.inputs.shape).sum(axis=0)
