"""Odds ratio preference optimization (arXiv 2403.07691)."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.objectives.base import Losses, Objective
from mlxtune.rows import Row


@dataclass(frozen=True)
class ORPO(Objective):
    """Learns the chosen answer, and raises its odds above those of the rejected one.

    As in TRL, the supervised part is the mean over all of a batch's chosen tokens, prompts too.
    """

    beta: float

    pairs = True
    scores_prompt = True
    appends_eos = True

    def prepare(self, rows: Sequence[Row]) -> Sequence[Row]:
        mean_length = np.mean([row.wanted()[0][1:].sum() for row in rows])
        return [row.with_extras(mean_length=mean_length) for row in rows]

    def loss(self, logprobs: mx.array, weights: mx.array, mean_length: mx.array) -> Losses:
        means = ((weights * logprobs).sum(axis=1) / weights.sum(axis=1)).reshape(-1, 2)
        # An answer that is certain would have infinite odds.
        log_odds = means - mx.log(-mx.expm1(mx.minimum(means, -1e-7)))
        supervised = -(logprobs / mean_length)[::2].sum(axis=1)
        loss = supervised - self.beta * nn.log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
        margin = self.beta * (means[:, 0] - means[:, 1])
        return loss, {"reward_margin": margin, "reward_accuracy": margin > 0}
