"""The rows on which speed is measured, in a form that both trainers read."""

import random
from dataclasses import dataclass, field

from benchmarks.support.datasets import glaive_chats, wikisql_rows
from examples.function_calling import generate
from mlxtune.config import Config, Features
from mlxtune.data.encode.forms import read_content
from mlxtune.data.encode.prompt_format import PromptFormat


@dataclass(frozen=True)
class Workload:
    """Rows, how many of them are used, and the speed to reach in a run of one epoch."""

    records: list
    timed_rows: int
    counted_rows: int  # Counts of arithmetic have no noise, so fewer rows will do.
    target: float
    settings: dict = field(default_factory=dict)


def uniform(files):
    """Make rows of 256 tokens, which leave mlx-lm one position of padding. No two begin alike."""
    tokenizer = files.tokenizer()
    pieces = [tokenizer.decode([token]) for token in range(1000, 4000)]
    words = [word for word in pieces if word[:1] == " " and word.isascii() and word[1:].isalpha()]
    rng = random.Random(0)
    records = [{"text": "".join(rng.choices(words, k=255))} for _ in range(64)]
    return Workload(records, timed_rows=64, counted_rows=16, target=1.0)


def wikisql(_files):
    return Workload(wikisql_rows("train"), timed_rows=128, counted_rows=48, target=1.15)


def glaive(files):
    """Turn Glaive's chats from ShareGPT's form into messages."""
    prompt_format = PromptFormat(Config(model=files.name), files, files.tokenizer())
    records = []
    for chat in glaive_chats():
        content = read_content(chat, Features(), prompt_format, prefer_chat=True)
        record = {"messages": content.messages}
        if content.tools:
            record["tools"] = content.tools
        records.append(record)
    settings = {"max_seq_length": 1024, "mask_prompt": True}
    return Workload(records, timed_rows=40, counted_rows=32, target=1.8, settings=settings)


def shared_tools(files):
    """Make rows of the same 800 or so tokens of tools, then about 100 of a request and its call."""
    tools = _tools_of_length(files.tokenizer(), 780)
    rng = random.Random(0)
    chats = list(generate.chats(rng))
    records = []
    for _ in range(32):
        exchanges = [chat["messages"] for chat in rng.sample(chats, 6)]
        text = " ".join(request["content"] for request, _ in exchanges)
        last_request, call = exchanges[-1]
        records.append({"messages": [last_request | {"content": text}, call], "tools": tools})
    settings = {"batch_size": 8, "mask_prompt": True}
    return Workload(records, timed_rows=16, counted_rows=8, target=4, settings=settings)


def _tools_of_length(tokenizer, tokens):
    signatures = list(generate.REQUESTS)
    empty_chat = [{"role": "user", "content": ""}]
    tools = []
    while len(tokenizer.apply_chat_template(empty_chat, tools=tools)) < tokens:
        name, *parameters = signatures[len(tools) % len(signatures)]
        if len(tools) >= 6:
            name += "_v2"
        tools.append(generate.schema(name, *parameters))
    return tools


WORKLOADS = {"uniform": uniform, "wikisql": wikisql, "glaive": glaive, "tools": shared_tools}
