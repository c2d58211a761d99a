"""Two ranks against one, on SmolLM2-135M and WikiSQL at the same global batch.

On Linux each rank gets one core. On one Mac both would share its GPU, so only the updates count.
"""

import os
import statistics
import sys

import yaml

from benchmarks.support import targets
from benchmarks.support.datasets import public_data
from benchmarks.support.models import SMOL
from benchmarks.support.runs import lora_updates
from tests.launch import launch
from tests.oracle import error
from tests.runs import metrics

PAIRS = 3  # Two ranks wait for whichever core is disturbed, so one pair says little.
ON_LINUX = sys.platform == "linux"
PIN_TO_A_CORE = "os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])"


def train(scratch, ranks):
    """Return the seconds of all steps but the first, and the updates."""
    folder = scratch / str(ranks)
    config = {
        "model": SMOL,
        "data": str(public_data("wikisql")),
        "adapter_path": str(folder),
        "iters": 13,
        "val_batches": 0,
        "optimizer": "sgd",
        "learning_rate": 1e-4,
    }
    (scratch / "run.yaml").write_text(yaml.safe_dump(config))
    prelude = PIN_TO_A_CORE if ON_LINUX else ""
    for process in launch(ranks, scratch / "run.yaml", prelude):
        output, _ = process.communicate()
        assert process.returncode == 0, output
    seconds = sum(step["seconds"] for step in metrics(folder, "step")[1:])
    return seconds, lora_updates(folder)


def main(scratch):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    speeds, differences = [], []
    for pair in range(1, PAIRS + 1):
        folder = scratch / f"pair-{pair}"
        folder.mkdir()
        seconds_of_one, updates_of_one = train(folder, 1)
        seconds_of_two, updates_of_two = train(folder, 2)
        speeds.append(seconds_of_one / seconds_of_two)
        differences.append(error(updates_of_two, updates_of_one))
        targets.figure(f"speed, pair {pair}", speeds[-1])
    targets.at_most("difference of the updates, two ranks and one", max(differences), 1e-5)
    if ON_LINUX:
        targets.at_least("speed, two ranks / one", statistics.median(speeds), 1.6)
    else:
        targets.figure("speed, two ranks / one", statistics.median(speeds))
