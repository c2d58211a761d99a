"""How long a user waits for `--help`, and for the report of a long run.

python -m benchmarks.answering
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import targets
from tests import tiny
from tests.test_report import long_run


def seconds(arguments, cache, repeats):
    """The median, with Python's bytecode cached as it is after an install."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    command, times = [sys.executable, "-m", "mlxtune", *arguments], []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for command in ([], ["lora"], ["export"]):
            name = " ".join(["mlxtune", *command, "--help"])
            targets.at_most(f"{name}: seconds", seconds([*command, "--help"], scratch, 15), 0.3)
        tiny.write_jsonl(scratch / "metrics.jsonl", long_run(100_000))
        targets.figure("100,000 iterations: seconds", seconds(["report", folder], scratch, 3))
        targets.figure("100,000 iterations: KB", (scratch / "report.html").stat().st_size / 1000)
    targets.finish()
