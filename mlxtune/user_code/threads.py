"""Threads for a user's code, which may print, fail in any way, or never return.

They are daemons, and not those of a `ThreadPoolExecutor`, for which Python waits as it exits.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TextIO, TypeVar

Result = TypeVar("Result")

GRACE_SECONDS = 0.25
"""How long code that has been told to stop is given to do so."""


class TimeLimitError(Exception):
    """A user's code did not finish in time."""


class Interrupted(BaseException):
    """Raised inside code that has run out of time. `except Exception` does not catch it."""


class UserThread(threading.Thread):
    """A daemon thread. What it prints goes to standard error, as standard output is for results."""

    def __init__(self, target: Callable[[], object]) -> None:
        super().__init__(target=target, name="mlxtune user code", daemon=True)

    def interrupt(self) -> None:
        """Raise `Interrupted` in the thread, as soon as it runs a line of Python.

        An endless loop would otherwise compete with training for the interpreter's lock.
        """
        assert self.ident is not None
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        error = ctypes.py_object(Interrupted)
        # Python 3.11 keeps one flag for all threads until one of them takes such an exception, and
        # a debugger loops for ever while it is set. A thread that is stuck never takes it, so this
        # one takes another. The flag comes back when the other thread next runs.
        with suppress(Interrupted):
            raise_in(ctypes.c_ulong(self.ident), error)
            raise_in(ctypes.c_ulong(threading.get_ident()), error)


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """Call a function in a new thread."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()
    UserThread(lambda: settle(future, function)).start()
    return future


def settle(future: Future[Result], function: Callable[[], Result]) -> None:
    """Call a function, and give the future its result or whatever it raises."""
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def finishes(future: Future[Any], seconds: float | None) -> bool:
    """Wait for a future, and tell whether it is done. Its own `TimeoutError` counts as done."""
    return bool(wait([future], seconds).done)


def divert_printing() -> None:
    """Send what a `UserThread` prints to standard error. `redirect_stdout` would affect all."""
    if sys.stdout is not None and not isinstance(sys.stdout, _OutputByThread):
        sys.stdout = _OutputByThread(sys.stdout)


class _OutputByThread:
    """Stands for standard error in a `UserThread`, and for standard output in any other."""

    def __init__(self, output: TextIO) -> None:
        self._output = output

    def __getattr__(self, name: str) -> Any:
        if isinstance(threading.current_thread(), UserThread) and sys.stderr is not self:
            return getattr(sys.stderr, name)
        return getattr(self._output, name)
