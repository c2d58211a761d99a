"""Supervised fine-tuning."""

from dataclasses import dataclass

import mlx.core as mx

from mlxtune.objectives.base import Losses, Objective


@dataclass(frozen=True)
class SFT(Objective):
    """The cross-entropy of each trained token."""

    def loss(self, logprobs: mx.array, weights: mx.array) -> Losses:
        return -(weights * logprobs).sum(axis=1)
