"""Which rows make up an update or an evaluation. Nothing here has state to save."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mlxtune.data.rows import Row


def update_rows(count: int, size: int, seed: int, update: int) -> list[int]:
    """The indices of the `size` rows of an update, numbered from 0, in a set of `count` rows.

    Epochs are shuffled and laid end to end, so a batch may straddle two and no row is left out.
    """
    places = range(update * size, (update + 1) * size)
    return [int(_shuffle(count, seed, place // count)[place % count]) for place in places]


def evaluation_batches(rows: Sequence[Row], size: int, limit: int, seed: int) -> list[list[Row]]:
    """At most `limit` batches, or all for -1. They are the same each time, so losses compare."""
    chosen = _shuffle(len(rows), seed, 0)[: None if limit < 0 else limit * size]
    ordered = sorted((rows[i] for i in chosen), key=lambda row: len(row.tokens))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


@lru_cache(maxsize=4)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator is the one whose stream NumPy promises never to change.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(count)
