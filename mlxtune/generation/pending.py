"""Decide when a dialogue that waits for a tool goes on.

Rounding depends on which sequences are decoded together. So that a run can be repeated exactly, a
dialogue comes back at a step that is fixed beforehand, and decoding pauses there if its tool is not
done. Only a tool that would cost more than the sampler's patience comes back by the clock.
"""

import time
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")

PATIENCE_SECONDS = 2.0
_PATIENCE_SHARE = 0.1  # Of the time so far, on top of those seconds.
_POLL_SECONDS = 0.1  # A signal that another thread receives does not end a wait.


@dataclass(eq=False)
class _Entry(Generic[T]):
    owner: T
    work: futures.Future[Any]
    due_step: float
    is_late: bool = False


class Pending(Generic[T]):
    """Work that is under way in other threads, and those who wait for it."""

    def __init__(self) -> None:
        self._entries: list[_Entry[T]] = []
        self._started = time.monotonic()
        self._paused_seconds = 0.0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, owner: T, work: futures.Future[Any], due_step: int) -> None:
        self._entries.append(_Entry(owner, work, due_step))

    def wait_for_any(self) -> None:
        """Wait without a limit, for when there is nothing else to do."""
        work = [entry.work for entry in self._entries]
        while not any(each.done() for each in work):
            futures.wait(work, _POLL_SECONDS, futures.FIRST_COMPLETED)

    def collect(self, step: float) -> list[T]:
        """Return those who are due at this step and whose work is done."""
        due = [entry for entry in self._entries if entry.due_step <= step]
        self._pause_for([entry.work for entry in due if not entry.is_late])
        done = []
        for entry in due:
            if entry.work.done():
                self._entries.remove(entry)
                done.append(entry.owner)
            else:
                entry.is_late = True
        return done

    def _pause_for(self, work: list[futures.Future[Any]]) -> None:
        start = time.monotonic()
        patience = PATIENCE_SECONDS + _PATIENCE_SHARE * (start - self._started)
        deadline = start + patience - self._paused_seconds
        while time.monotonic() < deadline and not all(each.done() for each in work):
            futures.wait(work, _POLL_SECONDS)
        self._paused_seconds += time.monotonic() - start
