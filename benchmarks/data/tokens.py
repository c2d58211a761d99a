"""Public data sets as they are published: their tokens against transformers', and a short run."""

import json
import math
from pathlib import Path

from transformers import AutoTokenizer

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import public_data, read_jsonl
from benchmarks.support.models import SMOL, SMOL_INSTRUCT
from mlxtune.config import load_config
from mlxtune.data.encode.template import read_template
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles

PUBLIC_SETS = ("wikisql", "sharegpt-identity.json", "glaive-toolcall.json")
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
LOSS_OF_GUESSING = math.log(49152)  # Among all of SmolLM2's tokens.


def as_message(turn):
    if turn["from"] in ROLES:
        return {"role": ROLES[turn["from"]], "content": turn["value"]}
    call = {"type": "function", "function": json.loads(turn["value"])}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def expected_tokens(path, model, template):
    """Yield each row's tokens, by transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    if path.is_dir():
        for record in read_jsonl(path / "train.jsonl"):
            yield [*tokenizer.encode(record["text"]), tokenizer.eos_token_id]
        return
    for record in json.loads(path.read_bytes()):
        functions = json.loads(record.get("tools", "[]"))
        tools = [{"type": "function", "function": function} for function in functions]
        yield tokenizer.apply_chat_template(
            [as_message(turn) for turn in record["conversations"]],
            tools=tools or None,
            chat_template=read_template(template) if template else None,
            return_dict=False,
        )


def config_for(path, model, template):
    return {"model": model, "chat_template": template, "data": str(path), "val_batches": 0}


def check_tokens(path, model, template):
    config = load_config(config_for(path, model, template) | {"max_seq_length": 10**6})
    rows = load_splits(config, ModelFiles.find(model)).train.feeds[0].rows
    pairs = zip(rows, expected_tokens(path, model, template), strict=True)
    wrong = sum(row.examples[0].tokens.tolist() != tokens for row, tokens in pairs)
    targets.at_most(f"{path.name}, {model}: rows of {len(rows)} that differ", wrong, 0)


def check_training(path, run):
    settings = {"adapter_path": str(run), "iters": 3, "batch_size": 1}
    loss = mlxtune.train(config_for(path, SMOL, "chatml") | settings, quiet=True).train_loss
    targets.at_most(f"{path.name}: loss of the third iteration", loss, LOSS_OF_GUESSING)


def main(scratch, *given):
    """Check each path: a ShareGPT file, or a folder with `text` rows in train.jsonl."""
    paths = [Path(path) for path in given] or [public_data(name) for name in PUBLIC_SETS]
    for number, path in enumerate(paths):
        has_calls = "toolcall" in path.name  # The model's own template has no place for them.
        check_tokens(path, SMOL_INSTRUCT, "chatml" if has_calls else None)
        check_tokens(path, SMOL, "chatml")
        check_training(path, scratch / str(number))
