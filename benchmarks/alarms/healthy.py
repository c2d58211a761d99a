"""How soon real leaks are named, whether healthy runs are left alone, and what watching costs.

python -m benchmarks.alarm [faults] [healthy] [cost]
"""

import contextlib
import io
import itertools
import random
import re
import resource
import statistics
import sys
import time

import mlx.optimizers as optim
import mlx_lm
from mlx_lm.tuner import datasets, trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxtune
from benchmarks import replay, targets
from benchmarks.alone import alone
from mlxtune.config import load_config
from mlxtune.device import meter, system
from mlxtune.leaks.detector import AUDIT_EVERY, LeakDetector
from mlxtune.plan.guard import Guard
from mlxtune.session.preview import preview
from tests import faults, tiny

PAGE = 16384


def run(scratch, settings, callbacks=(), **data):
    """The alarms of a run on a tiny model, and the growth of the floor at each iteration."""
    alarms, floors = [], {}

    def note(event):
        if event.event == "alarm":
            alarms.append(event)
        elif event.event == "step" and event.iter < 500:
            floors[event.iter] = event.active_bytes

    model = tiny.save(scratch / "model", num_hidden_layers=1)
    config = {"model": model, "adapter_path": str(scratch / "run"), "batch_size": 1} | settings
    mlxtune.train(config, [note, *callbacks], quiet=True, **data)
    return alarms, floors


def with_fault(scratch, name):
    fault = faults.FAULTS[name]
    settings = {"iters": fault.start + 250, "steps_per_eval": faults.STEPS_PER_EVAL}
    return run(scratch, settings, **fault.arguments())


def injected_faults():
    for name, fault in faults.FAULTS.items():
        alarms, floors = alone(with_fault, name)
        right = [a for a in alarms[:1] if a.cause == fault.cause]
        print(*(f"{name}, in {alarm.phase}: {alarm.holder}" for alarm in alarms), sep="\n")
        named = [a for a in right if re.search(fault.holder, a.holder or "")]
        targets.at_least(f"{name}: named as {fault.cause}, with its holder", len(named), 1)
        for alarm in right:
            rate = fault.rate or (floors[alarm.iter + 1] - floors[1]) / alarm.iter
            targets.at_most(f"{name}: delay", alarm.iter - fault.start, fault.within)
            targets.at_most(f"{name}: error of the rate", abs(alarm.bytes_per_iter / rate - 1), 0.2)


def late_long_rows(scratch, iters):
    rows = tiny.texts(iters - 5) + tiny.texts(5, 800, 1500)
    settings = {"iters": iters, "steps_per_eval": 97, "save_every": 50}
    return run(scratch, settings, train_data=rows, valid_data=tiny.texts(4, 10, 200))[0]


def sorted_upward(scratch, iters):
    sampler = faults.Sampler(tiny.texts(1, 10, 10), lambda: None)
    lengths = (10 + 290 * done // iters for done in itertools.count())

    def lengthen(event):
        if event.event == "step":
            sampler.rows = [{"text": "a" * next(lengths)}]

    return run(scratch, {"iters": iters}, [lengthen], train_data=sampler)[0]


def accumulating(scratch, iters):
    settings = {"iters": iters, "grad_accumulation_steps": 16, "grad_checkpoint": True}
    settings |= {"tile_tokens": 32, "lora_parameters": {"dropout": 0.1}}
    return run(scratch, settings, train_data=tiny.texts(500), valid_data=tiny.texts(4))[0]


def noisy_readings(scratch, iters):
    rng, active, process = random.Random(0), meter.active_bytes, system.process_bytes
    meter.active_bytes = lambda: active() + PAGE * rng.randrange(4)
    system.process_bytes = lambda: process() + PAGE * rng.randrange(64)
    return late_long_rows(scratch, iters)


def first_epoch_of_mlx_lm(scratch, iters):
    """mlx-lm tokenizes rows as they come and keeps them, so its process really grows."""
    model, tokenizer = mlx_lm.load(tiny.save(scratch / "model", num_hidden_layers=1))
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1, "dropout": 0})
    data = datasets.CacheDataset(datasets.TextDataset(tiny.texts(4 * iters, 30, 60), tokenizer))
    settings = trainer.TrainingArgs(iters=iters, adapter_file=scratch / "a", steps_per_save=iters)
    watch = mlxtune.MemoryWatch()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(model, optim.Adam(1e-5), data, args=settings, training_callback=watch)
    return watch.alarms


