"""Successive halving: after each round, the best third of the candidates goes on."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Before a fifth of a run, high rates have not settled, and they may catch up as late as seven
# tenths. A sweep with a single round ends it halfway, or it would save next to nothing.
_FIRST_ROUND_ENDS = 0.2
_LAST_ROUND_ENDS = 0.7
_ONLY_ROUND_ENDS = 0.5


def shares(candidates: int) -> list[float]:
    """Return how much of its run a candidate has done after each round, and 1 for the finish."""
    rounds = 0
    while 3**rounds < candidates:
        rounds += 1
    if rounds == 0:
        return [1.0]
    if rounds == 1:
        return [_ONLY_ROUND_ENDS, 1.0]
    growth = _LAST_ROUND_ENDS / _FIRST_ROUND_ENDS
    ends = [_FIRST_ROUND_ENDS * growth ** (number / (rounds - 1)) for number in range(rounds)]
    return [*ends, 1.0]


def winner(candidates: Sequence[T], loss_at: Callable[[T, float], float]) -> T | None:
    """Run the rounds, and return the best candidate, or None if all fail.

    `loss_at` trains a candidate up to a share of its run, and gives infinity if it fails.
    A candidate that fails late gives its place to the best of those that were dropped.
    """
    ranking = list(candidates)
    places = len(candidates)
    for share in shares(len(candidates)):
        results: list[tuple[float, T]] = []
        while ranking and len(results) < places:
            candidate = ranking.pop(0)
            loss = loss_at(candidate, share)
            if math.isfinite(loss):
                results.append((loss, candidate))
        results.sort(key=lambda result: result[0])
        ranking = [candidate for _, candidate in results] + ranking
        places = math.ceil(places / 3)
    return ranking[0] if ranking else None
