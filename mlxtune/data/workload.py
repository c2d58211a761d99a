"""The rows that a run will meet."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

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
        """Why stored rows cannot be known beforehand, if they cannot."""
        training, data = self.data.train.sets, self.data
        if not training and not data.test:
            return "the rows that are passed to step are not known beforehand"
        sets = chain(training, data.valid.sets, data.test.sets)
        sequences = (part.sequence for rows in sets for part in rows.store.parts)
        if not all(type(each) in (list, tuple, type(None)) for each in sequences):
            return "a sequence of your own may vary its rows (pass a list if it does not)"
        return None

    def sample(self) -> Iterator[Row]:
        """The training set in its stored order, which is the same however the run is resumed."""
        for rows in self.data.train.sets or self.data.test.sets:
            yield from map(rows.stored, range(len(rows)))

    def rows(self) -> Iterator[Row]:
        """Each row that this rank will run, once."""
        for batch in chain(self.data.valid.stored(), self.data.test.stored()):
            yield from (batch[k] for k in self.share([row.size for row in batch]))
        unseen = {id(rows): bytearray([1]) * len(rows) for rows in self.data.train.sets}
        left = sum(map(len, unseen.values()))
        for places in self.data.train.batches(self.iterations, self.span) if left else []:
            for k in self.share([rows.size(index) for rows, index in places]):
                rows, index = places[k]
                if unseen[id(rows)][index]:
                    unseen[id(rows)][index], left = 0, left - 1
                    yield rows.stored(index)
            if not left:
                return
