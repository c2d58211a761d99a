"""Record what a `LeakDetector` reads, and feed that to another with a harmless pattern on top."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np

from mlxtune.device import footprint, meter
from mlxtune.leaks.detector import LeakDetector

PAGE_BYTES = 16384


def record():
    """Patch the detector for good, and return a list that gets two figures for each iteration.

    They are MLX's live bytes without the gradients that wait for an update, and the host's bytes.
    """
    readings = []
    first_results = {}

    def noting_first_result(name, function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            first_results.setdefault(name, result)
            return result

        return call

    observe = LeakDetector.observe

    def recording_observe(*arguments):
        first_results.clear()
        news = observe(*arguments)
        reading = first_results["reading"]
        readings.append([reading.active_bytes - first_results["pending"], reading.host_bytes])
        return news

    meter.read = noting_first_result("reading", meter.read)
    meter.tree_bytes = noting_first_result("pending", meter.tree_bytes)
    LeakDetector.observe = recording_observe
    return readings


def jumps(rng, iters, number, size):
    """Rise by `size` at a `number` of random iterations."""
    return sum(size * (np.arange(iters) > at) for at in rng.integers(0, iters, number))


def history(rng, iters, length, size):
    """Keep the last `length` items, of uneven sizes."""
    total = np.cumsum(rng.integers(size // 2, size + 1, iters))
    return total - np.concatenate([np.zeros(length, int), total[:-length]])


def emptied(rng, iters, period, size):
    """Keep items of uneven sizes, and drop them all at the end of each `period`."""
    total = np.cumsum(rng.integers(size // 2, size + 1, iters))
    return total - total[np.arange(iters) // period * period]


def pages(rng, iters, most, size):
    """Add up to `most` pages, anew at each iteration."""
    return size * rng.integers(0, most + 1, iters)


class Pattern(NamedTuple):
    """One of the functions above, with its last two arguments, and the memory that it adds to."""

    function: Callable
    count: int
    size: int
    on_host: bool = False


PATTERNS = [
    Pattern(jumps, 1, 60_000_000),
    Pattern(jumps, 1, 60_000_000, on_host=True),
    Pattern(jumps, 3, 60_000_000),
    Pattern(jumps, 3, 60_000_000, on_host=True),
    Pattern(history, 20, 4),
    Pattern(history, 20, 1_000_000),
    Pattern(history, 300, 4),
    Pattern(history, 300, 1_000_000),
    Pattern(history, 20, 500_000, on_host=True),
    Pattern(history, 300, 500_000, on_host=True),
    Pattern(emptied, 50, 4),
    Pattern(emptied, 50, 1_000_000),
    Pattern(emptied, 499, 4),
    Pattern(emptied, 499, 1_000_000),
    Pattern(emptied, 50, 500_000, on_host=True),
    Pattern(emptied, 499, 500_000, on_host=True),
    Pattern(pages, 3, PAGE_BYTES),
    Pattern(pages, 64, PAGE_BYTES, on_host=True),
]


def replay(readings, pattern, lags, seed):
    """Return a new detector's events, and the alarms that stand at the end.

    If the footprint `lags`, about half of the readings still count up to 2 GB that was freed.
    """
    rng = np.random.default_rng(seed)
    iters = len(readings)
    live, host = np.array(readings).T
    added = pattern.function(rng, iters, pattern.count, pattern.size)
    if pattern.on_host:
        host += added
    else:
        live += added
    process = live + host
    if lags:
        process += rng.integers(0, 2, iters) * rng.integers(0, 2 * 10**9, iters)

    iteration = 0

    def read(trim=False):
        return meter.Reading(
            peak_bytes=int(live[iteration]),
            active_bytes=int(live[iteration]),
            cache_bytes=0,
            process_bytes=int(process[iteration]),
        )

    def settled_host(_enough):
        return int(host[iteration])

    detector = LeakDetector(2**40)
    events = []
    with (
        mock.patch.object(meter, "read", read),
        mock.patch.object(footprint, "lowest_bytes", settled_host),
    ):
        for iteration in range(iters):
            events += detector.observe(iteration, 0)
    detector.close()
    return events, detector.alarms
