"""The one event loop on which all `async` rewards, tools and environments run.

A client or a semaphore belongs to the loop that first used it, so the loop lasts as long as the
process, unless a call blocks it past its time limit. It has a thread of its own, since a notebook
already runs a loop in the main one.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from mlxtune.user_code.threads import (
    GRACE_SECONDS,
    Interrupted,
    TimeLimitError,
    UserThread,
    finishes,
    in_background,
)

_POLL_SECONDS = 0.05
_shared: "_Loop | None" = None
_making_shared = threading.Lock()


def wait_for(awaitable: Awaitable[Any], timeout: float | None = None) -> Any:
    """Run an awaitable on the loop. Return its result, or raise its error, in this thread.

    The `timeout` counts from when it begins to run, since others may hold up the loop until then.
    """
    call = _Call(awaitable)
    try:
        _begin(call, timeout)
        is_done = finishes(call.outcome, timeout)
    finally:
        call.cancel()  # After Ctrl-C too, the work must not go on in the background.
    if not is_done:
        call.free_the_loop()
        raise TimeLimitError
    return call.outcome.result()


def _begin(call: "_Call", timeout: float | None) -> None:
    """Return once the call has begun: on the shared loop, or on its own if that one is blocked."""
    loop = _shared_loop()
    loop.submit(call)
    submitted_at = time.monotonic()
    while not call.has_begun.wait(_POLL_SECONDS):
        idle_for = time.monotonic() - max(submitted_at, loop.last_began_at)
        if timeout is not None and idle_for > timeout + 3 * GRACE_SECONDS:
            loop.retire()
        if loop.is_retired:
            # Not on the next shared loop, where all calls that block would wait for each other.
            own = _Loop()
            own.submit(call)
            own.retire()
            call.has_begun.wait()


def _shared_loop() -> "_Loop":
    global _shared
    with _making_shared:
        if _shared is None or _shared.is_retired:
            _shared = _Loop()
        return _shared


class _Call:
    """An awaitable, which runs on the first loop that gets to it."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.has_begun = threading.Event()
        self._awaitable = awaitable
        self._claim = threading.Lock()

    async def run(self, loop: "_Loop") -> None:
        if not self._claim.acquire(blocking=False):
            return
        self._loop, self._task = loop, asyncio.current_task()
        loop.last_began_at = time.monotonic()
        self.has_begun.set()
        try:
            result = await self._awaitable
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(result)

    def cancel(self) -> None:
        if self._claim.acquire(blocking=False) or self.outcome.done():
            return
        self.has_begun.wait()
        assert self._task
        self._loop.call_soon(self._task.cancel)

    def free_the_loop(self) -> None:
        """If the cancelled call blocks its loop, interrupt it. Failing that, give up the loop."""
        for remedy in (self._loop.thread.interrupt, self._loop.retire):
            if finishes(self.outcome, GRACE_SECONDS):
                return
            if asyncio.current_task(self._task.get_loop() if self._task else None) is self._task:
                remedy()


class _Loop:
    """An event loop in its own thread. Once retired, it ends when its calls have."""

    def __init__(self) -> None:
        self.is_retired = False
        self.last_began_at = 0.0
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_ThreadForEachJob())
        self._tasks: set[asyncio.Task[None]] = set()
        self.thread = UserThread(self._run)
        self.thread.start()

    def submit(self, call: _Call) -> None:
        self.call_soon(partial(self._create_task, call))

    def retire(self) -> None:
        self.is_retired = True
        self.call_soon(self._stop_if_over)

    def call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(callback)

    def _create_task(self, call: _Call) -> None:
        if not call.has_begun.is_set():
            task = self._loop.create_task(call.run(self))
            self._tasks.add(task)
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._stop_if_over()

    def _stop_if_over(self) -> None:
        if self.is_retired and not self._tasks:
            self._loop.stop()

    def _run(self) -> None:
        while True:
            # These leave the loop if a task of the user's raises them. It has to go on.
            with suppress(SystemExit, KeyboardInterrupt, Interrupted):
                self._loop.run_forever()
                if self.is_retired and not self._tasks:
                    break
        self._loop.close()


class _ThreadForEachJob(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`, so that a job that hangs holds up neither others nor the exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_background(partial(fn, *args, **kwargs))
