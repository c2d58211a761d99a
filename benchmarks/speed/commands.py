"""How long a user waits for `--help`, and for the report of a long run."""

import os
import statistics
import time

from benchmarks.support import targets
from benchmarks.support.processes import mlxtune_command
from tests import tiny
from tests.test_report import long_run


def median_seconds(arguments, repeats):
    """Time a command, after a first run that caches its bytecode."""
    mlxtune_command(*arguments)
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        mlxtune_command(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(scratch):
    # An install caches Python's bytecode, whatever this shell's settings are.
    os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(scratch / "bytecode"))
    for command in ("--help", "lora --help", "export --help"):
        targets.at_most(f"mlxtune {command}: seconds", median_seconds(command.split(), 15), 0.3)
    run = scratch / "run"
    tiny.write_jsonl(run / "metrics.jsonl", long_run(100_000))
    targets.figure("100,000 iterations: seconds", median_seconds(["report", run], 3))
    targets.figure("100,000 iterations: KB", (run / "report.html").stat().st_size / 1000)
