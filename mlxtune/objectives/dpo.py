"""Direct preference optimization (arXiv 2305.18290)."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxtune.objectives.base import Losses, Objective

_ROUNDING = 1e-6  # Of a sum of log-probabilities. A smaller margin is a tie.


@dataclass(frozen=True)
class DPO(Objective):
    """Raises the chosen answer above the rejected one, both measured against the reference."""

    beta: float

    pairs = True
    needs_reference = True

    def loss(self, logprobs: mx.array, weights: mx.array, reference: mx.array) -> Losses:
        sums = (weights * logprobs).sum(axis=1).reshape(-1, 2)
        reference = reference.reshape(-1, 2)
        chosen, rejected = (sums - reference).T
        margin = self.beta * (chosen - rejected)
        wins = chosen - rejected > _ROUNDING * mx.abs(reference).sum(axis=1)
        return -nn.log_sigmoid(margin), {"reward_margin": margin, "reward_accuracy": wins}
