"""Losses, as functions of each row's summed log-probabilities. The engine knows none of them."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.config import Config
from mlxtune.data.rows import Row

_ROUNDING = 1e-6  # Of a sum of log-probabilities. A smaller margin is a tie.


class Objective:
    """Supervised fine-tuning, and the form of the others.

    A batch's loss is the sum of its rows' losses over the sum of their weights.
    """

    needs_reference = False

    def weight(self, row: Row) -> float:
        return row.weight

    def constants(self, batch: Sequence[Row]) -> np.ndarray:
        """What else the loss needs to know of each row, (rows, any number)."""
        return np.zeros((len(batch), 0), np.float32)

    def figures(self, sums: mx.array, constants: mx.array) -> mx.array:
        """Each row's loss, and for a pair its reward margin and whether that is a win.

        `sums` are (rows, each of `Row.readings` for each side). If it `needs_reference`, the
        reference's sums are the `constants`.
        """
        return -sums


class Preference(Objective):
    def __init__(self, beta: float) -> None:
        self.beta = beta

    def weight(self, row: Row) -> float:
        return 1.0


class DPO(Preference):
    """Direct preference optimization (arXiv 2305.18290)."""

    needs_reference = True

    def figures(self, sums: mx.array, constants: mx.array) -> mx.array:
        chosen, rejected = (sums - constants).T
        margin = self.beta * (chosen - rejected)
        wins = chosen - rejected > _ROUNDING * mx.abs(constants).sum(axis=1)
        return mx.stack([-nn.log_sigmoid(margin), margin, wins], axis=1)


class ORPO(Preference):
    """Odds ratio preference optimization (arXiv 2403.07691).

    As in TRL, the supervised part is the mean over all of a batch's chosen tokens, prompts too.
    """

    def constants(self, batch: Sequence[Row]) -> np.ndarray:
        mean_targets = np.mean([len(row.tokens) - 1 for row in batch])
        answers = ([side.weight for side in row.sides] for row in batch)
        return np.array([[*lengths, mean_targets] for lengths in answers], np.float32)

    def figures(self, sums: mx.array, constants: mx.array) -> mx.array:
        means = sums[:, :2] / constants[:, :2]
        # An answer that is certain would have infinite odds.
        log_odds = means - mx.log(-mx.expm1(mx.minimum(means, -1e-7)))
        supervised = -(sums[:, 0] + sums[:, 2]) / constants[:, 2]
        loss = supervised - self.beta * nn.log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
        margin = self.beta * (means[:, 0] - means[:, 1])
        return mx.stack([loss, margin, margin > 0], axis=1)


def objective_of(config: Config) -> Objective:
    if config.objective == "sft":
        return Objective()
    return {"dpo": DPO, "orpo": ORPO}[config.objective](config.beta)
