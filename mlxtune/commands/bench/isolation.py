"""Run a measurement in a worker process, which ends itself rather than pass a memory budget.

Whatever a worker patches, and however it ends, the command that started it goes on.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx

from mlxtune.device import failures, system
from mlxtune.errors import InputError, MlxtuneError, OutOfMemoryError, WatchdogError, first_line
from mlxtune.text import duration, size

_SHARE_OF_AVAILABLE = 0.8


def default_budget() -> int:
    """Return how much memory a worker may take without making the machine swap."""
    return int(_SHARE_OF_AVAILABLE * system.available_bytes())


def run_worker(module: str, arguments: Sequence[str], timeout: float | None = None) -> None:
    """Run a module that does its work inside `as_worker`, for at most `timeout` seconds.

    Raises:
        InputError: The worker refused its input.
        OutOfMemoryError: Its work did not fit.
        MlxtuneError: It failed in any other way.
    """
    command = [sys.executable, "-m", module, *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        raise MlxtuneError(f"it did not finish in {duration(expired.timeout)}") from None
    if done.returncode == 0:
        return
    if done.returncode == -signal.SIGKILL:
        raise OutOfMemoryError("the system killed its process")
    complaints = done.stderr.strip().splitlines()
    reason = complaints[-1] if complaints else f"exit code {done.returncode}"
    if done.returncode == InputError.exit_code:
        raise InputError(reason)
    if done.returncode == OutOfMemoryError.exit_code:
        raise OutOfMemoryError(reason)
    raise MlxtuneError(reason)


@contextmanager
def as_worker(budget_bytes: int) -> Iterator[None]:
    """Keep this process within the budget, and end it on a failure as `run_worker` expects."""
    threading.Thread(target=_exit_when_over_budget, args=(budget_bytes,), daemon=True).start()
    try:
        yield
    except WatchdogError as failure:  # Its own exit code would pass for a lack of memory.
        sys.exit(first_line(failure))
    except MlxtuneError as refusal:
        print(refusal, file=sys.stderr)
        sys.exit(refusal.exit_code)
    except (MemoryError, RuntimeError) as failure:
        print(first_line(failure), file=sys.stderr)
        known = failures.recognize(failure)
        sys.exit(OutOfMemoryError.exit_code if known and known.kind == "memory" else 1)


def _exit_when_over_budget(budget_bytes: int) -> None:
    """Watch memory, and end the process as soon as it passes the budget.

    MLX counts a buffer before its pages are touched, so this acts before the machine swaps.
    """
    host_bytes = system.process_bytes()
    while True:
        # The buffer cache has no bound here, and gives way to whatever needs its memory.
        in_use = system.process_bytes() - mx.get_cache_memory()
        if max(host_bytes + mx.get_active_memory(), in_use) > budget_bytes:
            print(f"\nit needed more than {size(budget_bytes)}", file=sys.stderr, flush=True)
            os._exit(OutOfMemoryError.exit_code)
        time.sleep(0.01)
