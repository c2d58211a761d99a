"""Call a user's functions, plain or `async`, with a time limit for each."""

import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from mlxtune.user_code.event_loop import wait_for
from mlxtune.user_code.threads import (
    GRACE_SECONDS,
    Interrupted,
    TimeLimitError,
    UserThread,
    finishes,
    settle,
)

_Jobs = SimpleQueue[Callable[[], None] | None]


class Worker:
    """Makes one call after another, all in the same thread.

    So what one call makes, such as a connection of sqlite3, can be used by the next. Only if a
    call is stuck for good does a new thread take over, and then it `has_lost_its_thread`.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.has_lost_its_thread = False
        self._thread: UserThread | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        """Return the function's result, awaited if need be. Raise its error or `TimeLimitError`."""
        thread = self._thread or self._start_thread()
        outcome: Future[Any] = Future()
        self._jobs.put(partial(settle, outcome, function))
        if not finishes(outcome, self.timeout):
            thread.interrupt()
            finishes(outcome, GRACE_SECONDS)
            if not (outcome.done() and isinstance(outcome.exception(), Interrupted)):
                self._end_thread()
                self._thread = None
                self.has_lost_its_thread = True
            raise TimeLimitError
        result = outcome.result()
        return wait_for(result, self.timeout) if inspect.isawaitable(result) else result

    def _start_thread(self) -> UserThread:
        self._jobs: _Jobs = SimpleQueue()
        self._end_thread = weakref.finalize(self, self._jobs.put, None)
        self._thread = UserThread(partial(_work, self._jobs))
        self._thread.start()
        return self._thread


def _work(jobs: _Jobs) -> None:
    with suppress(Interrupted):  # It came just as a job had finished.
        while job := jobs.get():
            job()
            del job  # It may refer to the worker, which would then never be freed.
