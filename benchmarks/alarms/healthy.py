"""Whether healthy runs are left alone, as they ran and when replayed with harmless patterns."""

import itertools
import random

import mlx.optimizers as optim
from mlx_lm.tuner import datasets, trainer

import mlxtune
from benchmarks.alarms import replay
from benchmarks.alarms.tiny_runs import train_for_alarms
from benchmarks.support import targets
from benchmarks.support.mlx_lm_peer import load_with_adapters, silenced
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step
from mlxtune.device import meter, system
from tests import faults, tiny
from tests.runs import of_kind


def late_long_rows(scratch, iters):
    settings = {"iters": iters, "steps_per_eval": 97, "save_every": 50}
    rows = tiny.texts(iters - 5) + tiny.texts(5, 800, 1500)
    return train_for_alarms(scratch, settings, train_data=rows, valid_data=tiny.texts(4, 10, 200))


def sorted_upward(scratch, iters):
    sampler = faults.Sampler(tiny.texts(1, 10, 10), lambda: None)

    def lengthen(step):
        length = 10 + 290 * (step.iter - 1) // iters
        sampler.rows = [{"text": "a" * length}]

    return train_for_alarms(scratch, {"iters": iters}, [on_step(lengthen)], train_data=sampler)


def accumulating(scratch, iters):
    settings = {
        "iters": iters,
        "grad_accumulation_steps": 16,
        "grad_checkpoint": True,
        "tile_tokens": 32,
        "lora_parameters": {"dropout": 0.1},
    }
    return train_for_alarms(scratch, settings, train_data=tiny.texts(500), valid_data=tiny.texts(4))


def noisy_readings(scratch, iters):
    rng = random.Random(0)
    active_bytes = meter.active_bytes
    process_bytes = system.process_bytes
    meter.active_bytes = lambda: active_bytes() + replay.PAGE_BYTES * rng.randrange(4)
    system.process_bytes = lambda: process_bytes() + replay.PAGE_BYTES * rng.randrange(64)
    return late_long_rows(scratch, iters)


ITERS_OF_RUN = {late_long_rows: 8000, sorted_upward: 4000, accumulating: 8000, noisy_readings: 8000}


def recorded(scratch, run, iters):
    """Return the alarms of a run, and the readings that its detector took."""
    readings = replay.record()
    return run(scratch, iters), readings


def first_epoch_of_mlx_lm(scratch, iters):
    """Return the alarms that stand. mlx-lm keeps rows as it tokenizes them, so it really grows."""
    folder = tiny.save(scratch / "model", num_hidden_layers=1)
    model, tokenizer = load_with_adapters(folder, 1, {"rank": 2, "scale": 1, "dropout": 0})
    data = datasets.CacheDataset(datasets.TextDataset(tiny.texts(4 * iters, 30, 60), tokenizer))
    settings = trainer.TrainingArgs(iters=iters, adapter_file=scratch / "a", steps_per_save=iters)
    watch = mlxtune.MemoryWatch()
    with silenced():
        trainer.train(model, optim.Adam(1e-5), data, args=settings, training_callback=watch)
    return watch.alarms


def main(_scratch):
    replayed = raised = standing = 0
    for run, iters in ITERS_OF_RUN.items():
        alarms, readings = in_own_process(recorded, run, iters)
        targets.at_most(f"{run.__name__}, {iters:,} iterations: alarms", len(alarms), 0)
        for alarm in alarms:
            targets.note(alarm.message)
        variants = itertools.product(replay.PATTERNS, (False, True))
        for number, (pattern, lags) in enumerate(variants):
            events, left = replay.replay(readings, pattern, lags, seed=replayed + number)
            replayed += iters
            raised += len(of_kind(events, "alarm"))
            standing += len(left)
            for alarm in left:
                targets.note(f"{pattern}: {alarm.message}")
    alarms = in_own_process(first_epoch_of_mlx_lm, 4000)
    targets.at_most("mlx-lm's first epoch, 4,000 iterations: alarms that stand", len(alarms), 0)
    targets.figure("replays: alarms that were raised", raised)
    targets.at_most(f"replays of {replayed:,} iterations: alarms that stand", standing, 0)
