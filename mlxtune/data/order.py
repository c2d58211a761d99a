"""Which rows make up an iteration or an evaluation: a function of the seed and of a count."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache, partial
from itertools import groupby
from math import ceil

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
        self.rows = rows
        self._seed = seed
        self._group = group
        self._window = window_rows(len(rows), group)
        self._order = lru_cache(maxsize=1)(partial(_shuffle, len(rows), seed))
        # The window that was sorted last: its epoch and its start, and the indices of its rows.
        self._sorted: tuple[tuple[int, int] | None, list[int]] = (None, [])

    def index(self, place: int) -> int:
        """Return the index in the set of the row at this place of the endless sequence."""
        count = len(self.rows)
        epoch, position = divmod(place, count)
        # Only the groups that lie wholly within the epoch are sorted. They reach from first to end.
        first = (-epoch * count) % self._group
        end = count - (count - first) % self._group
        if self._window == 1 or not first <= position < end:
            return int(self._order(epoch)[position])
        start = position - (position - first) % self._window
        which, indices = self._sorted
        if which != (epoch, start):
            window = self._order(epoch)[start : min(end, start + self._window)].tolist()
            draw = random.Random(f"{self._seed} {epoch} {start}").random
            indices = by_length(window, self.rows.size, self._group, draw)
            self._sorted = ((epoch, start), indices)
        return indices[position - start]

    def take(self, place: int) -> Row:
        return self.rows[self.index(place)]

    def fingerprint(self, taken: int) -> str:
        """Identify the set. Unlike for a stream, the number of rows `taken` does not matter."""
        return f"{self.rows.store.fingerprint} {len(self.rows)}"


class TrainingBatches:
    """The batches of a run. Several feeds take turns, as evenly as their weights allow."""

    def __init__(
        self, feeds: Sequence[Epochs | Stream], weights: Sequence[float], size: int
    ) -> None:
        self.feeds = feeds
        self.size = size
        self.sets = [feed.rows for feed in feeds if isinstance(feed, Epochs)]
        self._shares = [max(1, round(_MIX_PERIOD * weight / sum(weights))) for weight in weights]
        self._pattern = _taking_turns(self._shares)
        # For each feed, how many turns it has had before each position of the pattern.
        self._turns_before = [
            np.append(0, np.cumsum(self._pattern == feed)) for feed in range(len(feeds))
        ]
        self._fingerprints: dict[int, str] = {}
        self._ahead: dict[int, Future[list[Row]]] = {}
        # Stored rows take microseconds to read, but a stream tokenizes as it goes.
        has_streams = any(isinstance(feed, Stream) for feed in feeds)
        self._reader = ThreadPoolExecutor(1) if has_streams else None

    def batch(self, done: int, count: int = 1) -> list[Row]:
        """Return the rows of the `count` iterations after `done`. A stream then reads ahead."""
        rows = self._ahead.pop(done).result() if done in self._ahead else self._read(done)
        self._fingerprints = {done: self._fingerprints[done]}
        for later in range(done + 1, done + count):
            rows += self._read(later)
        if self._reader:
            self.fingerprint(done + count)
            self._ahead = {done + count: self._reader.submit(self._read, done + count)}
        return rows

    def fingerprint(self, done: int) -> str:
        """Return what a checkpoint after `done` iterations stores to notice changed data."""
        if done not in self._fingerprints:
            facts = [
                feed.fingerprint(self._taken(number, done * self.size))
                for number, feed in enumerate(self.feeds)
            ]
            digest = hashlib.sha256(repr([facts, self._shares]).encode())
            self._fingerprints[done] = digest.hexdigest()
        return self._fingerprints[done]

    def finish_reading(self) -> None:
        """Wait until no stream is reading ahead."""
        wait(self._ahead.values())

    def upcoming(self, done: int) -> list[tuple[RowSet, int]]:
        """Return the set and index of each stored row of the iteration that follows `done`."""
        found = []
        for number, place in self._places(done):
            feed = self.feeds[number]
            if isinstance(feed, Epochs):
                found.append((feed.rows, feed.index(place)))
        return found

    def batches(self, iterations: range, span: int) -> Iterator[list[tuple[RowSet, int]]]:
        """Yield `upcoming` for these iterations, of which up to `span` are joined."""
        for _, joined in groupby(iterations, lambda done: done // span):
            yield [place for done in joined for place in self.upcoming(done)]

    def _read(self, done: int) -> list[Row]:
        self.fingerprint(done)  # Reading moves a stream on, and the iteration may never finish.
        return [self.feeds[feed].take(place) for feed, place in self._places(done)]

    def _places(self, done: int) -> Iterator[tuple[int, int]]:
        return map(self._locate, range(done * self.size, (done + 1) * self.size))

    def _locate(self, place: int) -> tuple[int, int]:
        """Return whose turn a place is, and the place in that feed's own sequence."""
        feed = int(self._pattern[place % len(self._pattern)])
        return feed, self._taken(feed, place)

    def _taken(self, feed: int, place: int) -> int:
        """Return how many of the places before this one belong to the feed."""
        periods, position = divmod(place, len(self._pattern))
        return periods * self._shares[feed] + int(self._turns_before[feed][position])


class EvaluationBatches:
    """The batches of a validation or a test, which are the same each time.

    They have at most `limit` rows, or all if that is negative. `drawn` has each row's set and index
    in a random order, and `places` has them in the order of the batches, longest first.
    """

    def __init__(self, sets: Sequence[RowSet], size: int, limit: int, seed: int) -> None:
        self.sets = sets
        self._size = size
        starts = np.cumsum([0, *map(len, sets)])
        chosen = _shuffle(int(starts[-1]), seed, epoch=0)
        if limit >= 0:
            chosen = chosen[:limit]
        owners = np.searchsorted(starts, chosen, "right") - 1
        self.drawn = [
            (sets[owner], int(number - starts[owner]))
            for owner, number in zip(owners, chosen, strict=True)
        ]
        self.places = sorted(self.drawn, key=_size_at, reverse=True)
        self.tokens = sum(map(_size_at, self.places))

    def __len__(self) -> int:
        return ceil(len(self.places) / self._size)

    def __iter__(self) -> Iterator[list[Row]]:
        for batch in self._batches():
            yield [rows[index] for rows, index in batch]

    def fingerprint(self) -> str:
        return fingerprint(row for batch in self.stored() for row in batch)

    def stored(self) -> Iterator[list[Row]]:
        """Yield the batches as they were at the start, without asking a caller's sequence again."""
        for batch in self._batches():
            yield [rows.stored(index) for rows, index in batch]

    def _batches(self) -> Iterator[list[tuple[RowSet, int]]]:
        for start in range(0, len(self.places), self._size):
            yield self.places[start : start + self._size]


def _size_at(place: tuple[RowSet, int]) -> int:
    rows, index = place
    return rows.size(index)


def _taking_turns(shares: Sequence[int]) -> np.ndarray:
    """Return whose turn each position of a period is. Each feed's share is spread evenly."""
    times = ((turn + 0.5) / share for share in shares for turn in range(share))
    owners = np.repeat(np.arange(len(shares)), shares)
    return owners[np.argsort(np.fromiter(times, float), kind="stable")]


def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    order = np.arange(count, dtype=np.int32)
    high, low = divmod(seed, 2**32)
    # The legacy generator is the one whose stream NumPy promises never to change.
    np.random.RandomState([high, low, epoch]).shuffle(order)
    return order
