"""Host memory and time from 100,000 to 1,000,000 rows, and what refusing a huge file costs.

python -m benchmarks.data_scale [rows] [limits]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.data.workload import Workload
from mlxtune.device import system
from mlxtune.model.files import ModelFiles
from mlxtune.plan.demand import demand_of
from tests import tiny

BATCH = 50


def one_epoch(_, cache, config, count):
    """Every row is tokenized and made into a batch. Returns the peak and the processor time."""
    os.environ["MLXTUNE_CACHE"] = cache
    started = time.process_time()
    config = load_config(config)
    data = load_splits(config, ModelFiles.find(config.model))
    demand_of(Workload(data, range(config.iters), 1, lambda sizes: range(len(sizes))), config)
    for done in range(count // BATCH):
        data.train.batch(done)
    return system.highest_process_bytes(), time.process_time() - started


def time_to_first_step(scratch, cache, config):
    os.environ["MLXTUNE_CACHE"] = cache
    started, times = time.perf_counter(), []

    def note(event):
        if event.event == "step":
            times.append(time.perf_counter())
            raise KeyboardInterrupt

    config = config | {"adapter_path": str(scratch), "batch_size": 4, "iters": 10**6}
    try:
        mlxtune.train(config, [note], quiet=True)
    except KeyboardInterrupt:
        return times[0] - started


def rows(scratch, model):
    found, cache = {}, str(scratch / "cache")  # The processes share it, so the last finds it warm.
    for count in (100, 100_000, 1_000_000):
        path = scratch / f"{count}.jsonl"
        with path.open("w") as file:
            for n in range(count):
                print(json.dumps({"text": f"Row {n} has {'some ' * (n % 9)}words."}), file=file)
        config = {"model": model, "data": str(path), "batch_size": BATCH, "val_batches": 0}
        for streaming in (False, True):
            settings = config | {"streaming": streaming}
            found[count, streaming] = alone(one_epoch, cache, settings, count)
        found[count] = alone(time_to_first_step, cache, config)
    for streaming, name in ((False, "cached"), (True, "streamed")):
        small, large = found[100_000, streaming], found[1_000_000, streaming]
        fixed = found[100, streaming][1]
        targets.at_most(f"{name}: peak memory, 1M / 100k rows", large[0] / small[0], 1.1)
        targets.figure(f"{name}: peak memory at 1M rows, MB", large[0] / 1e6)
        targets.figure(f"{name}: time, 1M / 100k rows", (large[1] - fixed) / (small[1] - fixed))
        targets.figure(f"{name}: seconds for 1M rows", large[1])
    targets.at_most("warm cache: seconds that 1M rows add", found[1_000_000] - found[100], 2)


def refuse(scratch, model, name, start, repeated):
    """Seconds to refuse a 500 MB file, and what that adds to the process's peak."""
    path = scratch / name
    with path.open("wb") as file:
        file.write(start)
        file.writelines(repeated * (10**6 // len(repeated)) for _ in range(500))
    files = ModelFiles.find(model)
    files.tokenizer()
    before, started = system.highest_process_bytes(), time.perf_counter()
    try:
        config = load_config(path if name.endswith("yaml") else {"data": str(path)})
        load_splits(config, files)
    except mlxtune.InputError as error:
        print(str(error).removeprefix(f"{scratch}/"))
        return time.perf_counter() - started, system.highest_process_bytes() - before
    return float("inf"), float("inf")


def limits(_, model):
    for case in (
        ("long.jsonl", b'{"text": "', b"a"),
        ("wide.json", b'[{"messages": [', b"0,"),
        ("deep.jsonl", b'{"messages": ', b"["),
        ("long.csv", b'text\n"', b"a\n"),
        ("long.txt", b"", b"a"),
        ("large.yaml", b"", b"a: [1]\n"),
    ):
        seconds, added_bytes = alone(refuse, model, *case)
        targets.at_most(f"{case[0]}: seconds to refuse", seconds, 5)
        targets.at_most(f"{case[0]}: MB added to the peak", added_bytes / 1e6, 200)


if __name__ == "__main__":
    parts = {"rows": rows, "limits": limits}
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or parts:
            parts[part](Path(folder), tiny.save(Path(folder, part), num_hidden_layers=1))
    targets.finish()
