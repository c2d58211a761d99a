"""Two ranks against one, on SmolLM2-135M and WikiSQL at the same global batch.

python -m benchmarks.ranks

On Linux each rank gets one core. On one Mac both would share its GPU, so only the updates count.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks import targets
from benchmarks.models import SMOL
from benchmarks.public_data import public
from tests.launch import launch
from tests.oracle import error
from tests.runs import metrics, weights

PAIRS = 3  # Two ranks wait for whichever core is disturbed, so one pair says little.


def run(scratch, count):
    # SGD, so that the adapter is the sum of the gradients.
    config = {"model": SMOL, "data": str(public("wikisql")), "iters": 13, "val_batches": 0}
    config |= {"optimizer": "sgd", "learning_rate": 1e-4, "adapter_path": str(scratch / str(count))}
    (scratch / "run.yaml").write_text(yaml.safe_dump(config))
    pinned = "os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])"
    for process in launch(count, scratch / "run.yaml", pinned * (sys.platform == "linux")):
        said = process.communicate()[0]
        assert process.returncode == 0, said
    folder = config["adapter_path"]
    updates = {name: value for name, value in weights(folder).items() if name.endswith("lora_b")}
    return sum(step["seconds"] for step in metrics(folder, "step")[1:]), updates


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [(run(Path(scratch), 1), run(Path(scratch), 2)) for _ in range(PAIRS)]
    worst = max(error(two[1], one[1]) for one, two in pairs)
    targets.at_most("difference of the updates, two ranks and one", worst, 1e-5)
    ratios = [one[0] / two[0] for one, two in pairs]
    for number, ratio in enumerate(ratios, 1):
        targets.figure(f"speed, pair {number}", ratio)
    speed = "speed, two ranks / one", statistics.median(ratios)
    targets.at_least(*speed, 1.6) if sys.platform == "linux" else targets.figure(*speed)
    targets.finish()
