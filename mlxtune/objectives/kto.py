"""Kahneman-Tversky optimization (arXiv 2402.01306)."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxtune.objectives.base import Losses, Model, Objective
from mlxtune.rows import Example, Row


@dataclass(frozen=True)
class KTO(Objective):
    """Raises good answers and lowers bad ones, against the model's drift from the reference."""

    beta: float
    desirable_weight: float
    undesirable_weight: float

    has_labels = True
    needs_reference = True

    def count(self, row: Row) -> float:
        return 1.0

    def consult_model(self, rows: Sequence[Row], model: Model) -> Sequence[Row]:
        """Add `kl`, the model's drift from the reference.

        As in TRL, it is estimated from each prompt with the answer of the row before.
        """
        mismatched = [
            _with_answer_of(row, rows[index - 1], model.max_seq_length)
            for index, row in enumerate(rows)
        ]
        now = np.concatenate(model.logprobs(mismatched))
        then = np.concatenate(model.logprobs(mismatched, reference=True))
        # If it is not finite, neither is the rows' own loss, and that is reported.
        kl = max(0.0, float(np.nan_to_num((now - then).sum(), posinf=0)) / len(rows))
        return [row.with_extras(kl=kl) for row in rows]

    def loss(
        self,
        logprobs: mx.array,
        weights: mx.array,
        reference: mx.array,
        label: mx.array,
        kl: mx.array,
    ) -> Losses:
        gain = (weights * logprobs).sum(axis=1) - reference[:, 0]
        is_good = label[:, 0] > 0
        drift = kl[:, 0]
        margin = self.beta * mx.where(is_good, gain - drift, drift - gain)
        weight = mx.where(is_good, self.desirable_weight, self.undesirable_weight)
        return weight * mx.sigmoid(-margin), {"reward_margin": margin, "kl": drift}


def _with_answer_of(row: Row, other: Row, limit: int) -> Row:
    """Join a row's prompt to the `other` row's answer, and cut that to `limit` tokens."""
    [own] = row.examples
    [theirs] = other.examples
    prompt_end = _answer_start(own)
    answer_start = _answer_start(theirs)
    tokens = np.append(own.tokens[:prompt_end], theirs.tokens[answer_start:])
    weights = np.append(own.weights[:prompt_end], theirs.weights[answer_start:])
    return Row((Example(tokens, weights).cut(limit),), row.origin)


def _answer_start(example: Example) -> int:
    return int((example.weights != 0).argmax())
