"""Distillation: the divergence from a teacher over the whole vocabulary (arXiv 2306.13649)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import mlx.core as mx

from mlxtune.engine.scorer import Piece, Scorer, log_probs, log_probs_with_gradient, piece_positions
from mlxtune.engine.tile import Tile
from mlxtune.objectives.base import Losses, Objective, Teacher


@dataclass(frozen=True)
class Distill(Objective):
    """`beta` is 0 for KL(teacher, student), 1 for the reverse, and between those Jensen-Shannon.

    The head gives minus each token's loss, since only it sees the logits.
    """

    beta: float
    temperature: float
    sft_weight: float
    on_policy: bool

    needs_teacher = True

    @property
    def completions_per_prompt(self) -> int:
        return int(self.on_policy)

    def head_scorer(self, teacher: Teacher | None) -> Scorer:
        assert teacher
        return _Closeness(self.temperature, objective=self, teacher=teacher)

    def loss(self, logprobs: mx.array, weights: mx.array) -> Losses:
        return -(weights * logprobs).sum(axis=1)


@dataclass(frozen=True, kw_only=True)
class _Closeness(Scorer):
    objective: Distill
    teacher: Teacher
    hidden: Sequence[mx.array] = ()

    @property
    def positions(self) -> int:
        """Each takes several float32 arrays as wide as the vocabulary."""
        return piece_positions() // 4

    def for_tiles(self, tiles: Sequence[Tile]) -> Self:
        return replace(self, hidden=self.teacher.hidden(tiles))

    def scores(self, logits: mx.array, piece: Piece) -> mx.array:
        divergence = self._divergence(logits, piece)[0]
        if not (share := self.objective.sft_weight):
            return -divergence
        return share * log_probs(logits, piece.targets) - (1 - share) * divergence

    def with_gradient(self, logits: mx.array, piece: Piece) -> tuple[mx.array, mx.array]:
        divergence, gradient = self._divergence(logits, piece)
        share = self.objective.sft_weight
        descent = (gradient * ((1 - share) / self.temperature)).astype(logits.dtype)
        if padding := logits.shape[1] - descent.shape[1]:
            descent = mx.pad(descent, [(0, 0), (0, padding)])
        if not share:
            return -divergence, descent
        plain, more = log_probs_with_gradient(logits, piece.targets)
        return share * plain - (1 - share) * divergence, descent + share * more

    def _divergence(self, logits: mx.array, piece: Piece) -> tuple[mx.array, mx.array]:
        """With its gradient for the tempered logits. Only the tokens of both models count."""
        theirs, beta = self.teacher.logits(self.hidden[piece.tile][piece.at]), self.objective.beta
        width = min(logits.shape[1], theirs.shape[1])
        student, teacher = (self._log_softmax(each[:, :width]) for each in (logits, theirs))
        if beta == 0:
            return _mean(teacher - student, teacher), student.exp() - teacher.exp()
        mixture = teacher
        if beta < 1:
            mixture = mx.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        reverse = _mean(gap := student - mixture, student)
        gradient = student.exp() * (gap - reverse[:, None])
        if beta == 1:
            return reverse, gradient
        forward = _mean(teacher - mixture, teacher)
        return beta * forward + (1 - beta) * reverse, (1 - beta) * gradient

    def _log_softmax(self, logits: mx.array) -> mx.array:
        logits = self.tempered(logits.astype(mx.float32))
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _mean(values: mx.array, logprobs: mx.array) -> mx.array:
    return (logprobs.exp() * values).sum(axis=-1)
