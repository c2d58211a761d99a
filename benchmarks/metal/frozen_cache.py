"""The frozen cache: the speed that it gains, and the models that it fits into a small budget."""

from collections import Counter
from unittest import mock

import mlx.core as mx

import twin
from benchmarks.metal import dry_runs
from benchmarks.metal.dry_runs import LLAMA, rows_of
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import describe_plan
from mlxtune.device import system
from mlxtune.frozen.cache import FrozenCache
from mlxtune.model.streaming import StreamedWeights
from tests.runs import of_kind

BATCH_SIZE = 4
EPOCH_ITERS = 4


def two_epochs(scratch, name, tokens):
    """Return the model, the rows and the settings that both trainers get."""
    dry_runs.choose_mac()
    settings = {"batch_size": BATCH_SIZE, "max_seq_length": tokens + 1, "iters": 2 * EPOCH_ITERS}
    return dry_runs.save_model(scratch, name), rows_of(BATCH_SIZE * EPOCH_ITERS, tokens), settings


def second_epoch_seconds(iterations):
    return sum(iteration.seconds for iteration in iterations[EPOCH_ITERS:])


def their_seconds(scratch, name, tokens, tuning):
    """Return the seconds of mlx-lm's second epoch, with the further settings of `tuning`."""
    folder, rows, settings = two_epochs(scratch, name, tokens)
    return second_epoch_seconds(dry_runs.run_mlx_lm(scratch, folder, rows, settings | tuning))


def our_seconds(scratch, name, tokens):
    """Return the seconds of filling the cache, and of the second epoch."""
    folder, rows, settings = two_epochs(scratch, name, tokens)
    fill = FrozenCache.fill
    fill_seconds = []

    def timed_fill(*arguments):
        started = twin.clock()
        fill(*arguments)
        fill_seconds.append(twin.clock() - started)

    with mock.patch.object(FrozenCache, "fill", timed_fill):
        iterations, _ = dry_runs.run_mlxtune(scratch, settings | {"model": folder}, train_data=rows)
    return sum(fill_seconds), second_epoch_seconds(iterations)


def speed(_scratch):
    for name, target in {LLAMA: 1.4, "Qwen3-32B": 2.2}.items():
        for tokens in (128, 512, 2048):
            default = in_own_process(their_seconds, name, tokens, {})
            tuned = in_own_process(their_seconds, name, tokens, dry_runs.KEEP_BUFFER_CACHE)
            fill, ours = in_own_process(our_seconds, name, tokens)
            label = f"{name}, {BATCH_SIZE} x {tokens}: speed"
            later = f"{label} from the second epoch"
            targets.at_least(f"{later}, ours / mlx-lm", default / ours, target)
            targets.at_least(f"{later}, ours / tuned", tuned / ours, target)
            first = f"{label} of the first with its fill"
            targets.figure(f"{first}, ours / tuned", tuned / (fill + ours))


def within_budget(scratch, name, budget, gibibytes):
    """Return the process's peak, the plan, and the blocks read in each stage of the run."""
    dry_runs.choose_mac(gibibytes=gibibytes, lag_seconds=5)
    folder = dry_runs.save_model(scratch, name)
    synchronize = mx.synchronize
    need = StreamedWeights.need
    peaks = []
    blocks_read = Counter()
    stage = "fill"

    def noting_peak(*stream):
        # The footprint lags, so it tells the highest since the last wait.
        peaks.append(system.process_bytes())
        synchronize(*stream)

    def noting_read(loader, block, *following):
        if block is not None:
            blocks_read[stage] += 1
        need(loader, block, *following)

    def note_start(event):
        nonlocal stage
        if event.event == "start":
            stage = "training"

    config = {"model": folder, "memory_budget": budget, "iters": 2, "val_batches": 1}
    rows = rows_of(3 * BATCH_SIZE, 2047)
    with (
        mock.patch.object(mx, "synchronize", noting_peak),
        mock.patch.object(StreamedWeights, "need", noting_read),
    ):
        _, events = dry_runs.run_mlxtune(
            scratch,
            config,
            [note_start],
            train_data=rows[BATCH_SIZE:],
            valid_data=rows[:BATCH_SIZE],
        )
    assert stage == "training", "The run never said that it had started."
    [plan] = of_kind(events, "plan")
    return max(peaks), plan, blocks_read


def memory(_scratch):
    for name, budget, gibibytes in (("Llama 3 70B", 11.4e9, 16), (LLAMA, 4e9, 8)):
        peak, plan, read = in_own_process(within_budget, name, int(budget), gibibytes)
        targets.note(f"{name}: {describe_plan(plan)}")
        targets.at_most(f"{name}: the process's peak in GB", peak / 1e9, budget / 1e9)
        targets.at_least(f"{name}: blocks read for the fill", read["fill"], plan.cached_blocks or 1)
        targets.at_most(f"{name}: blocks read in steps and validations", read["training"], 0)
