"""The rows on which speed is measured, in a form that both trainers read."""

import json
import random
from dataclasses import dataclass, field

from benchmarks.public_data import public
from examples.function_calling import generate
from mlxtune.config import Features
from mlxtune.data.encode.forms import read_content


@dataclass(frozen=True)
class Workload:
    """Epochs over `sample` of the `records` are timed. `target` is for a run of one epoch."""

    records: list
    sample: int
    ablated: int  # Counts of arithmetic have no noise, so fewer rows will do.
    target: float
    settings: dict = field(default_factory=dict)


def uniform(tokenizer):
    """Rows of 256 tokens, which leave mlx-lm one position of padding. No two begin alike."""
    words = [w for w in map(tokenizer.decode, zip(range(1000, 4000))) if w[:1] == " "]
    words = [w for w in words if w[1:].isascii() and w[1:].isalpha()]
    rng = random.Random(0)
    return Workload([{"text": "".join(rng.choices(words, k=255))} for _ in range(64)], 64, 16, 1.0)


def wikisql(_):
    lines = (public("wikisql") / "train.jsonl").read_text("utf-8").splitlines()
    return Workload([json.loads(line) for line in lines], 128, 48, 1.15)


def glaive(_):
    chats = json.loads(public("glaive-toolcall.json").read_bytes())
    examples = (read_content(chat, Features(), prefer_chat=True) for chat in chats)
    records = [{"messages": e.messages} | ({"tools": e.tools} if e.tools else {}) for e in examples]
    return Workload(records, 40, 32, 1.8, {"max_seq_length": 1024, "mask_prompt": True})


def tool_list(tokenizer):
    """About 800 tokens of tools, then about 100 of a request and its call."""
    tools, rng = [], random.Random(0)
    while len(tokenizer.apply_chat_template([{"role": "user", "content": ""}], tools=tools)) < 780:
        name, *parameters = list(generate.REQUESTS)[len(tools) % len(generate.REQUESTS)]
        tools.append(generate.schema(name + "_v2" * (len(tools) >= 6), *parameters))
    records, chats = [], list(generate.chats(rng))
    for _ in range(32):
        *earlier, (request, call) = (chat["messages"] for chat in rng.sample(chats, 6))
        text = " ".join(message["content"] for message, _ in [*earlier, (request, call)])
        records.append({"messages": [request | {"content": text}, call], "tools": tools})
    return Workload(records, 16, 8, 4, {"batch_size": 8, "mask_prompt": True})


WORKLOADS = {"uniform": uniform, "wikisql": wikisql, "glaive": glaive, "tools": tool_list}
