"""Find sustained growth in a series of readings. A pure function of them, in bounded state.

A leak lifts the floor of a series, while batches, accumulation and noise only move it about
above that floor. So readings are reduced to their minimum over blocks of 1, 2, 4, ... of them,
and growth is a run of rising minima at any of these scales. Fine scales are quick to see a leak
at every step. Coarse ones see through noise, and see a leak that comes only now and then.
"""

import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

_BLOCKS_KEPT = 17
_HOST_NOISE_BYTES = 6e6


@dataclass(frozen=True)
class Sample:
    """A reading. `by_phase` is how much each phase had added up to then."""

    iter: int
    bytes: int
    by_phase: Mapping[str, float]


@dataclass(frozen=True)
class Growth:
    since_iter: int
    bytes_per_iter: float
    by_phase: Mapping[str, float]

    @classmethod
    def between(cls, first: Sample, last: Sample) -> "Growth":
        iters = max(1, last.iter - first.iter)
        phases = {k: (v - first.by_phase.get(k, 0)) / iters for k, v in last.by_phase.items()}
        return cls(first.iter, (last.bytes - first.bytes) / iters, phases)


@dataclass(frozen=True)
class Block:
    """Consecutive readings: the lowest, and the deepest fall from one to the next."""

    low: Sample
    fall: int


Rule = Callable[[Sequence[Block], int], Growth | None]
"""Judges the latest blocks of one scale, given how many readings make a block."""


class Trend:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._scales: list[deque[Block]] = []
        self._count = 0
        self.first: Sample | None = None
        self.latest: Sample | None = None

    def add(self, sample: Sample) -> Growth | None:
        previous = self.latest or sample
        if sample.bytes == previous.bytes:
            sample = previous  # A stair dates from when it was reached, which makes rates exact.
        self.first, self.latest = self.first or sample, sample
        self._count += 1
        block, found = Block(sample, max(0, previous.bytes - sample.bytes)), None
        for scale in range((self._count & -self._count).bit_length()):  # Those that are due.
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=_BLOCKS_KEPT))
            if scale:
                a, b = self._scales[scale - 1][-2], self._scales[scale - 1][-1]
                block = Block(a.low if a.low.bytes <= b.low.bytes else b.low, max(a.fall, b.fall))
            self._scales[scale].append(block)
            found = found or self._rule(list(self._scales[scale]), 2**scale)
        return found


def exact(blocks: Sequence[Block], readings: int) -> Growth | None:
    """For MLX's counter, where even 4 bytes mean something.

    Either the floor rose ten times and never fell, or it took four strides well above its noise.
    """
    rises = _rises(blocks)
    if sum(rise > 0 for rise in rises) >= 10 and min(rises) >= 0:
        start = next(i for i, rise in enumerate(rises) if rise > 0)
        return Growth.between(blocks[start + 1].low, blocks[-1].low)
    noise = max(2**16, 2 * max(block.fall for block in blocks))
    if readings >= 4 and len(rises) >= 4 and min(rises[-4:]) > noise:
        return Growth.between(blocks[-4].low, blocks[-1].low)
    return None


def noisy(blocks: Sequence[Block], readings: int) -> Growth | None:
    """For the process, which wanders by megabytes as it warms up.

    Nearly all of sixteen blocks must rise, and the typical rise must add up to real growth. The
    rate leaves out one-time jumps, such as an import.
    """
    rises = _rises(blocks)
    if len(blocks) < _BLOCKS_KEPT or sum(rise > 0 for rise in rises) < 14:
        return None
    typical = statistics.median(rises)
    steady = [
        (a.low, b.low) for a, b in pairwise(blocks) if b.low.bytes - a.low.bytes < 5 * typical
    ]
    grown, iters = (
        sum(b.bytes - a.bytes for a, b in steady),
        sum(b.iter - a.iter for a, b in steady),
    )
    noise = max(_HOST_NOISE_BYTES, 5 * statistics.median(block.fall for block in blocks))
    if min(grown, typical * len(rises)) < noise:
        return None
    phases = {
        name: sum(b.by_phase.get(name, 0) - a.by_phase.get(name, 0) for a, b in steady) / iters
        for name in blocks[-1].low.by_phase
    }
    since = next(a.iter for a, b in steady if b.bytes - a.bytes > typical / 2)
    return Growth(since, grown / iters, phases)


def _rises(blocks: Sequence[Block]) -> list[int]:
    return [b.low.bytes - a.low.bytes for a, b in pairwise(blocks)]
