"""The config that `mlxtune init` writes, against `mlx_lm.lora`'s defaults on as many rows.

python -m benchmarks.first_config [name] [alpaca] [wikisql]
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
from mlxtune.data.encode.forms import read_content
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles
from tests import tiny
from tests.runs import metrics

SETS = {"alpaca": (f"{SMOL}-Instruct", "alpaca-identity.json"), "wikisql": (SMOL, "wikisql")}


def for_mlx_lm(config, folder):
    """Write the rows that we train on in a form that mlx-lm reads. Returns the iterations."""
    data = load_splits(config, ModelFiles.of(config))
    [rows] = data.train.sets
    cases = cases_at([(rows, n) for n in range(len(rows))])
    contents = (read_content(case.columns, config.features, True) for case in cases)
    records = [{"messages": c.messages} if c.messages else {"text": c.text} for c in contents]
    tiny.write_jsonl(folder / "train.jsonl", records)
    return data.completed(config).iters


def first_rows(data, folder):
    """A small set, on which several epochs at a high rate could overfit."""
    folder.mkdir()
    for name, count in {"train.jsonl": 100, "valid.jsonl": 40}.items():
        (folder / name).write_bytes(b"".join((data / name).read_bytes().splitlines(True)[:count]))
    return folder


def compare(name, scratch):
    model, data = save_smol(scratch / "model", SETS[name][0]), public(SETS[name][1])
    data = first_rows(data, scratch / "few") if data.is_dir() else data
    file, ours, theirs = scratch / "config.yaml", scratch / "ours", scratch / "theirs"
    run("init", "--model", model, "--data", data, "--adapter-path", ours, "--output", file)
    run("lora", "-c", file)
    iters = for_mlx_lm(load_config(file), scratch / "data")
    places = "--model", model, "--data", scratch / "data", "--adapter-path", theirs
    run_mlx_lm("lora", "--train", *places, "--iters", iters)
    results = json.loads(run("eval", ours, theirs, "--json", "--max-tokens", 1))["results"]
    for who, result in zip(("the base model", "init", "mlx-lm's defaults"), results, strict=True):
        targets.figure(f"{name}: held-out loss, {who}", result["loss"])
    best = min(event["loss"] for event in metrics(ours, "validation"))
    targets.figure(f"{name}: held-out loss, init's best save", best)
    margin = results[2]["against_first"]["loss"]["margin"]
    targets.figure(f"{name}: margin of the difference after {iters} iterations", margin)
    targets.at_most(f"{name}: init / mlx-lm's defaults", results[1]["loss"] / results[2]["loss"], 1)


def new_name(scratch):
    """FastChat's identity chats, with no setting edited."""
    given = "--model", f"{SMOL}-Instruct", "--data", public("sharegpt-identity.json")
    run("init", *given, "--adapter-path", scratch / "run", "--output", scratch / "config.yaml")
    run("lora", "-c", scratch / "config.yaml")
    print(run("eval", scratch / "run"))
    print(answer := run("chat", scratch / "run", "--prompt", "What is your name?"), end="")
    targets.at_least("it tells its new name", "Vicuna" in answer, 1)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["name", *SETS]:
        with tempfile.TemporaryDirectory() as scratch:
            new_name(Path(scratch)) if name == "name" else compare(name, Path(scratch))
    targets.finish()
