"""Find sustained growth in a series of readings. A pure function of them, in bounded state.

A leak lifts the floor of a series, while batches, accumulation and noise only move it about
above that floor. So readings are reduced to their minimum over windows of 1, 2, 4, ... of them,
and growth is a run of rising minima at any of these scales. Fine scales are quick to see a leak
at every step. Coarse ones see through noise, and see a leak that comes only now and then.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from statistics import median, median_low

_WINDOWS_KEPT = 17
_JUMP = 8  # A rise of so many times the typical one is a jump, which is no part of a rate.
_HOST_DRIFT_BYTES = 6e6
_HOST_STAIR_BYTES = 2**19  # The least for one stair.
_HOST_STAIRS_BYTES = 3.5e6  # The least for all of them together.
_SLOWEST_HOST_RATE = 1000  # A night of iterations at this rate adds a hundred megabytes.


@dataclass(frozen=True)
class Observation:
    """A reading. `by_phase` is how much each phase had added up to then."""

    iter: int
    bytes: int
    by_phase: Mapping[str, float]


@dataclass(frozen=True)
class Window:
    """A number of consecutive `readings`, up to the `end`th of the series.

    `low` is the lowest of them, and `fall` the deepest fall from one to the next.
    """

    low: Observation
    fall: int
    readings: int
    end: int


@dataclass(frozen=True)
class Growth:
    """A sustained rise from the window `first` to `last`, typically by one `stair` at a time.

    `bytes` is the whole rise without its jumps, and `by_phase` is each phase's part of the rate.
    """

    first: Window
    last: Window
    stair: int
    bytes: int
    bytes_per_iter: float
    by_phase: Mapping[str, float]

    @classmethod
    def over(cls, windows: Sequence[Window]) -> "Growth":
        """Measure the growth over these windows, some of which must rise."""
        stair = median_low(rise for rise in _rises(windows) if rise > 0)
        steady = [
            (before, after)
            for before, after in pairwise(window.low for window in windows)
            if abs(after.bytes - before.bytes) < _JUMP * stair
        ]
        grown = sum(after.bytes - before.bytes for before, after in steady)
        iters = max(1, sum(after.iter - before.iter for before, after in steady))
        by_phase = {}
        for name in windows[-1].low.by_phase:
            added = sum(
                after.by_phase.get(name, 0) - before.by_phase.get(name, 0)
                for before, after in steady
            )
            by_phase[name] = added / iters
        return cls(windows[0], windows[-1], stair, grown, grown / iters, by_phase)

    @property
    def since_iter(self) -> int:
        return self.first.low.iter

    @property
    def readings(self) -> int:
        return self.last.end - self.first.end


Rule = Callable[[Sequence[Window]], Growth | None]
"""Judges the latest windows of one scale."""


class Trend:
    """One series of readings, in which a `rule` looks for growth at every scale."""

    def __init__(self, rule: Rule) -> None:
        self.latest: Observation | None = None
        self._rule = rule
        self._scales: list[deque[Window]] = []  # Those at index n have 2**n readings each.
        self._count = 0
        self._highest = 0
        self._dismissals = 0
        # How high the growth that was dismissed last had got, and in how many readings.
        self._harmless_bytes = 0
        self._harmless_readings = 0

    def add(self, observation: Observation) -> Growth | None:
        """Add a reading, and return the fastest growth that it shows."""
        previous = self.latest or observation
        if observation.bytes == previous.bytes:
            observation = previous  # A stair dates from when it was reached, so rates are exact.
        self.latest = observation
        self._highest = max(self._highest, observation.bytes)
        self._count += 1

        found = []
        window = Window(observation, max(0, previous.bytes - observation.bytes), 1, self._count)
        for scale in count():
            if scale == len(self._scales):
                self._scales.append(deque(maxlen=_WINDOWS_KEPT))
            windows = self._scales[scale]
            windows.append(window)
            growth = self._rule(list(windows))
            if growth and self._is_new(growth):
                found.append(growth)
            if self._count % (2 * window.readings):  # The next scale's window is not complete.
                break
            window = _joined(windows[-2], windows[-1])
        return max(found, key=lambda growth: growth.bytes_per_iter, default=None)

    def growth_over(self, observations: Sequence[Observation]) -> Growth:
        """Measure the growth over the latest readings, which rise although no rule has found it."""
        first = self._count - len(observations) + 1
        return Growth.over(
            [
                Window(each, fall=0, readings=1, end=end)
                for end, each in enumerate(observations, first)
            ]
        )

    def has_stopped(self, growth: Growth) -> bool:
        """Tell whether most of it was given back, or the floor rises at under a quarter of it."""
        assert self.latest
        if self.latest.bytes < growth.first.low.bytes + growth.bytes / 4:
            return True
        # Growth that has come back before is watched for longer, so that its alarm cannot flicker.
        scale = min(growth.last.readings.bit_length() + self._dismissals, len(self._scales)) - 1
        watched_readings = 2**scale + max(growth.readings, 8 * 2**scale)
        start = max(growth.first.end, self._count - watched_readings)
        windows = [window for window in self._scales[scale] if window.end >= start]
        if len(windows) < 2:
            return False
        # The lowest of the older half, since a reading may lag behind what was freed.
        older = min(windows[: len(windows) // 2], key=lambda window: window.low.bytes)
        expected = growth.bytes * (windows[-1].end - older.end) / growth.readings
        return windows[-1].low.bytes - older.low.bytes < expected / 4

    def dismiss(self, growth: Growth) -> None:
        """Ignore growth like this from here on, since it was harmless.

        An example is a list that is emptied now and then.
        """
        self._harmless_bytes = self._highest
        self._harmless_readings = self._count - growth.first.end
        self._dismissals += 1

    def _is_new(self, growth: Growth) -> bool:
        """Tell whether growth starts higher, or lasts far longer, than the last harmless one."""
        is_higher = growth.first.low.bytes >= self._harmless_bytes
        return is_higher or growth.readings > 2 * self._harmless_readings


def _joined(earlier: Window, later: Window) -> Window:
    low = earlier.low if earlier.low.bytes <= later.low.bytes else later.low
    return Window(low, max(earlier.fall, later.fall), earlier.readings + later.readings, later.end)


def exact(windows: Sequence[Window]) -> Growth | None:
    """Find growth in MLX's counter, where even 4 bytes mean something.

    Either the floor rose nine times and never fell, or it took four strides well above its noise.
    """
    rises = _rises(windows)
    jitter = median(rises[-9:] or [0]) / 1000  # A scalar may land in a larger, reused buffer.
    rises = [rise if abs(rise) > jitter else 0 for rise in rises]
    risen = [index + 1 for index, rise in enumerate(rises) if rise > 0]
    if len(risen) >= 9 and min(rises) >= 0:
        return Growth.over(windows[risen[0] :])
    noise = max(2**16, 2 * max(window.fall for window in windows))
    if windows[0].readings >= 4 and len(rises) >= 4 and min(rises[-4:]) > noise:
        return Growth.over(windows[-4:])
    return None


def noisy(windows: Sequence[Window]) -> Growth | None:
    """Find growth in the host's memory, which wanders by megabytes as it warms up."""
    found = _stairs(windows) or _drift(windows)
    return found if found and found.bytes_per_iter >= _SLOWEST_HOST_RATE else None


