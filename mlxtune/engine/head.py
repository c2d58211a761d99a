"""The head: log-probabilities of the trained positions, a few at a time.

The logits of a whole batch never exist.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import numpy as np

from mlxtune.engine.batch import Batch
from mlxtune.engine.split import Split, derive
from mlxtune.engine.trees import Arrays, add, assign, restoring

Objective = Callable[[mx.array], mx.array]
"""Turns each row's weighted sum of log-probabilities, shape (rows,), into a scalar loss."""

# The vocabulary makes the head's product wide, so few positions keep a device busy.
MAX_POSITIONS = 256


@mx.custom_function
def _pick(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
    normalizer = mx.logsumexp(logits.astype(mx.float32), axis=-1, keepdims=True)
    picked = mx.take_along_axis(logits, targets[:, None], axis=-1)
    return (picked - normalizer)[:, 0], normalizer


@_pick.vjp
def _(
    primals: tuple[mx.array, mx.array],
    cotangents: tuple[mx.array, mx.array],
    outputs: tuple[mx.array, mx.array],
) -> tuple[mx.array, mx.array]:
    # One chain of operations that each reuse their input's buffer. Autodiff would keep the
    # softmax, a dense one-hot gradient and their sum side by side.
    (logits, targets), (scale, _), (_, normalizer) = primals, cotangents, outputs
    grad = mx.exp(logits - normalizer) * -scale[:, None]
    grad = grad.at[mx.arange(targets.size), targets].add(scale)
    return grad.astype(logits.dtype), mx.zeros_like(targets)


def log_probs(logits: mx.array, targets: mx.array) -> mx.array:
    """Float32 log-probabilities (n,) of `targets` (n,) under `logits` (n, vocabulary)."""
    return cast(tuple[mx.array, mx.array], _pick(logits, targets))[0]


@dataclass(frozen=True)
class _Positions:
    """Some trained positions of one tile, as arrays of shape (n,)."""

    rows: mx.array
    columns: mx.array
    targets: mx.array
    weights: mx.array


@dataclass(frozen=True)
class Head:
    """Scores the tiles of one batch, given the last block's output for each."""

    split: Split
    tiles: list[Batch]
    tile_tokens: int
    seed: int

    def sums(self, hidden: list[mx.array], eager: bool = True) -> mx.array:
        """Each row's weighted sum of log-probabilities. See `backward` for `eager`."""
        sums = mx.zeros(self.tiles[0].rows)
        for tile, output in enumerate(hidden):
            for at in self._positions(tile):
                picked = mx.depends(output[at.rows, at.columns], sums)
                sums = sums.at[at.rows].add(self._score(picked, at))
                if eager:
                    mx.eval(sums)  # Frees these logits.
        return sums

    def backward(
        self, hidden: list[mx.array], objective: Objective, parameters: Arrays, eager: bool = True
    ) -> tuple[mx.array, Arrays]:
        """The rows' sums, and the loss's gradient for the tail's `parameters`.

        Replaces each of `hidden` with the loss's gradient for it. Inside a transform an
        evaluation frees nothing, so pass `eager=False` there: the pieces are then only chained.

        The objective just scales each row's gradient, and that is done afterwards. A
        parameter's gradient mixes the rows, so it needs the scales first, from one more pass.
        """
        rows = self.tiles[0].rows
        before = mx.grad(objective)(self.sums(hidden, eager)) if parameters else mx.ones(rows)
        sums = mx.zeros(rows)
        grads: Arrays = {}
        with restoring(self.split.model, parameters):
            for tile in range(len(hidden)):
                cotangent = mx.zeros_like(hidden[tile])
                for at in self._positions(tile):
                    picked = mx.depends(hidden[tile][at.rows, at.columns], [cotangent, sums])
                    scores, d_picked, more = self._differentiate(picked, at, parameters, before)
                    sums = sums.at[at.rows].add(scores)
                    cotangent = cotangent.at[at.rows, at.columns].add(d_picked)
                    grads = add(grads, more)
                    del picked, scores, d_picked, more
                    if eager:
                        mx.eval(sums, cotangent, grads)  # Frees these logits and their gradient.
                hidden[tile] = cotangent
        if not parameters:
            after = mx.grad(objective)(sums).reshape(rows, *[1] * (hidden[0].ndim - 1))
            hidden[:] = [(cotangent * after).astype(cotangent.dtype) for cotangent in hidden]
        return sums, grads

    def _positions(self, tile: int) -> Iterator[_Positions]:
        batch = self.tiles[tile]
        rows, columns = np.nonzero(batch.weights)
        size = min(self.tile_tokens, MAX_POSITIONS)
        for start in range(0, len(rows), size):
            at = rows[start : start + size], columns[start : start + size]
            mx.random.seed(derive(self.seed, -2, tile, start))  # Both passes, same dropout.
            yield _Positions(*map(mx.array, (*at, batch.targets[at], batch.weights[at])))

    def _score(self, picked: mx.array, at: _Positions) -> mx.array:
        return log_probs(self.split.tail(picked), at.targets) * at.weights

    def _differentiate(
        self, picked: mx.array, at: _Positions, parameters: Arrays, row_scales: mx.array
    ) -> tuple[mx.array, mx.array, Arrays]:
        def total(picked: mx.array, parameters: Arrays) -> tuple[mx.array, mx.array]:
            assign(self.split.model, parameters)
            scores = self._score(picked, at)
            return (scores * row_scales[at.rows]).sum(), scores

        (_, scores), grads = mx.value_and_grad(total, argnums=(0, 1))(picked, parameters)
        return scores, grads[0], grads[1]
