"""Host memory and time from 100,000 to 1,000,000 rows, and what refusing a huge file costs."""

import contextlib
import json
import math
import os
import time
from typing import NamedTuple

import mlxtune
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.data.workload import Workload
from mlxtune.device import system
from mlxtune.device.profile import back_end_profile
from mlxtune.model.files import ModelFiles
from mlxtune.plan.demand import demand_of
from tests import tiny

BATCH_SIZE = 50
FEW, MANY, MOST = 100, 100_000, 1_000_000
# How each file starts, and what it then repeats for 500 MB.
HUGE_FILES = {
    "long.jsonl": (b'{"text": "', b"a"),
    "wide.json": (b'[{"messages": [', b"0,"),
    "deep.jsonl": (b'{"messages": ', b"["),
    "long.csv": (b'text\n"', b"a\n"),
    "long.txt": (b"", b"a"),
    "large.yaml": (b"", b"a: [1]\n"),
}


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


def write_rows(path, count):
    with path.open("w") as file:
        for number in range(count):
            text = f"Row {number} has {'some ' * (number % 9)}words."
            print(json.dumps({"text": text}), file=file)
    return str(path)


def one_epoch(_scratch, cache, settings, count):
    """Tokenize every row and make it part of a batch. Return the processor time and the peak."""
    os.environ["MLXTUNE_CACHE"] = cache
    started = time.process_time()
    config = load_config(settings)
    data = load_splits(config, ModelFiles.find(config.model))
    workload = Workload(data, range(config.iters), span=1, share=lambda sizes: range(len(sizes)))
    demand_of(workload, config, back_end_profile().tile_cost)
    for done in range(count // BATCH_SIZE):
        data.train.batch(done)
    return Cost(time.process_time() - started, system.highest_process_bytes())


def seconds_to_first_step(scratch, cache, settings):
    os.environ["MLXTUNE_CACHE"] = cache
    times = [time.perf_counter()]

    def stop(_step):
        times.append(time.perf_counter())
        raise KeyboardInterrupt

    config = settings | {"adapter_path": str(scratch), "batch_size": 4, "iters": 10**6}
    with contextlib.suppress(KeyboardInterrupt):
        mlxtune.train(config, [on_step(stop)], quiet=True)
    return times[1] - times[0]


def check_growth(name, epochs):
    """Compare the `epochs` of each number of rows. That of the fewest is the fixed cost."""
    few, many, most = epochs[FEW], epochs[MANY], epochs[MOST]
    time_ratio = (most.seconds - few.seconds) / (many.seconds - few.seconds)
    targets.at_most(f"{name}: peak memory, 1M / 100k rows", most.peak_bytes / many.peak_bytes, 1.1)
    targets.figure(f"{name}: peak memory at 1M rows, MB", most.peak_bytes / 1e6)
    targets.figure(f"{name}: time, 1M / 100k rows", time_ratio)
    targets.figure(f"{name}: seconds for 1M rows", most.seconds)


def rows(scratch):
    model = tiny.save(scratch / "model", num_hidden_layers=1)
    cache = str(scratch / "cache")  # The processes share it, so the last finds it warm.
    cached, streamed, starts = {}, {}, {}
    for count in (FEW, MANY, MOST):
        data = write_rows(scratch / f"{count}.jsonl", count)
        config = {"model": model, "data": data, "batch_size": BATCH_SIZE, "val_batches": 0}
        cached[count] = in_own_process(one_epoch, cache, config, count)
        streamed[count] = in_own_process(one_epoch, cache, config | {"streaming": True}, count)
        starts[count] = in_own_process(seconds_to_first_step, cache, config)
    check_growth("cached", cached)
    check_growth("streamed", streamed)
    targets.at_most("warm cache: seconds that 1M rows add", starts[MOST] - starts[FEW], 2)


def refuse(scratch, model, name):
    """Return the seconds to refuse a huge file, and what that adds to the process's peak."""
    start, repeated = HUGE_FILES[name]
    path = scratch / name
    with path.open("wb") as file:
        file.write(start)
        for _ in range(500):
            file.write(repeated * (10**6 // len(repeated)))
    files = ModelFiles.find(model)
    files.tokenizer()
    before = system.highest_process_bytes()
    started = time.perf_counter()
    try:
        config = load_config(path if path.suffix == ".yaml" else {"data": str(path)})
        load_splits(config, files)
    except mlxtune.InputError as error:
        targets.note(str(error).removeprefix(f"{scratch}/"))
        return Cost(time.perf_counter() - started, system.highest_process_bytes() - before)
    return Cost(math.inf, math.inf)


def limits(scratch):
    model = tiny.save(scratch / "model", num_hidden_layers=1)
    for name in HUGE_FILES:
        cost = in_own_process(refuse, model, name)
        targets.at_most(f"{name}: seconds to refuse", cost.seconds, 5)
        targets.at_most(f"{name}: MB added to the peak", cost.peak_bytes / 1e6, 200)
