"""Real tokens a second on SmolLM2-135M against `mlx_lm.lora`, and what each saving contributes.

python -m benchmarks.speed [uniform] [wikisql] [glaive] [tools] [--no-ablation]
"""

import contextlib
import io
import random
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx_lm
import numpy as np
from mlx_lm import lora
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.datasets import load_dataset

import mlxtune
from benchmarks import flops, targets
from benchmarks.alone import alone
from benchmarks.models import save_smol
from benchmarks.workloads import WORKLOADS
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.device import backend
from mlxtune.engine import layout
from mlxtune.model.files import ModelFiles
from mlxtune.rows import Row
from tests import tiny

GPU_TILE_COST = 256


def theirs(scratch, config):
    """Seconds in mlx-lm's steps by its own clock, and their arithmetic."""
    model, tokenizer = mlx_lm.load(config["model"])
    settings = lora.CONFIG_DEFAULTS | config | {"train": True, "adapter_path": str(scratch)}
    arguments, rates = SimpleNamespace(**settings | {"steps_per_report": 1}), []
    callback = TrainingCallback()
    callback.on_train_loss_report = lambda info: rates.append(info["iterations_per_second"])
    with contextlib.redirect_stdout(io.StringIO()):
        rows = load_dataset(arguments, tokenizer)[0]
        lora.train_model(arguments, model, rows, [], callback)
    return sum(1 / rate for rate in rates), flops.so_far()


def ours(scratch, config, epochs=1, without=None):
    """The same for each epoch, with reading rows and watching memory. The first has any fill."""
    marks = []

    def mark():
        marks.append((time.perf_counter(), flops.so_far()))

    def note(event):
        if event.event == "step" and event.iter % config["iters"] == 0:
            mark()

    settings, patch = ABLATIONS[without]() if without else ({}, contextlib.nullcontext())
    settings |= {"adapter_path": str(scratch), "iters": epochs * config["iters"]}
    with patch:
        trainer = mlxtune.Trainer(
            config | settings | {"save_every": 10**6}, callbacks=[note], quiet=True
        )
        mark()
        trainer.fit()
    return np.diff(marks, axis=0)


def _padding():
    return {"group_by_length": False}, mock.patch.object(
        layout, "_groups", lambda w, _: sorted({0, len(w)})
    )


def _untrained():
    """They get a weight too small to matter."""
    read = Row.from_bytes

    def faint(*arguments):
        row = read(*arguments)
        row.examples[0].weights[1:] = np.maximum(row.examples[0].weights[1:], 1e-12)
        return row

    return {}, mock.patch.object(Row, "from_bytes", faint)


ABLATIONS = {
    "keeping activations": lambda: ({"grad_checkpoint": True}, contextlib.nullcontext()),
    "avoiding padding": _padding,
    "sharing a prefix": lambda: ({}, mock.patch.object(layout, "in_common", lambda *_: 0)),
    "skipping untrained positions": _untrained,
}


def stored(config, records, folder):
    tiny.write_jsonl(folder / "train.jsonl", records)
    config = config | {"data": str(folder)}
    return config, load_splits(load_config(config), ModelFiles.find(config["model"]))


def padding(name, data):
    """Over three epochs of all rows, without the help of a shared prefix."""
    count = 3 * len(data.train.feeds[0].rows) // data.train.size
    batches = [[row.examples[0].tokens for row in data.train.batch(done)] for done in range(count)]
    real = sum(len(row) - 1 for batch in batches for row in batch)
    for kind, cost in {"this device": backend.tile_cost(), "a GPU": GPU_TILE_COST}.items():
        positions = sum(layout.arrange(b, b, cost, share=False).positions for b in batches)
        targets.at_most(f"{name}: positions per real token, as on {kind}", positions / real, 1.1)


def compare(name, model, scratch, ablate):
    work = WORKLOADS[name](ModelFiles.find(model).tokenizer())
    config = {"model": model, "batch_size": 4, "val_batches": 0} | work.settings
    _, data = stored(config, work.records, scratch / f"all-{name}")
    padding(name, data)
    # A row that is cut before its answer has nothing to learn, and only mlx-lm would run it.
    lines = [int(row.origin.rpartition(":")[2]) for row in data.train.feeds[0].rows]
    records = [work.records[line - 1] for line in random.Random(0).sample(lines, work.sample)]
    config, data = stored(config, records, scratch / name)
    config["iters"] = work.sample // config["batch_size"]
    tokens = sum(row.length for row in data.train.feeds[0].rows)

    (peer, peer_flops), [(seconds, own_flops)] = alone(theirs, config), alone(ours, config)
    (first, _), (second, second_flops) = alone(ours, config, 2)
    targets.figure(f"{name}: tokens in a row", tokens / work.sample)
    targets.figure(f"{name}: tokens a second, mlx-lm", tokens / peer)
    targets.at_least(f"{name}: speed of a single epoch, ours / mlx-lm", peer / seconds, work.target)
    targets.figure(f"{name}: its arithmetic, mlx-lm / ours", peer_flops / own_flops)
    targets.figure(f"{name}: speed of the first of two epochs, with the fill", peer / first)
    targets.at_least(f"{name}: speed of the second", peer / second, max(1.25, work.target))
    targets.figure(f"{name}: its arithmetic, mlx-lm / ours", peer_flops / second_flops)
    if ablate:
        config, _ = stored(config, records[: work.ablated], scratch / f"few-{name}")
        config |= {"iters": work.ablated // config["batch_size"], "cache_frozen": False}
        [(_, least)] = alone(ours, config)
        for saving in ABLATIONS:
            [(_, more)] = alone(ours, config, 1, saving)
            targets.figure(f"{name}: arithmetic without {saving}", more / least)


def warm_up(model, scratch):
    """On the CPU, either trainer's first run ever has to call a C++ compiler."""
    config = {"model": model, "batch_size": 2, "iters": 1, "val_batches": 0}
    config, _ = stored(config, tiny.texts(2, 60, 60), scratch / "warm")
    alone(theirs, config), alone(ours, config)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        flops.count_in_new_processes(scratch)
        model = save_smol(scratch / "model")
        warm_up(model, scratch)
        for name in [a for a in sys.argv[1:] if a[0] != "-"] or WORKLOADS:
            compare(name, model, scratch, "--no-ablation" not in sys.argv)
    targets.finish()
