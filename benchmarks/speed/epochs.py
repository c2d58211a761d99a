"""Real tokens a second on SmolLM2-135M against `mlx_lm.lora`, and what each saving contributes."""

import contextlib
import itertools
import random
import time
from typing import NamedTuple
from unittest import mock

import mlx_lm
import numpy as np
from mlx_lm import lora
from mlx_lm.tuner.datasets import load_dataset

import mlxtune
from benchmarks.speed.workloads import WORKLOADS
from benchmarks.support import flops, targets
from benchmarks.support.mlx_lm_peer import Reports, lora_arguments, silenced
from benchmarks.support.models import save_smol
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.device.profile import back_end_profile
from mlxtune.engine import layout
from mlxtune.model.files import ModelFiles
from mlxtune.rows import Row
from tests import tiny

GPU_TILE_COST = 256


class Cost(NamedTuple):
    seconds: float
    flops: float


def their_epoch(scratch, config):
    """Return the cost of mlx-lm's steps, by its own clock."""
    model, tokenizer = mlx_lm.load(config["model"])
    settings = {"train": True, "adapter_path": str(scratch), "steps_per_report": 1}
    arguments = lora_arguments(config | settings)
    reports = Reports()
    with silenced():
        rows = load_dataset(arguments, tokenizer)[0]
        lora.train_model(arguments, model, rows, [], reports)
    seconds = sum(1 / report["iterations_per_second"] for report in reports.all)
    return Cost(seconds, flops.so_far())


def our_epochs(scratch, config, epochs=1):
    """Return each epoch's cost, with reading rows, watching memory and filling the frozen cache."""
    totals = []

    def note_total():
        totals.append(Cost(time.perf_counter(), flops.so_far()))

    def note_end_of_epoch(step):
        if step.iter % config["iters"] == 0:
            note_total()

    run = {"adapter_path": str(scratch), "iters": epochs * config["iters"], "save_every": 10**6}
    trainer = mlxtune.Trainer(config | run, callbacks=[on_step(note_end_of_epoch)], quiet=True)
    note_total()
    trainer.fit()
    return [
        Cost(end.seconds - start.seconds, end.flops - start.flops)
        for start, end in itertools.pairwise(totals)
    ]


def config_for(model, records, folder, settings):
    """Write the records, and return a config for one epoch of them."""
    tiny.write_jsonl(folder / "train.jsonl", records)
    config = {"model": model, "data": str(folder), "batch_size": 4, "val_batches": 0} | settings
    return config | {"iters": len(records) // config["batch_size"]}


def training_set(config):
    return load_splits(load_config(config), ModelFiles.find(config["model"])).train


def sample_records(work, training):
    """Draw the rows to time from those that mlxtune keeps.

    A row that is cut before its answer has nothing to learn, and only mlx-lm would run it.
    """
    lines = [int(row.origin.rpartition(":")[2]) for row in training.feeds[0].rows]
    return [work.records[line - 1] for line in random.Random(0).sample(lines, work.timed_rows)]


def check_padding(name, training):
    """Count the positions in three epochs of all rows, without the help of a shared prefix."""
    iters = 3 * len(training.feeds[0].rows) // training.size
    batches = [[row.examples[0].tokens for row in training.batch(done)] for done in range(iters)]
    real = sum(len(row) - 1 for batch in batches for row in batch)
    tile_costs = {"this device": back_end_profile().tile_cost, "a GPU": GPU_TILE_COST}
    for device, tile_cost in tile_costs.items():
        # Any weights that are not zero will do, so the tokens stand in for them.
        layouts = [layout.arrange(batch, batch, tile_cost, share=False) for batch in batches]
        positions = sum(arranged.positions for arranged in layouts)
        targets.at_most(f"{name}: positions per real token, as on {device}", positions / real, 1.1)


def compare(scratch, model, name):
    work = WORKLOADS[name](ModelFiles.find(model))
    all_rows = training_set(config_for(model, work.records, scratch / "all", work.settings))
    check_padding(name, all_rows)
    config = config_for(model, sample_records(work, all_rows), scratch / "timed", work.settings)
    tokens = sum(row.length for row in training_set(config).feeds[0].rows)

    peer = in_own_process(their_epoch, config)
    [single] = in_own_process(our_epochs, config)
    first, second = in_own_process(our_epochs, config, 2)

    targets.figure(f"{name}: tokens in a row", tokens / work.timed_rows)
    targets.figure(f"{name}: tokens a second, mlx-lm", tokens / peer.seconds)
    speed = f"{name}: speed, ours / mlx-lm"
    arithmetic = f"{name}: arithmetic, mlx-lm / ours"
    targets.at_least(f"{speed}, a single epoch", peer.seconds / single.seconds, work.target)
    targets.figure(f"{arithmetic}, a single epoch", peer.flops / single.flops)
    targets.figure(f"{speed}, the first of two, with the fill", peer.seconds / first.seconds)
    targets.at_least(f"{speed}, the second", peer.seconds / second.seconds, max(1.25, work.target))
    targets.figure(f"{arithmetic}, the second", peer.flops / second.flops)


def main(scratch, *names):
    flops.count_in_new_processes(scratch)
    model = save_smol(scratch / "model")
    # On the CPU, either trainer's first run ever has to call a C++ compiler.
    warm_up = config_for(model, tiny.texts(2, 60, 60), scratch / "warm", {"batch_size": 2})
    in_own_process(their_epoch, warm_up)
    in_own_process(our_epochs, warm_up)
    for name in names or WORKLOADS:
        compare(scratch / name, model, name)


# Each of these turns one saving off while it is open, and yields the settings that go with that.


@contextlib.contextmanager
def recomputing():
    yield {"grad_checkpoint": True}


@contextlib.contextmanager
def padding_to_the_longest():
    def one_rectangle(widths, _tile_cost):
        return sorted({0, len(widths)})

    with mock.patch.object(layout, "_cheapest_edges", one_rectangle):
        yield {"group_by_length": False}


@contextlib.contextmanager
def repeating_prefixes():
    with mock.patch.object(layout, "in_common", lambda *_: 0):
        yield {}


@contextlib.contextmanager
def training_every_position():
    """Give the untrained positions a weight that is too small to matter."""
    read = Row.from_bytes

    def read_with_faint_weights(*arguments):
        row = read(*arguments)
        weights = row.examples[0].weights
        weights[1:] = np.maximum(weights[1:], 1e-12)
        return row

    with mock.patch.object(Row, "from_bytes", read_with_faint_weights):
        yield {}


WITHOUT_SAVING = {
    "keeping activations": recomputing,
    "avoiding padding": padding_to_the_longest,
    "sharing a prefix": repeating_prefixes,
    "skipping untrained positions": training_every_position,
}


def epoch_without(scratch, config, saving):
    with WITHOUT_SAVING[saving]() as settings:
        return our_epochs(scratch, config | settings)[0]


def savings(scratch, *names):
    flops.count_in_new_processes(scratch)
    model = save_smol(scratch / "model")
    for name in names or WORKLOADS:
        work = WORKLOADS[name](ModelFiles.find(model))
        settings = work.settings | {"cache_frozen": False}
        all_rows = training_set(config_for(model, work.records, scratch / name / "all", settings))
        records = sample_records(work, all_rows)[: work.counted_rows]
        config = config_for(model, records, scratch / name / "counted", settings)
        [with_all] = in_own_process(our_epochs, config)
        for saving in WITHOUT_SAVING:
            without = in_own_process(epoch_without, config, saving)
            targets.figure(f"{name}: arithmetic without {saving}", without.flops / with_all.flops)
