"""Train SmolLM2-135M with both trainers, score both adapters alike, and swap them.

python -m benchmarks.convergence [SEED ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import yaml

import mlxtune
from benchmarks import targets
from benchmarks.models import save_smol
from benchmarks.public_data import public

SETTINGS = {"batch_size": 4, "num_layers": 16, "learning_rate": 1e-4, "iters": 30, "train": True}


def run_mlx_lm(command, *arguments):
    """One of mlx-lm's commands, with the BLAS that we use."""
    code = "import mlxtune, runpy; runpy.run_module('mlx_lm', run_name='__main__')"
    line = [sys.executable, "-c", code, command, *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def score(model, adapter_path, records):
    """The loss per real token, one row at a time, with no code of either trainer."""
    model, tokenizer = mlx_lm.load(model, adapter_path=adapter_path)
    total = count = 0
    for record in records:
        tokens = mx.array([[*tokenizer.encode(record["text"]), tokenizer.eos_token_id]])
        total += float(nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).sum())
        count += tokens.size - 1
    return total / count


def compare(model, data, valid, seed, scratch):
    ours, theirs = scratch / f"ours-{seed}", scratch / f"theirs-{seed}"
    config = SETTINGS | {"model": model, "data": data, "seed": seed, "val_batches": 1}
    mlxtune.train(config | {"adapter_path": str(ours)}, quiet=True)
    (scratch / "run.yaml").write_text(yaml.safe_dump(config | {"adapter_path": str(theirs)}))
    run_mlx_lm("lora", "-c", scratch / "run.yaml")
    losses = score(model, ours, valid), score(model, theirs, valid)
    targets.figure(f"seed {seed}: validation loss, ours", losses[0])
    targets.figure(f"seed {seed}: validation loss, mlx-lm", losses[1])
    return losses


def swap(model, data, few, ours, theirs, scratch):
    options = ("--model", model, "--adapter-path", ours)
    prompt = few[0]["text"].rpartition("A:")[0] + "A:"
    print(run_mlx_lm("generate", *options, "--prompt", prompt, "--max-tokens", 30))
    run_mlx_lm("fuse", *options, "--save-path", scratch / "fused")
    fused = score(str(scratch / "fused"), None, few) / score(model, ours, few)
    targets.at_most("our adapter, fused by mlx-lm: change of loss", abs(fused - 1), 1e-3)

    events = []
    config = SETTINGS | {"model": model, "data": data, "adapter_path": str(scratch / "resumed")}
    config |= {"iters": 1, "resume_adapter_file": str(theirs / "adapters.safetensors")}
    mlxtune.train(config, [events.append], valid_data=few, quiet=True)
    resumed = next(e.loss for e in events if e.event == "validation") / score(model, theirs, few)
    targets.at_most("mlx-lm's adapter, resumed by us: change of loss", abs(resumed - 1), 1e-3)


def main(data, seeds, scratch):
    model = save_smol(scratch / "model")
    lines = (Path(data) / "valid.jsonl").read_text("utf-8").splitlines()
    valid = [json.loads(line) for line in lines]
    targets.figure("validation loss, untrained", score(model, None, valid))
    ours, theirs = zip(*(compare(model, data, valid, seed, scratch) for seed in seeds), strict=True)
    targets.at_most("mean loss, ours / mlx-lm", statistics.mean(ours) / statistics.mean(theirs), 1)
    adapters = scratch / f"ours-{seeds[0]}", scratch / f"theirs-{seeds[0]}"
    swap(model, data, valid[:4], *adapters, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(
            str(public("wikisql")), [int(seed) for seed in sys.argv[1:]] or [0, 1, 2], Path(scratch)
        )
    targets.finish()
