"""Public data sets as they are published: their tokens against transformers', and a short run.

python -m benchmarks.real_data [PATH ...]

A path is a ShareGPT file, or a folder with `text` rows in train.jsonl.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import mlxtune
from benchmarks import targets
from benchmarks.models import SMOL
from benchmarks.public_data import public
from mlxtune.config import load_config
from mlxtune.data.encode.template import read_template
from mlxtune.data.splits import load_splits
from mlxtune.model.files import ModelFiles

ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def message(turn):
    if turn["from"] in ROLES:
        return {"role": ROLES[turn["from"]], "content": turn["value"]}
    call = {"type": "function", "function": json.loads(turn["value"])}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def expected_tokens(path, model, template):
    tokenizer = AutoTokenizer.from_pretrained(model)
    if path.is_dir():
        for line in (path / "train.jsonl").read_text("utf-8").splitlines():
            yield [*tokenizer.encode(json.loads(line)["text"]), tokenizer.eos_token_id]
        return
    for record in json.loads(path.read_bytes()):
        tools = [{"type": "function", "function": f} for f in json.loads(record.get("tools", "[]"))]
        yield tokenizer.apply_chat_template(
            [message(turn) for turn in record["conversations"]],
            tools=tools or None,
            chat_template=template and read_template(template),
            return_dict=False,
        )


PUBLIC = "wikisql", "sharegpt-identity.json", "glaive-toolcall.json"
for path in map(Path, sys.argv[1:] or map(public, PUBLIC)):
    for model, template in ((SMOL + "-Instruct", None), (SMOL, "chatml")):
        if "toolcall" in path.name:  # The model's own template has no place for calls.
            template = "chatml"
        config = {"model": model, "chat_template": template, "data": str(path), "val_batches": 0}
        data = load_splits(load_config(config | {"max_seq_length": 10**6}), ModelFiles.find(model))
        pairs = list(
            zip(data.train.feeds[0].rows, expected_tokens(path, model, template), strict=True)
        )
        wrong = sum(row.examples[0].tokens.tolist() != tokens for row, tokens in pairs)
        targets.at_most(f"{path.name}, {model}: rows of {len(pairs)} that differ", wrong, 0)
    with tempfile.TemporaryDirectory() as scratch:
        config |= {"adapter_path": scratch, "iters": 3, "batch_size": 1}
        loss = mlxtune.train(config, quiet=True).train_loss
        targets.at_most(f"{path.name}: loss of the third iteration", loss, math.log(49152))
targets.finish()