def _stairs(windows: Sequence[Window]) -> Growth | None:
    """Find three clear rises in a row, or five in all, of like size and with no sign of slowing."""
    rises = _rises(windows)
    if len(rises) < 3:
        return None
    falls = sorted(window.fall for window in windows)
    noise = max(_HOST_STAIR_BYTES, 2 * falls[-3])
    clear = [index for index, rise in enumerate(rises) if rise > noise]
    needed = 3 if min(rises[-3:]) > noise else 5
    if rises[-1] <= noise or len(clear) < needed or min(rises[clear[-needed] :]) < -noise:
        return None
    stairs = [rises[index] for index in clear[-needed:]]
    tops = [windows[index + 1] for index in clear[-needed:]]
    is_even = min(stairs) >= median(stairs) / 4 and stairs[-1] >= 0.7 * median(stairs)
    grown = min(sum(stairs) - max(stairs), tops[-1].low.bytes - tops[0].low.bytes)
    return Growth.over(tops) if is_even and grown >= _HOST_STAIRS_BYTES else None


def _drift(windows: Sequence[Window]) -> Growth | None:
    """Find a rise in nearly all of sixteen windows, if the typical one adds up to real growth."""
    rises = _rises(windows)
    if len(windows) < _WINDOWS_KEPT or sum(rise > 0 for rise in rises) < 14:
        return None
    found = Growth.over(windows)
    noise = max(_HOST_DRIFT_BYTES, 5 * median(window.fall for window in windows))
    return found if min(found.bytes, median(rises) * len(rises)) >= noise else None


def _rises(windows: Sequence[Window]) -> list[int]:
    return [later.low.bytes - earlier.low.bytes for earlier, later in pairwise(windows)]
