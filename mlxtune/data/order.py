"""Which rows make up an iteration or an evaluation: a function of the seed and of a count."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache, partial
from itertools import groupby

import numpy as np

from mlxtune.data.lengths import by_length, window_rows
from mlxtune.data.sets import RowSet
from mlxtune.data.stream import Stream
from mlxtune.rows import Row, fingerprint

_MIX_PERIOD = 10_000


class Epochs:
    """A stored set's shuffled epochs, laid end to end, in the role of a `Stream`.

    So a batch may straddle two epochs, and no row is left out. Update u has the places from
    u times its size, however it is split into batches. Each `group` of places that lies within
    an epoch gets rows of like length.
    """

    def __init__(self, rows: RowSet, seed: int, group: int = 1) -> None:
        self.rows, self._seed, self._group = rows, seed, group
        self._window = window_rows(len(rows), group)
        self._order = lru_cache(maxsize=1)(partial(_shuffle, len(rows), seed))
        self._sorted: tuple[object, list[int]] = None, []

    def index(self, place: int) -> int:
        count, group = len(self.rows), self._group
        epoch, position = divmod(place, count)
        first = -epoch * count % group
        end = count - (count - first) % group
        if self._window == 1 or not first <= position < end:
            return int(self._order(epoch)[position])
        start = position - (position - first) % self._window
        if self._sorted[0] != (epoch, start):
            window = self._order(epoch)[start : min(end, start + self._window)].tolist()
            draw = random.Random(f"{self._seed} {epoch} {start}").random
            rows = by_length(window, self.rows.size, group, draw)
            self._sorted = (epoch, start), rows
        return self._sorted[1][position - start]

    def take(self, place: int) -> Row:
        return self.rows[self.index(place)]

    def fingerprint(self, taken: int) -> str:
        return f"{self.rows.store.fingerprint} {len(self.rows)}"


class Training:
    """The batches of a run. Several feeds take turns, as evenly as their weights allow."""

    def __init__(
        self, feeds: Sequence[Epochs | Stream], weights: Sequence[float], size: int
    ) -> None:
        self.feeds, self.size = feeds, size
        self.sets = [feed.rows for feed in feeds if isinstance(feed, Epochs)]
        self._shares = [max(1, round(_MIX_PERIOD * weight / sum(weights))) for weight in weights]
        turns = ((k + 0.5) / n for n in self._shares for k in range(n))
        owners = np.repeat(np.arange(len(feeds)), self._shares)
        self._pattern = owners[np.argsort(np.fromiter(turns, float), kind="stable")]
        self._before = [np.append(0, np.cumsum(self._pattern == f)) for f in range(len(feeds))]
        self._fingerprints: dict[int, str] = {}
        self._ahead: dict[int, Future[list[Row]]] = {}
        # Stored rows take microseconds to read, but a stream tokenizes as it goes.
        streams = any(isinstance(feed, Stream) for feed in feeds)
        self._reader = ThreadPoolExecutor(1) if streams else None

    def batch(self, done: int, count: int = 1) -> list[Row]:
        """The rows of the `count` iterations that follow `done`. The next are read meanwhile."""
        rows = self._ahead.pop(done).result() if done in self._ahead else self._read(done)
        self._fingerprints = {done: self._fingerprints[done]}
        rows += (row for later in range(done + 1, done + count) for row in self._read(later))
        if self._reader:
            self.fingerprint(done + count)
            self._ahead = {done + count: self._reader.submit(self._read, done + count)}
        return rows

    def fingerprint(self, done: int) -> str:
        if done not in self._fingerprints:
            taken = (self._taken(feed, done * self.size) for feed in range(len(self.feeds)))
            facts = [feed.fingerprint(n) for feed, n in zip(self.feeds, taken, strict=True)]
            digest = hashlib.sha256(repr([facts, self._shares]).encode())
            self._fingerprints[done] = digest.hexdigest()
        return self._fingerprints[done]

    def finish_reading(self) -> None:
        wait(self._ahead.values())

    def upcoming(self, done: int) -> list[tuple[RowSet, int]]:
        """Where the stored rows of the iteration that follows `done` are, without reading them."""
        places = ((self.feeds[feed], place) for feed, place in self._places(done))
        return [(feed.rows, feed.index(n)) for feed, n in places if isinstance(feed, Epochs)]

    def batches(self, iterations: range, span: int) -> Iterator[list[tuple[RowSet, int]]]:
        """`upcoming` for these iterations, of which up to `span` are joined."""
        for _, joined in groupby(iterations, lambda done: done // span):
            yield [place for done in joined for place in self.upcoming(done)]

    def _read(self, done: int) -> list[Row]:
        self.fingerprint(done)  # Reading moves a stream on, and the iteration may never finish.
        return [self.feeds[feed].take(place) for feed, place in self._places(done)]

    def _places(self, done: int) -> Iterator[tuple[int, int]]:
        return map(self._locate, range(done * self.size, (done + 1) * self.size))

    def _locate(self, place: int) -> tuple[int, int]:
        """Whose turn a place is, and the place in that feed's own sequence."""
        feed = int(self._pattern[place % len(self._pattern)])
        return feed, self._taken(feed, place)

    def _taken(self, feed: int, place: int) -> int:
        periods, position = divmod(place, len(self._pattern))
        return periods * self._shares[feed] + int(self._before[feed][position])


class Evaluation:
    """At most `limit` rows, or all if that is negative. They are the same each time.

    `drawn` has the rows' places in a random order, and `places` in that of the batches.
    """

    def __init__(self, sets: Sequence[RowSet], size: int, limit: int, seed: int) -> None:
        self.sets, self._size = sets, size
        starts = np.cumsum([0, *map(len, sets)])
        chosen = _shuffle(int(starts[-1]), seed, 0)[: None if limit < 0 else limit]
        owners = np.searchsorted(starts, chosen, "right") - 1
        self.drawn = [(sets[n], int(i - starts[n])) for n, i in zip(owners, chosen, strict=True)]
        self.places = sorted(self.drawn, key=lambda row: -row[0].size(row[1]))
        self.tokens = sum(among.size(index) for among, index in self.places)

    def __len__(self) -> int:
        return -(-len(self.places) // self._size)

    def __iter__(self) -> Iterator[list[Row]]:
        for start in range(0, len(self.places), self._size):
            yield [among[index] for among, index in self.places[start : start + self._size]]

    def fingerprint(self) -> str:
        return fingerprint(row for batch in self.stored() for row in batch)

    def stored(self) -> Iterator[list[Row]]:
        """The batches as they were at the start, without asking a caller's sequence again."""
        for start in range(0, len(self.places), self._size):
            yield [among.stored(index) for among, index in self.places[start : start + self._size]]


def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    order = np.arange(count, dtype=np.int32)
    # The legacy generator is the one whose stream NumPy promises never to change.
    np.random.RandomState([*divmod(seed, 2**32), epoch]).shuffle(order)
    return order
