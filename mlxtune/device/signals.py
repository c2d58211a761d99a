"""Turn Ctrl-C, SIGTERM and SIGHUP into exceptions, at moments when the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from mlxtune.errors import TerminatedError

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    """Handles the signals while it is open.

    The first one raises at once, or at the end of `held`. Later ones are ignored, so that the run
    can be saved.
    """

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._received: int | None = None
        self._holds = 0

    def __enter__(self) -> Self:
        self._previous = {}
        self._received = None
        self._holds = 0
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # Leave alone what is ignored, as under nohup, or handled outside Python.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off a signal until the end of work that must not be left half done."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
        self._raise_if_due()

    def ignore(self) -> None:
        """Let no further signal raise, for a run that is being saved on its way out."""
        self._holds += 1

    def _handle(self, number: int, _: object) -> None:
        if self._received is None:
            self._received = number
            self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._received is None or self._holds:
            return
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        raise TerminatedError(f"Stopped by {signal.Signals(self._received).name}.")
