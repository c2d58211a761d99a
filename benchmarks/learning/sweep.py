"""A sweep of six learning rates, against training each of them to its end.

python -m benchmarks.sweep [ITERATIONS ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import mlxtune
from benchmarks import flops, targets
from benchmarks.alone import alone
from benchmarks.models import SMOL
from benchmarks.public_data import public
from mlxtune.commands.sweep.command import sweep
from mlxtune.config import load_config

RATES = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3
CONFIG = {"model": SMOL, "data": str(public("wikisql")), "batch_size": 2}
CONFIG |= {"lr_schedule": "cosine", "warmup_ratio": 0.05, "max_grad_norm": 1, "val_batches": 4}


def swept(scratch, iters):
    os.environ["MLXTUNE_CACHE"] = str(scratch / "cache")
    grid = f"learning_rate={','.join(map(str, RATES))}"
    sweep(CONFIG | {"adapter_path": str(scratch), "iters": iters}, {}, [grid])
    return load_config(scratch / "best.yaml").learning_rate, flops.so_far()


def in_full(scratch, iters):
    """These runs share the frozen cache too."""
    os.environ["MLXTUNE_CACHE"] = str(scratch / "cache")
    config = CONFIG | {"adapter_path": str(scratch / "run"), "cache_frozen": True, "iters": iters}
    losses = {r: mlxtune.train(config | {"learning_rate": r}, quiet=True).valid_loss for r in RATES}
    return losses, flops.so_far()


def compare(iters):
    print(f"       {iters} iterations")
    (winner, ours), (losses, whole) = alone(swept, iters), alone(in_full, iters)
    for rate, loss in losses.items():
        targets.figure(f"validation loss at {rate:g}{', the winner' * (rate == winner)}", loss)
    targets.at_most("the winner's loss / the lowest", losses[winner] / min(losses.values()), 1.01)
    targets.at_most("arithmetic, the sweep / the full grid", ours / whole, 0.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        flops.count_in_new_processes(Path(folder))
        for iters in sys.argv[1:] or (40, 100):
            compare(int(iters))
    targets.finish()
