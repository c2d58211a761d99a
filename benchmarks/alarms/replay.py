"""A million iterations of recorded readings, with harmless patterns laid over them.

Part of `python -m benchmarks.alarm healthy`. The readings go through a real `LeakDetector`.
"""

from unittest import mock

import numpy as np

from mlxtune.device import footprint, meter
from mlxtune.leaks.detector import LeakDetector

PAGE = 16384


def jumps(rng, count, number, size):
    return sum(size * (np.arange(count) > at) for at in rng.integers(0, count, number))


def history(rng, count, length, size):
    """The last so many items, of uneven sizes."""
    total = np.cumsum(rng.integers(size // 2, size + 1, count))
    return total - np.concatenate([np.zeros(length, int), total[:-length]])


def emptied(rng, count, period, size):
    total = np.cumsum(rng.integers(size // 2, size + 1, count))
    return total - total[np.arange(count) // period * period]


def pages(rng, count, most, size):
    return size * rng.integers(0, most + 1, count)


# A pattern, its two figures, and whether it is on the host.
PATTERNS = [
    *((jumps, number, 60_000_000, on_host) for number in (1, 3) for on_host in (False, True)),
    *((history, length, size, False) for length in (20, 300) for size in (4, 1_000_000)),
    *((history, length, 500_000, True) for length in (20, 300)),
    *((emptied, period, size, False) for period in (50, 499) for size in (4, 1_000_000)),
    *((emptied, period, 500_000, True) for period in (50, 499)),
    (pages, 3, PAGE, False),
    (pages, 64, PAGE, True),
]


def replay(recorded, pattern, lags, seed):
    """`recorded` has MLX's floor and the host after each iteration.

    If the footprint `lags`, every other reading still counts up to 2 GB that was freed. Returns the
    watcher's events, and the alarms that stand at the end.
    """
    (shape, *figures, on_host), rng = pattern, np.random.default_rng(seed)
    levels, count = np.array(recorded), len(recorded)
    levels[:, int(on_host)] += shape(rng, count, *figures)
    freed = lags * rng.integers(0, 2, count) * rng.integers(0, 2 * 10**9, count)
    now, news, watcher = {}, [], LeakDetector(2**40)
    with (
        mock.patch.object(meter, "read", lambda trim=False: now["reading"]),
        mock.patch.object(footprint, "lowest_bytes", lambda _: now["settled"]),
    ):
        for iteration, (floor, host, lag) in enumerate(np.c_[levels, freed].tolist()):
            now = {"reading": meter.Reading(floor, floor, 0, floor + host + lag), "settled": host}
            news += watcher.observe(iteration, 0)
    watcher.close()
    return news, watcher.alarms
