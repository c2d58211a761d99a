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
    """Brings the model's distribution over each next token close to a teacher's.

    `beta` is 0 for KL(teacher, student), 1 for the reverse, and between those Jensen-Shannon. Only
    the head sees the logits, so its scorer gives minus each token's loss in place of `logprobs`.
    """

    beta: float
    temperature: float
    sft_weight: float
    on_policy: bool

    needs_teacher = True

    @property
    def completions_per_prompt(self) -> int:
        return 1 if self.on_policy else 0

    def head_scorer(self, teacher: Teacher | None) -> Scorer:
        assert teacher
        return _DivergenceScorer(self.temperature, objective=self, teacher=teacher)

    def loss(self, logprobs: mx.array, weights: mx.array) -> Losses:
        return -(weights * logprobs).sum(axis=1)


@dataclass(frozen=True, kw_only=True)
class _DivergenceScorer(Scorer):
    """Scores a token by minus the divergence, mixed with its log-probability by `sft_weight`."""

    objective: Distill
    teacher: Teacher
    hidden: Sequence[mx.array] = ()

    @property
    def positions(self) -> int:
        """Fewer than usual, since each takes several float32 arrays as wide as the vocabulary."""
        return piece_positions() // 4

    def for_tiles(self, tiles: Sequence[Tile]) -> Self:
        return replace(self, hidden=self.teacher.hidden(tiles))

    def scores(self, logits: mx.array, piece: Piece) -> mx.array:
        divergence = self._divergence(logits, piece)[0]
        share = self.objective.sft_weight
        if not share:
            return -divergence
        return share * log_probs(logits, piece.targets) - (1 - share) * divergence

    def with_gradient(self, logits: mx.array, piece: Piece) -> tuple[mx.array, mx.array]:
        divergence, gradient = self._divergence(logits, piece)
        share = self.objective.sft_weight
        descent = (gradient * ((1 - share) / self.temperature)).astype(logits.dtype)
        padding = logits.shape[1] - descent.shape[1]
        if padding:
            descent = mx.pad(descent, [(0, 0), (0, padding)])
        if not share:
            return -divergence, descent
        logprobs, sft_descent = log_probs_with_gradient(logits, piece.targets)
        return share * logprobs - (1 - share) * divergence, descent + share * sft_descent

    def _divergence(self, logits: mx.array, piece: Piece) -> tuple[mx.array, mx.array]:
        """Compute each position's divergence, and its gradient for the tempered logits.

        Only the tokens that both models have count.
        """
        beta = self.objective.beta
        teacher_logits = self.teacher.logits(self.hidden[piece.tile][piece.at])
        width = min(logits.shape[1], teacher_logits.shape[1])
        student = self._log_softmax(logits[:, :width])
        teacher = self._log_softmax(teacher_logits[:, :width])
        if beta == 0:
            return _expectation(teacher - student, teacher), student.exp() - teacher.exp()
        mixture = teacher
        if beta < 1:
            mixture = mx.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        gap = student - mixture
        reverse = _expectation(gap, student)
        gradient = student.exp() * (gap - reverse[:, None])
        if beta == 1:
            return reverse, gradient
        forward = _expectation(teacher - mixture, teacher)
        return beta * forward + (1 - beta) * reverse, (1 - beta) * gradient

    def _log_softmax(self, logits: mx.array) -> mx.array:
        logits = self.tempered(logits.astype(mx.float32))
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _expectation(values: mx.array, logprobs: mx.array) -> mx.array:
    """Average the values under the distribution that has these log-probabilities."""
    return (logprobs.exp() * values).sum(axis=-1)
