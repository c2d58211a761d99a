"""What the config that `mlxtune init` writes achieves, with no setting edited."""

from benchmarks.support import targets
from benchmarks.support.datasets import public_data, wikisql_rows
from benchmarks.support.models import SMOL, SMOL_INSTRUCT, save_smol
from benchmarks.support.processes import mlx_lm_command, mlxtune_command, mlxtune_eval
from mlxtune.config import load_config
from mlxtune.data.cases import cases_at
from mlxtune.data.encode.forms import read_content
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles
from tests import tiny
from tests.runs import metrics


def alpaca(scratch):
    return save_smol(scratch / "model", SMOL_INSTRUCT), public_data("alpaca-identity.json")


def wikisql(scratch):
    """Take so few rows that several epochs at a high rate could overfit."""
    tiny.write_jsonl(scratch / "few" / "train.jsonl", wikisql_rows("train")[:100])
    tiny.write_jsonl(scratch / "few" / "valid.jsonl", wikisql_rows("valid")[:40])
    return save_smol(scratch / "model", SMOL), scratch / "few"


SETS = {"alpaca": alpaca, "wikisql": wikisql}  # Each returns a model and its data.


def init_and_train(model, data, run):
    """Train into the folder `run`, and return the config's file."""
    file = run.with_suffix(".yaml")
    given = ["--model", model, "--data", data, "--adapter-path", run]
    mlxtune_command("init", *given, "--output", file)
    mlxtune_command("lora", "-c", file)
    return file


def write_for_mlx_lm(config, folder):
    """Write the rows that we train on in a form that mlx-lm reads. Return our iterations."""
    data = load_splits(config, ModelFiles.of(config))
    [rows] = data.train.sets
    records = []
    for case in cases_at([(rows, index) for index in range(len(rows))]):
        content = read_content(case.columns, config.features, data.encoder.format, prefer_chat=True)
        if content.messages:
            records.append({"messages": content.messages})
        else:
            records.append({"text": content.text})
    tiny.write_jsonl(folder / "train.jsonl", records)
    return data.completed(config).iters


def compare(scratch, name):
    model, data = SETS[name](scratch)
    our_run = scratch / "ours"
    their_run = scratch / "theirs"
    config = load_config(init_and_train(model, data, our_run))
    iters = write_for_mlx_lm(config, scratch / "data")
    given = ["--model", model, "--data", scratch / "data", "--adapter-path", their_run]
    mlx_lm_command("lora", "--train", *given, "--iters", iters)

    base, ours, theirs = mlxtune_eval(our_run, their_run, "--max-tokens", 1)["results"]
    best_loss = min(event["loss"] for event in metrics(our_run, "validation"))
    margin = theirs["against_first"]["loss"]["margin"]
    targets.figure(f"{name}: held-out loss, the base model", base["loss"])
    targets.figure(f"{name}: held-out loss, init", ours["loss"])
    targets.figure(f"{name}: held-out loss, mlx-lm's defaults", theirs["loss"])
    targets.figure(f"{name}: held-out loss, init's best save", best_loss)
    targets.figure(f"{name}: margin of the difference after {iters} iterations", margin)
    targets.at_most(f"{name}: init / mlx-lm's defaults", ours["loss"] / theirs["loss"], 1)


def main(scratch, *names):
    """Compare with `mlx_lm.lora`'s defaults, on the same rows and for as many iterations."""
    for name in names or SETS:
        compare(scratch / name, name)


def identity(scratch):
    """Teach the model a new name, from FastChat's identity chats."""
    run = scratch / "run"
    init_and_train(SMOL_INSTRUCT, public_data("sharegpt-identity.json"), run)
    print(mlxtune_command("eval", run))
    answer = mlxtune_command("chat", run, "--prompt", "What is your name?")
    print(answer, end="")
    targets.at_least("it tells its new name", "Vicuna" in answer, 1)
