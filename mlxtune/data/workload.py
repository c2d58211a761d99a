"""The rows that a run will meet."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from mlxtune.data.splits import Splits
from mlxtune.rows import Row

Share = Callable[[Sequence[int]], Sequence[int]]
"""Which rows of a batch this process computes, given their sizes."""


class Workload(NamedTuple):
    """The `iterations` that are left, of which up to `span` run as one batch."""

    data: Splits
    iterations: range
    span: int
    share: Share

    def obstacle(self) -> str | None:
        """Return why the stored rows cannot be known beforehand, or None if they can."""
        data = self.data
        if not data.train.sets and not data.test:
            return "the rows that are passed to step are not known beforehand"
        sets = chain(data.train.sets, data.valid.sets, data.test.sets)
        if any(part.may_vary for rows in sets for part in rows.store.parts):
            return "a sequence of your own may vary its rows (pass a list if it does not)"
        return None

    def sample(self) -> Iterator[Row]:
        """Yield the training set in its stored order, which resuming does not change."""
        for rows in self.data.train.sets or self.data.test.sets:
            yield from map(rows.stored, range(len(rows)))

    def rows(self) -> Iterator[Row]:
        """Yield each row that this rank will run, once."""
        for batch in chain(self.data.valid.stored(), self.data.test.stored()):
            for number in self.share([row.size for row in batch]):
                yield batch[number]
        yield from self._training_rows()

    def _training_rows(self) -> Iterator[Row]:
        train = self.data.train
        left = sum(map(len, train.sets))
        if not left:
            return
        was_seen = {id(rows): np.zeros(len(rows), bool) for rows in train.sets}
        for places in train.batches(self.iterations, self.span):
            for number in self.share([rows.size(index) for rows, index in places]):
                rows, index = places[number]
                if not was_seen[id(rows)][index]:
                    was_seen[id(rows)][index] = True
                    left -= 1
                    yield rows.stored(index)
            if not left:
                return
