"""The one event loop on which all `async` graders run.

A client or a semaphore belongs to the loop that first used it, so the loop lasts as long as the
process. It has a thread of its own, since a notebook already runs a loop in the main one.
"""

import asyncio
import threading
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from typing import Any


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """Run an awaitable on the loop. Return its result, or raise its error, in this thread."""
    future = asyncio.run_coroutine_threadsafe(_awaited(awaitable), _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, the work must not go on in the background.


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run, args=[loop], name="mlxtune graders", daemon=True).start()
    return loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # These leave the loop if a grader raises them. It has to go on, to hand them to the caller.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