def recording(scratch, healthy, iters):
    """The alarms of a healthy run, and MLX's floor and the host as its watcher read them."""
    readings, observe = [], LeakDetector.observe

    def record(watcher, *arguments):
        news = observe(watcher, *arguments)
        readings.append([memory.recent[-1].bytes for memory in watcher._memories])
        return news

    LeakDetector.observe = record
    return healthy(scratch, iters), readings


def healthy_runs():
    runs = {late_long_rows: 8000, sorted_upward: 4000, accumulating: 8000, noisy_readings: 8000}
    replayed = raised = standing = 0
    for healthy, iters in runs.items():
        alarms, readings = alone(recording, healthy, iters)
        targets.at_most(f"{healthy.__name__}, {iters:,} iterations: alarms", len(alarms), 0)
        print(*(alarm.message + "\n" for alarm in alarms), end="")
        for seed, (pattern, lags) in enumerate(itertools.product(replay.PATTERNS, (False, True))):
            news, left = replay.replay(readings, pattern, lags, replayed + seed)
            raised += sum(event.event == "alarm" for event in news)
            replayed, standing = replayed + iters, standing + len(left)
            print(*(f"{pattern}: {alarm.message}\n" for alarm in left), end="")
    alarms = alone(first_epoch_of_mlx_lm, 4000)
    targets.at_most("mlx-lm's first epoch, 4,000 iterations: alarms that stand", len(alarms), 0)
    targets.figure("replays: alarms that were raised", raised)
    targets.at_most(f"replays of {replayed:,} iterations: alarms that stand", standing, 0)


def cost_on_smol(scratch, budget):
    """Time in the readings and the guard, and for faulting in the pages that audits give back."""
    spent, depth, steps, plans = [0.0], [0], [], []

    def timed(function):
        def call(*arguments, **options):
            started = time.perf_counter()
            depth[0] += 1
            result = function(*arguments, **options)
            depth[0] -= 1
            spent[0] += (time.perf_counter() - started) * (not depth[0])
            return result

        return call

    def note(event):
        if event.event == "plan":
            plans.append(event)
        elif event.event == "step":
            kernel = resource.getrusage(resource.RUSAGE_SELF).ru_stime
            steps.append((time.perf_counter(), spent[0], kernel))

    meter.read, meter.active_bytes = timed(meter.read), timed(meter.active_bytes)
    Guard.observe, Guard.make_room = timed(Guard.observe), timed(Guard.make_room)
    config = load_config("configs/function-calling.yaml").model_dump(exclude_unset=True)
    config |= {"adapter_path": str(scratch), "iters": 1 + 4 * AUDIT_EVERY, "val_batches": 0}
    mlxtune.train(config | {"memory_budget": budget}, [note], quiet=True)
    each = [[b - a for a, b in zip(x, y, strict=True)] for x, y in itertools.pairwise(steps)]
    seconds, watching, kernel = zip(*each, strict=True)
    # An audited iteration and its successor pay the kernel for that.
    calm = statistics.mean(k for i, k in enumerate(kernel, 2) if i % AUDIT_EVERY > 1)
    faulting = max(0, sum(kernel) - calm * len(kernel))
    return sum(watching) / sum(seconds), faulting / sum(seconds), plans


def tightest_budget(_):
    """2% above what the function-calling example's fastest plan needs with the least cache."""
    config = load_config("configs/function-calling.yaml", {"clear_cache_threshold": "8MiB"})
    return int(1.02 * preview(config).process_bytes)


def cost():
    for name, budget in (("with room to spare", None), ("near the budget", alone(tightest_budget))):
        watching, faulting, plans = alone(cost_on_smol, budget)
        targets.figure(f"{name}: share of the time in readings and the guard", watching)
        targets.figure(f"{name}: share of the time in extra page faults", faulting)
        targets.at_most(f"{name}: watching, as a share of the time", watching + faulting, 0.01)
        targets.at_most(f"{name}: plans", len(plans), 1)


if __name__ == "__main__":
    parts = {"faults": injected_faults, "healthy": healthy_runs, "cost": cost}
    for part in sys.argv[1:] or parts:
        parts[part]()
    targets.finish()
