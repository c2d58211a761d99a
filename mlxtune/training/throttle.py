"""Keep work that a loop may ask for at every step to a small share of the time."""

import atexit
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

_FREE_SECONDS = 5  # The work may take this long in all before it is ever put off.
_SHARE = 0.05


class _Waiting(NamedTuple):
    timer: threading.Timer
    work: Callable[[], None]


class Throttle:
    """Does work when it is requested, or later if the work has taken its share of the time.

    Requests that are put off are served as one: by a timer, or when the program ends.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._allowed_at = -math.inf
        self._waiting: _Waiting | None = None
        self._lock = threading.RLock()

    def request(self, work: Callable[[], None]) -> None:
        """Do the work now if it is allowed, and otherwise as soon as it is."""
        with self._lock:
            wait_seconds = self._allowed_at - self._clock()
            if wait_seconds <= 0:
                self.run(work)
            elif not self._waiting:
                timer = threading.Timer(wait_seconds, self.flush)
                timer.daemon = True
                self._waiting = _Waiting(timer, work)
                atexit.register(self.flush)
                timer.start()

    def flush(self) -> None:
        """Do the work that was put off, if there is any."""
        with self._lock:
            if self._waiting:
                self.run(self._waiting.work)

    def run(self, work: Callable[[], None]) -> None:
        """Do the work now, in place of any that was put off."""
        with self._lock:
            if self._waiting:
                self._waiting.timer.cancel()
                self._waiting = None
            started = self._clock()
            work()
            atexit.unregister(self.flush)  # Only now, so that the program waits for a timer's work.
            earliest = max(self._allowed_at, started - _FREE_SECONDS / _SHARE)
            self._allowed_at = earliest + (self._clock() - started) / _SHARE
