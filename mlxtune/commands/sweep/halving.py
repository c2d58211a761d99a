"""Successive halving: after each round, the best third of the candidates goes on."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Before a fifth of a run, high rates have not settled, and they may catch up as late as seven
# tenths. A sweep with a single round ends it halfway, or it would save next to nothing.
_FIRST, _LAST, _ONLY = 0.2, 0.7, 0.5


def shares(candidates: int) -> list[float]:
    """How much of its run a candidate has done at the end of each round. The last finishes it."""
    rounds = next(n for n in itertools.count() if 3**n >= candidates)
    if rounds < 2:
        return [_ONLY] * rounds + [1.0]
    return [_FIRST * (_LAST / _FIRST) ** (n / (rounds - 1)) for n in range(rounds)] + [1.0]


def winner(candidates: Sequence[T], loss_at: Callable[[T, float], float]) -> T | None:
    """`loss_at` trains a candidate up to a share of its run, and gives infinity if it fails.

    A candidate that fails late gives its place to the best of those that were dropped.
    """
    ranking, places = list(candidates), len(candidates)
    for share in shares(places):
        losses: list[tuple[float, T]] = []
        while ranking and len(losses) < places:
            if math.isfinite(loss := loss_at(candidate := ranking.pop(0), share)):
                losses.append((loss, candidate))
        ranking[:0] = [candidate for _, candidate in sorted(losses, key=lambda pair: pair[0])]
        places = math.ceil(places / 3)
    return next(iter(ranking), None)
