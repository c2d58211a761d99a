"""Which rows make up an iteration or an evaluation: a function of the seed and of a count."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from mlxtune.data.demand import Demand, largest
from mlxtune.data.rows import Row
from mlxtune.data.sets import RowSet
from mlxtune.data.stream import Stream
from mlxtune.memory.climb import Shape

_MIX_PERIOD = 10_000
_ROWS_LOOKED_AHEAD = 20_000


class Epochs:
    """A stored set's shuffled epochs, laid end to end, in the role of a `Stream`.

    So a batch may straddle two epochs, and no row is left out. Update u has the places from
    u times its size, however it is split into batches.
    """

    def __init__(self, rows: RowSet, seed: int) -> None:
        self.rows = rows
        self._order = lru_cache(maxsize=1)(partial(_shuffle, len(rows), seed))

    def index(self, place: int) -> int:
        epoch, position = divmod(place, len(self.rows))
        return int(self._order(epoch)[position])

    def take(self, place: int) -> Row:
        return self.rows[self.index(place)]

    def fingerprint(self, taken: int) -> str:
        return f"{self.rows.store.fingerprint} {len(self.rows)}"


class Training:
    """The batches of a run. Several feeds take turns, as evenly as their weights allow."""

    def __init__(
        self, feeds: Sequence[Epochs | Stream], weights: Sequence[float], size: int
    ) -> None:
        self.feeds, self._size = feeds, size
        self._shares = [max(1, round(_MIX_PERIOD * weight / sum(weights))) for weight in weights]
        turns = ((k + 0.5) / n for n in self._shares for k in range(n))
        owners = np.repeat(np.arange(len(feeds)), self._shares)
        self._pattern = owners[np.argsort(np.fromiter(turns, float), kind="stable")]
        self._before = [np.append(0, np.cumsum(self._pattern == f)) for f in range(len(feeds))]
        self._settled: tuple[int, str] | None = None

    def batch(self, done: int, count: int = 1) -> list[Row]:
        """The rows of the `count` iterations that follow `done`."""
        self.fingerprint(done)  # Reading moves a stream on, and the iteration may never finish.
        places = map(self._locate, range(done * self._size, (done + count) * self._size))
        return [self.feeds[feed].take(place) for feed, place in places]

    def fingerprint(self, done: int) -> str:
        if not self._settled or self._settled[0] != done:
            taken = (self._taken(feed, done * self._size) for feed in range(len(self.feeds)))
            facts = [feed.fingerprint(n) for feed, n in zip(self.feeds, taken, strict=True)]
            self._settled = done, hashlib.sha256(repr([facts, self._shares]).encode()).hexdigest()
        return self._settled[1]

    def demand(self, done: int, iters: int) -> Demand | None:
        """Exact for a short run. A long one is sure to meet the longest row. None for streams."""
        feeds = [feed for feed in self.feeds if isinstance(feed, Epochs)]
        if len(feeds) < len(self.feeds):
            return None
        left = max(1, iters - done)
        ahead = min(left, _ROWS_LOOKED_AHEAD // self._size + 1)
        places = map(self._locate, range(done * self._size, (done + ahead) * self._size))
        rows = [(feeds[feed].rows, feeds[feed].index(place)) for feed, place in places]
        sizes = np.array([among.sizes(index) for among, index in rows]).reshape(ahead, -1, 2)
        lengths, targets = sizes[..., 0], sizes[..., 1]
        widths = lengths.max(axis=1)
        start = widths.argmax() * self._size
        by_length = np.argsort(-lengths[widths.argmax()], kind="stable")
        origins = tuple(
            among.origin(index) for among, index in (rows[start + k] for k in by_length)
        )
        shape = largest(lengths, targets)
        summary = max((feed.rows.store.summary for feed in feeds), key=lambda s: s.longest)
        if ahead < left and summary.longest > widths.max():
            shape, origins = (
                Shape(self._size, summary.longest - 1, shape.targets),
                (summary.longest_origin,),
            )
        return Demand(shape, None, origins, left * widths.mean() / (shape.width + 1))

    def _locate(self, place: int) -> tuple[int, int]:
        """Whose turn a place is, and the place in that feed's own sequence."""
        feed = int(self._pattern[place % len(self._pattern)])
        return feed, self._taken(feed, place)

    def _taken(self, feed: int, place: int) -> int:
        periods, position = divmod(place, len(self._pattern))
        return periods * self._shares[feed] + int(self._before[feed][position])


class Evaluation:
    """At most `limit` batches, or all for -1. They are the same each time, so losses compare."""

    def __init__(self, sets: Sequence[RowSet], size: int, limit: int, seed: int) -> None:
        self.sets, self._size = sets, size
        starts = np.cumsum([0, *map(len, sets)])
        chosen = _shuffle(int(starts[-1]), seed, 0)[: None if limit < 0 else limit * size]
        owners = np.searchsorted(starts, chosen, "right") - 1
        rows = [(sets[n], index - starts[n]) for n, index in zip(owners, chosen, strict=True)]
        self._rows = sorted(rows, key=lambda row: -row[0].sizes(row[1])[0])
        self._sizes = np.array([among.sizes(index) for among, index in self._rows]).reshape(-1, 2)

    def __len__(self) -> int:
        return -(-len(self._rows) // self._size)

    def __iter__(self) -> Iterator[list[Row]]:
        for start in range(0, len(self._rows), self._size):
            yield [among[index] for among, index in self._rows[start : start + self._size]]

    @property
    def tokens(self) -> int:
        return int(self._sizes[:, 0].sum())

    @property
    def shape(self) -> Shape | None:
        if not self._rows:
            return None
        return largest([self._sizes[: self._size, 0]], [np.sort(self._sizes[:, 1])[-self._size :]])


def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    order = np.arange(count, dtype=np.int32)
    # The legacy generator is the one whose stream NumPy promises never to change.
    np.random.RandomState([*divmod(seed, 2**32), epoch]).shuffle(order)
    return order
