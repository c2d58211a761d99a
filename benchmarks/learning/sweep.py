"""A sweep of six learning rates, against training each of them to its end."""

import mlxtune
from benchmarks.support import flops, targets
from benchmarks.support.datasets import public_data
from benchmarks.support.models import SMOL
from benchmarks.support.processes import in_own_process
from mlxtune.commands.sweep.command import sweep
from mlxtune.config import load_config

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3)


def config_for(folder, iters):
    return {
        "model": SMOL,
        "data": str(public_data("wikisql")),
        "adapter_path": str(folder),
        "iters": iters,
        "batch_size": 2,
        "val_batches": 4,
        "lr_schedule": "cosine",
        "warmup_ratio": 0.05,
        "max_grad_norm": 1,
    }


def run_sweep(scratch, iters):
    """Return the rate that wins, and the arithmetic that it took to find it."""
    grid = f"learning_rate={','.join(map(str, RATES))}"
    sweep(config_for(scratch, iters), {}, [grid])
    return load_config(scratch / "best.yaml").learning_rate, flops.so_far()


def run_grid(scratch, iters):
    """Return each rate's loss, and the arithmetic of all. These runs share the frozen cache too."""
    losses = {}
    for rate in RATES:
        config = config_for(scratch / str(rate), iters)
        config |= {"learning_rate": rate, "cache_frozen": True}
        losses[rate] = mlxtune.train(config, quiet=True).valid_loss
    return losses, flops.so_far()


def compare(iters):
    targets.note(f"{iters} iterations")
    winner, sweep_flops = in_own_process(run_sweep, iters)
    losses, grid_flops = in_own_process(run_grid, iters)
    for rate, loss in losses.items():
        targets.figure(f"validation loss at {rate:g}", loss)
    targets.figure("the winner", winner)
    targets.at_most("the winner's loss / the lowest", losses[winner] / min(losses.values()), 1.01)
    targets.at_most("arithmetic, the sweep / the full grid", sweep_flops / grid_flops, 0.5)


def main(scratch, *lengths):
    flops.count_in_new_processes(scratch)
    for iters in lengths or (40, 100):
        compare(int(iters))
