"""The host's share of the process, from readings that have settled.

The host is the process apart from MLX's memory. A plain reading of it can be far too high, though
never too low: macOS counts freed buffers for some seconds, and `malloc` keeps freed memory.
"""

import time

from mlxtune.device import meter

LAG_SECONDS = 6  # macOS has been seen to take four.
_POLL_SECONDS = 0.1
_SLACK_BYTES = 32 * 2**20  # Less than this is not worth waiting for.
_TRUSTED_SECONDS = 600  # So waiting takes a hundredth of the time at most.

_usual: list[int] = []  # The last figure that was sure to have settled, once there is one.


def lowest_bytes(enough: int) -> int:
    """Wait until the host reads `enough` or less, but no longer than a reading can lag."""
    lowest = meter.read(trim=True).host_bytes
    for _ in range(round(LAG_SECONDS / _POLL_SECONDS)):
        if lowest <= enough:
            break
        time.sleep(_POLL_SECONDS)
        lowest = min(lowest, meter.read().host_bytes)
    return lowest


def settled_bytes() -> int:
    """Measure the host's bytes. This waits only while they read well above what is usual."""
    if not _usual:  # At most what MLX has ever held can still be counted.
        now = meter.read(trim=True)
        _usual.append(min(now.host_bytes, now.process_bytes - now.peak_bytes))
    enough = _usual[0] + _SLACK_BYTES
    host = lowest_bytes(enough)
    if host > enough or host < _usual[0]:
        _usual[0] = host
    return host


class FootprintLag:
    """Tells a run that is near its limit how much of a reading is freed memory, and seldom waits.

    A reading that has once settled is taken to settle again. So only a new record is waited for.
    """

    def __init__(self) -> None:
        self._settled = 0
        self._record = 0
        self._trusted_until = 0.0

    def freed_bytes(self, reading: meter.Reading) -> int:
        """Return how much of the reading's host memory is free already, but still counted."""
        host = reading.host_bytes
        if host > self._record or time.monotonic() > self._trusted_until:
            self._settled = settled_bytes()
            self._record = max(self._record, host)
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
        self._settled = min(self._settled, host)
        return host - self._settled
