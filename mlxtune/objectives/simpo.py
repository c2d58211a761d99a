"""Simple preference optimization (arXiv 2405.14734)."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxtune.objectives.base import Losses, Objective


@dataclass(frozen=True)
class SimPO(Objective):
    """Raises the chosen answer's reward above the rejected one's, by a margin of `simpo_gamma`.

    A reward is `beta` times the answer's mean log-probability, so there is no reference model.
    """

    beta: float
    simpo_gamma: float

    pairs = appends_eos = True

    def loss(self, logprobs: mx.array, weights: mx.array) -> Losses:
        rewards = self.beta * (weights * logprobs).sum(axis=1) / weights.sum(axis=1)
        chosen, rejected = rewards.reshape(-1, 2).T
        margin = chosen - rejected
        loss = -nn.log_sigmoid(margin - self.simpo_gamma)
        return loss, {"reward_margin": margin, "reward_accuracy": margin > 0}
