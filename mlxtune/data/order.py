"""Which rows make up an iteration or an evaluation. Nothing here has state to save."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlxtune.data.demand import Demand, largest
from mlxtune.data.rows import Row, RowSet
from mlxtune.memory.climb import Shape


def shuffled(count: int, seed: int, start: int, stop: int) -> np.ndarray:
    """The indices at places `start` to `stop` of a set's shuffled epochs, laid end to end.

    So a batch may straddle two epochs, and no row is left out. Update u has the places from
    u times its size, however it is split into batches.
    """
    epochs = range(start // count, (stop - 1) // count + 1)
    return np.concatenate(
        [_shuffle(count, seed, e)[max(0, start - e * count) : stop - e * count] for e in epochs]
    )


@dataclass(frozen=True)
class Training:
    """The batches of a run."""

    rows: RowSet
    size: int
    seed: int

    @property
    def fingerprint(self) -> str:
        return self.rows.fingerprint

    def batch(self, done: int) -> list[Row]:
        return [self.rows[index] for index in self._indices(done, done + 1)[0]]

    def demand(self, done: int, iters: int) -> Demand:
        """Two epochs are sure to hold every row."""
        ahead = min(max(1, iters - done), 2 * len(self.rows) // self.size + 1)
        indices = self._indices(done, done + ahead)
        lengths = self.rows.lengths[indices]
        shape, widths = largest(lengths, self.rows.targets[indices]), lengths.max(axis=1)
        longest = sorted(indices[widths.argmax()], key=lambda index: -self.rows.lengths[index])
        origins = tuple(self.rows.origin(index) for index in longest)
        return Demand(shape, None, origins, (iters - done) * widths.mean() / widths.max())

    def _indices(self, start: int, stop: int) -> np.ndarray:
        places = start * self.size, stop * self.size
        return shuffled(len(self.rows), self.seed, *places).reshape(-1, self.size)


class Evaluation:
    """At most `limit` batches, or all for -1. They are the same each time, so losses compare."""

    def __init__(self, rows: RowSet, size: int, limit: int, seed: int) -> None:
        chosen = _shuffle(len(rows), seed, 0)[: None if limit < 0 else limit * size]
        self._order = chosen[np.argsort(-rows.lengths[chosen], kind="stable")]
        self._rows, self._size = rows, size

    def __len__(self) -> int:
        return -(-len(self._order) // self._size)

    def __iter__(self) -> Iterator[list[Row]]:
        for start in range(0, len(self._order), self._size):
            yield [self._rows[index] for index in self._order[start : start + self._size]]

    @property
    def tokens(self) -> int:
        return int(self._rows.lengths[self._order].sum())

    @property
    def shape(self) -> Shape | None:
        if not len(self):
            return None
        most = np.sort(self._rows.targets[self._order])[-self._size :]
        return largest([self._rows.lengths[self._order[: self._size]]], [most])


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator is the one whose stream NumPy promises never to change.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(count)
