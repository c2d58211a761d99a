"""Find sustained growth in a series of readings. A pure function of them, in bounded state.

A leak lifts the floor of a series, while batches, accumulation and noise only move it about
above that floor. So readings are reduced to their minimum over blocks of 1, 2, 4, ... of them,
and growth is a run of rising minima at any of these scales. Fine scales are quick to see a leak
at every step. Coarse ones see through noise, and see a leak that comes only now and then.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low

_BLOCKS_KEPT = 17
_JUMP = 8  # A rise of so many times the typical one is a jump, which is no part of a rate.
_HOST_DRIFT_BYTES = 6e6
_HOST_STAIR_BYTES, _HOST_STAIRS_BYTES = 2**19, 3.5e6
_SLOWEST_HOST_RATE = 1000  # A night of iterations at this rate adds a hundred megabytes.


@dataclass(frozen=True)
class Observation:
    """A reading. `by_phase` is how much each phase had added up to then."""

    iter: int
    bytes: int
    by_phase: Mapping[str, float]


@dataclass(frozen=True)
class Block:
    """A number of consecutive `readings`, up to the `end`th of the series.

    `low` is the lowest of them, and `fall` the deepest fall from one to the next.
    """

    low: Observation
    fall: int
    readings: int
    end: int


@dataclass(frozen=True)
class Growth:
    """The evidence runs from the block `first` to `last`, and typically rises by a `stair`."""

    first: Block
    last: Block
    stair: int
    bytes: int
    bytes_per_iter: float
    by_phase: Mapping[str, float]

    @classmethod
    def over(cls, blocks: Sequence[Block]) -> "Growth":
        """Some of the blocks must rise."""
        stair = median_low(rise for rise in _rises(blocks) if rise > 0)
        pairs = pairwise(block.low for block in blocks)
        steady = [(a, b) for a, b in pairs if abs(b.bytes - a.bytes) < _JUMP * stair]
        grown = sum(b.bytes - a.bytes for a, b in steady)
        iters = max(1, sum(b.iter - a.iter for a, b in steady))
        phases = {
            name: sum(b.by_phase.get(name, 0) - a.by_phase.get(name, 0) for a, b in steady) / iters
            for name in blocks[-1].low.by_phase
        }
        return cls(blocks[0], blocks[-1], stair, grown, grown / iters, phases)

    @property
    def since_iter(self) -> int:
        return self.first.low.iter

    @property
    def readings(self) -> int:
        return self.last.end - self.first.end


Rule = Callable[[Sequence[Block]], Growth | None]
"""Judges the latest blocks of one scale."""


class Trend:
    """One series of readings."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._scales: list[deque[Block]] = []
        self._count = self._highest = self._dismissals = 0
        self._ceiling = self._harmless_readings = 0  # Of the growth that was dismissed last.
        self.latest: Observation | None = None

    def add(self, sample: Observation) -> Growth | None:
        """Returns the fastest growth that this reading shows."""
        previous = self.latest or sample
        if sample.bytes == previous.bytes:
            sample = previous  # A stair dates from when it was reached, which makes rates exact.
        self.latest, self._highest = sample, max(self._highest, sample.bytes)
        self._count += 1
        block, found = Block(sample, max(0, previous.bytes - sample.bytes), 1, self._count), []
        for scale in range((self._count & -self._count).bit_length()):  # Those that are due.
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=_BLOCKS_KEPT))
            if scale:
                a, b = self._scales[scale - 1][-2], self._scales[scale - 1][-1]
                low = a.low if a.low.bytes <= b.low.bytes else b.low
                block = Block(low, max(a.fall, b.fall), 2**scale, self._count)
            self._scales[scale].append(block)
            if (growth := self._rule(list(self._scales[scale]))) and self._is_new(growth):
                found.append(growth)
        return max(found, key=lambda growth: growth.bytes_per_iter, default=None)

    def growth_over(self, samples: Sequence[Observation]) -> Growth:
        """Take these samples, which rise and end now, for growth that no rule has found."""
        first = self._count - len(samples) + 1
        return Growth.over([Block(each, 0, 1, end) for end, each in enumerate(samples, first)])

    def has_stopped(self, growth: Growth) -> bool:
        """Whether most of it was given back, or the floor now rises at under a quarter of it."""
        assert self.latest
        if self.latest.bytes < growth.first.low.bytes + growth.bytes / 4:
            return True
        # Growth that has come back before is watched for longer, so that its alarm cannot flicker.
        scale = min(growth.last.readings.bit_length() + self._dismissals, len(self._scales)) - 1
        start = max(growth.first.end, self._count - 2**scale - max(growth.readings, 8 * 2**scale))
        blocks = [block for block in self._scales[scale] if block.end >= start]
        if len(blocks) < 2:
            return False
        older = min(blocks[: len(blocks) // 2], key=lambda block: block.low.bytes)  # Some may lag.
        expected = growth.bytes * (blocks[-1].end - older.end) / growth.readings
        return blocks[-1].low.bytes - older.low.bytes < expected / 4

    def dismiss(self, growth: Growth) -> None:
        """It was harmless, as is a list that is emptied now and then. So the like is ignored."""
        self._ceiling, self._harmless_readings = self._highest, self._count - growth.first.end
        self._dismissals += 1

    def _is_new(self, growth: Growth) -> bool:
        is_higher = growth.first.low.bytes >= self._ceiling
        return is_higher or growth.readings > 2 * self._harmless_readings


def exact(blocks: Sequence[Block]) -> Growth | None:
    """For MLX's counter, where even 4 bytes mean something.

    Either the floor rose nine times and never fell, or it took four strides well above its noise.
    """
    rises = _rises(blocks)
    jitter = median(rises[-9:] or [0]) / 1000  # A scalar may land in a larger, reused buffer.
    rises = [rise * (abs(rise) > jitter) for rise in rises]
    if sum(rise > 0 for rise in rises) >= 9 and min(rises) >= 0:
        return Growth.over(blocks[next(i for i, rise in enumerate(rises, 1) if rise > 0) :])
    noise = max(2**16, 2 * max(block.fall for block in blocks))
    if blocks[0].readings >= 4 and len(rises) >= 4 and min(rises[-4:]) > noise:
        return Growth.over(blocks[-4:])
    return None


def noisy(blocks: Sequence[Block]) -> Growth | None:
    """For the host, which wanders by megabytes as it warms up."""
    found = _stairs(blocks) or _drift(blocks)
    return found if found and found.bytes_per_iter >= _SLOWEST_HOST_RATE else None


def _stairs(blocks: Sequence[Block]) -> Growth | None:
    """Three clear rises in a row, or five in all, of like size and with no sign of slowing."""
    rises, falls = _rises(blocks), sorted(block.fall for block in blocks)
    if len(rises) < 3:
        return None
    noise = max(_HOST_STAIR_BYTES, 2 * falls[-3])
    clear = [index for index, rise in enumerate(rises) if rise > noise]
    needed = 3 if min(rises[-3:]) > noise else 5
    if rises[-1] <= noise or len(clear) < needed or min(rises[clear[-needed] :]) < -noise:
        return None
    stairs = [rises[index] for index in clear[-needed:]]
    tops = [blocks[index + 1] for index in clear[-needed:]]
    is_even = min(stairs) >= median(stairs) / 4 and stairs[-1] >= 0.7 * median(stairs)
    grown = min(sum(stairs) - max(stairs), tops[-1].low.bytes - tops[0].low.bytes)
    return Growth.over(tops) if is_even and grown >= _HOST_STAIRS_BYTES else None


def _drift(blocks: Sequence[Block]) -> Growth | None:
    """Nearly all of sixteen blocks rise, and the typical rise adds up to real growth."""
    rises = _rises(blocks)
    if len(blocks) < _BLOCKS_KEPT or sum(rise > 0 for rise in rises) < 14:
        return None
    found = Growth.over(blocks)
    noise = max(_HOST_DRIFT_BYTES, 5 * median(block.fall for block in blocks))
    return found if min(found.bytes, median(rises) * len(rises)) >= noise else None


def _rises(blocks: Sequence[Block]) -> list[int]:
    return [b.low.bytes - a.low.bytes for a, b in pairwise(blocks)]
