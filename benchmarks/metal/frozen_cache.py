"""The frozen cache at real sizes, under the Metal twin. Every figure is simulated.

python -m benchmarks.frozen [speed] [memory]
"""

from benchmarks import dry_runs  # isort: skip

import sys
from unittest import mock

import mlx.core as mx

import twin
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.metal import MAC, rows_of
from mlxtune.device import system
from mlxtune.engine import Plan
from mlxtune.frozen.cache import FrozenCache
from mlxtune.model.streaming import StreamedWeights
from mlxtune.plan.forecast import describe
from twin import models

BATCH, BATCHES = 4, 4  # Of an epoch.


def seconds_of_epochs(scratch, name, tokens, whose):
    """The fill's, and the second epoch's. mlx-lm is `tuned` if it keeps its buffer cache."""
    twin.configure(**MAC)
    folder, rows = (
        models.save(scratch / "model", models.CONFIGS[name]),
        rows_of(BATCH * BATCHES, tokens),
    )
    settings = {"batch_size": BATCH, "max_seq_length": tokens + 1, "iters": 2 * BATCHES}
    filling, fill = [0], FrozenCache.fill

    def timed(*arguments):
        filling.append(-twin.clock())
        fill(*arguments)
        filling.append(twin.clock())

    with mock.patch.object(FrozenCache, "fill", timed):
        if whose == "ours":
            iterations, _ = dry_runs.ours(scratch, settings | {"model": folder}, rows)
        else:
            iterations = dry_runs.theirs(scratch, folder, rows, None, whose == "tuned", **settings)
    return sum(filling), sum(iteration["seconds"] for iteration in iterations[BATCHES:])


def speed():
    for name, target in (("Llama 3 8B", 1.4), ("Qwen3-32B", 2.2)):
        for tokens in (128, 512, 2048):
            (_, default), (_, tuned), (fill, ours) = (
                alone(seconds_of_epochs, name, tokens, whose)
                for whose in ("default", "tuned", "ours")
            )
            label = f"{name}, {BATCH} x {tokens}: speed"
            targets.at_least(
                f"{label} from the second epoch, ours / mlx-lm", default / ours, target
            )
            targets.at_least(f"{label} from the second epoch, ours / tuned", tuned / ours, target)
            targets.figure(
                f"{label} of the first with its fill, ours / tuned", tuned / (fill + ours)
            )


def within_budget(scratch, name, budget, gibibytes):
    """The process's peak, the plan, and how many blocks were read before and during training."""
    twin.configure(**MAC | {"gibibytes": gibibytes, "lag_seconds": 5})
    folder = models.save(scratch / "model", models.CONFIGS[name])
    peaks, reads, need = [], [], StreamedWeights.need

    def noting_peak(*stream, wait=mx.synchronize):
        """The footprint lags, so it tells the highest since the last wait."""
        peaks.append(system.process_bytes())
        wait(*stream)

    def noting_read(loader, block, *following):
        reads.append((twin.clock(), block is not None))
        need(loader, block, *following)

    def noting_start(event):
        starts.append(twin.clock() * (event.event == "start"))

    starts = []
    settings = {"model": folder, "memory_budget": budget, "iters": 2, "val_batches": 1}
    with (
        mock.patch.object(mx, "synchronize", noting_peak),
        mock.patch.object(StreamedWeights, "need", noting_read),
    ):
        rows = rows_of(3 * BATCH, 2047)
        _, events = dry_runs.ours(scratch, settings, rows[BATCH:], rows[:BATCH], [noting_start])
    [plan] = (event for event in events if event.event == "plan")
    late = sum(is_block for at, is_block in reads if at > max(starts))
    return max(peaks), plan, sum(is_block for _, is_block in reads) - late, late


def memory():
    for name, budget, gibibytes in (("Llama 3 70B", 11.4e9, 16), ("Llama 3 8B", 4e9, 8)):
        peak, plan, early, late = alone(within_budget, name, int(budget), gibibytes)
        fields = plan.recompute, plan.tile_tokens, plan.part_tokens, plan.inputs_on_disk
        print(f"{name}: {describe(Plan(*fields, plan.keep_tokens, plan.keep_blocks))}")
        targets.at_most(f"{name}: the process's peak in GB", peak / 1e9, budget / 1e9)
        targets.at_least(f"{name}: blocks read for the fill", early, plan.cached_blocks or 1)
        targets.at_most(f"{name}: blocks read in steps and validations", late, 0)


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory}
    for part in sys.argv[1:] or parts:
        parts[part]()
    targets.finish()
