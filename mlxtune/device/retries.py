"""When to try failed work again, and when to give up."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from mlxtune import errors
from mlxtune.device.failures import RELAX_WATCHDOG, Failure, recognize
from mlxtune.errors import OutOfMemoryError, WatchdogError

PAUSE_SECONDS = 0.5  # For a GPU that is being reset. It grows with each further try.
_TRIES = {"memory": 2, "watchdog": 5, "gpu": 5}
# A run that can restart does so once the watchdog has struck so often within so many iterations.
_STRIKES = 3
_WITHIN_ITERS = 100


class RetryPolicy:
    """Counts a run's failures. One that `can_restart` gives up on the watchdog sooner.

    That is because a fresh process can relax the watchdog, which spares the work that it ends.
    """

    def __init__(self, ranks: int) -> None:
        is_relaxed = RELAX_WATCHDOG in os.environ
        self.can_restart = errors.on_command_line and ranks == 1 and not is_relaxed
        self._tries = Counter[tuple[str, int]]()
        self._strikes: list[int] = []

    def note(self, failure: Failure, done: int) -> None:
        """Count a failure after iteration `done`, and raise unless another try is worthwhile."""
        self._tries[failure.kind, done] += 1
        tries = self._tries[failure.kind, done]
        if failure.kind == "watchdog":
            self._strikes = [strike for strike in self._strikes if strike > done - _WITHIN_ITERS]
            self._strikes.append(done)
        should_restart = self.can_restart and len(self._strikes) >= _STRIKES
        if tries >= _TRIES[failure.kind] or should_restart:
            raise stop_for(failure, done, ", again and again") from None
        time.sleep(PAUSE_SECONDS * (tries - 1))


@contextmanager
def explained(done: int) -> Iterator[None]:
    """Turn a failure of the device into an error for users, in work that is not tried again."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if failure := recognize(error):
            raise stop_for(failure, done) from None
        raise


def stop_for(failure: Failure, done: int, detail: str = "") -> OutOfMemoryError:
    """Make the error with which a run stops after iteration `done`."""
    kind = WatchdogError if failure.kind == "watchdog" else OutOfMemoryError
    return kind(f"Stopped after iteration {done:,}: {failure.what}{detail}. {failure.remedy}")
