"""Losses, as functions of each row's summed log-probabilities. The engine knows none of them."""

from mlxtune.engine import Loss


def token_mean(total_weight: float) -> Loss:
    """Cross-entropy per trained token.

    `total_weight` covers the whole update, so the gradients of its batches simply add up.
    """
    return lambda sums: -sums.sum() / total_weight
