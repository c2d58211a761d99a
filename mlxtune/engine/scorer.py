"""What the head makes of a position's logits: one score, and that score's gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import mlx.core as mx

from mlxtune.device.backend import on_gpu
from mlxtune.device.profile import back_end_profile
from mlxtune.engine.tile import Tile


class Piece(NamedTuple):
    """Some positions of the tile with this number: their lines and columns, and their targets."""

    tile: int
    at: tuple[mx.array, mx.array]
    targets: mx.array


def piece_positions() -> int:
    """Return how many positions are scored at once."""
    return back_end_profile().piece_positions


@dataclass(frozen=True)
class Scorer:
    """The log-probability of each position's target, at a temperature."""

    temperature: float = 1

    @property
    def positions(self) -> int:
        """The most positions in a piece. A temperature takes a float32 copy of the logits."""
        return piece_positions() // (1 if self.temperature == 1 else 2)

    def for_tiles(self, tiles: Sequence[Tile]) -> Self:
        """Return the scorer for a pass over these tiles, before that pass begins."""
        return self

    def scores(self, logits: mx.array, piece: Piece) -> mx.array:
        """Return float32 scores (n,) under `logits` (n, vocabulary)."""
        return log_probs(self.tempered(logits), piece.targets)

    def with_gradient(self, logits: mx.array, piece: Piece) -> tuple[mx.array, mx.array]:
        """Return the `scores`, and minus the gradient of each in the type of the logits."""
        scores, descent = log_probs_with_gradient(self.tempered(logits), piece.targets)
        return scores, self.tempered(descent).astype(logits.dtype)

    def tempered(self, logits: mx.array) -> mx.array:
        """Divide by the temperature, in float32 unless it is 1."""
        return logits if self.temperature == 1 else logits.astype(mx.float32) / self.temperature


def log_probs(logits: mx.array, targets: mx.array) -> mx.array:
    """Return float32 log-probabilities (n,) of `targets` (n,) under `logits` (n, vocabulary)."""
    if on_gpu():  # Its kernel sums in float32 without a copy. The CPU's sums in the logits' type.
        return -mx.fast.cross_entropy(logits, targets)
    picked = mx.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    return picked - mx.logsumexp(logits.astype(mx.float32), axis=-1)


def log_probs_with_gradient(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
    """Return the `log_probs`, and minus the gradient of each.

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
    rivals = descent.argmax(axis=-1)
    miss = descent[each, targets]
    gap = logits[each, targets].astype(mx.float32) - logits[each, rivals]
    scores = mx.where(miss > -0.5, mx.log1p(miss), gap + mx.log(descent[each, rivals]))
    return scores, descent.astype(logits.dtype)
