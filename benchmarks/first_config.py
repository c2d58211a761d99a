"""The config that `mlxtune init` writes, against `mlx_lm.lora`'s defaults on as many rows.

python -m benchmarks.first_config [identity] [wikisql]
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks import targets
from benchmarks.commands import run
from benchmarks.convergence import run_mlx_lm
from benchmarks.models import SMOL, save_smol
from benchmarks.public_data import public
from mlxtune.config import load_config
from mlxtune.data.cases import cases_at
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles
from tests import tiny

SETS = {"identity": (f"{SMOL}-Instruct", "sharegpt-identity.json"), "wikisql": (SMOL, "wikisql")}
ROLES = {"human": "user", "gpt": "assistant"}


def for_mlx_lm(config, folder):
    """Write the rows that we train on in a form that mlx-lm reads. Returns the iterations."""
    data = load_splits(config, ModelFiles.of(config))
    [rows] = data.train.sets
    records = [case.columns for case in cases_at([(rows, n) for n in range(len(rows))])]
    if "conversations" in records[0]:
        turns = (record["conversations"] for record in records)
        chats = ([{"role": ROLES[t["from"]], "content": t["value"]} for t in ts] for ts in turns)
        records = [{"messages": chat} for chat in chats]
    tiny.write_jsonl(folder / "train.jsonl", records)
    return data.with_iters(config).iters


def compare(name, scratch):
    model, data = save_smol(scratch / "model", SETS[name][0]), public(SETS[name][1])
    file, ours, theirs = scratch / "config.yaml", scratch / "ours", scratch / "theirs"
    run("init", "--model", model, "--data", data, "--adapter-path", ours, "--output", file)
    run("lora", "-c", file)
    iters = for_mlx_lm(load_config(file), scratch / "data")
    places = "--model", model, "--data", scratch / "data", "--adapter-path", theirs
    run_mlx_lm("lora", "--train", *places, "--iters", iters)
    results = json.loads(run("eval", ours, theirs, "--json", "--max-tokens", 64))["results"]
    for who, result in zip(("the base model", "init", "mlx-lm's defaults"), results, strict=True):
        targets.figure(f"{name}: held-out loss, {who}", result["loss"])
    margin = results[2]["against_first"]["loss"]["margin"]
    targets.figure(f"{name}: margin of the difference after {iters} iterations", margin)
    targets.at_most(f"{name}: init / mlx-lm's defaults", results[1]["loss"] / results[2]["loss"], 1)
    if name == "identity":
        print(answer := run("chat", ours, "--prompt", "What is your name?"), end="")
        targets.at_least("it tells its new name", "Vicuna" in answer, 1)


if __name__ == "__main__":
    for name in sys.argv[1:] or SETS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))
    targets.finish()
