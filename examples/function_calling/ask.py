"""Put held-out requests to a model, with mlx-lm alone."""

import json
from pathlib import Path

import mlx.core as mx
import mlx_lm

from examples.function_calling.generate import FOLDER

MAX_TOKENS = 40


def held_out():
    return [json.loads(line) for line in (FOLDER / "test.jsonl").read_text("utf-8").splitlines()]


def answers(config, chats, adapter_path=None):
    """For each chat's request: the answer, and whether the model stopped by itself."""
    model, tokenizer = mlx_lm.load(config["model"], adapter_path=adapter_path)
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # The only type that is fast there.
    template = Path(config["chat_template"]).read_text("utf-8")
    for chat in chats:
        prompt = tokenizer.apply_chat_template(
            chat["messages"][:1],
            tools=chat["tools"],
            chat_template=template,
            add_generation_prompt=True,
        )
        pieces = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=MAX_TOKENS))
        yield "".join(piece.text for piece in pieces).strip(), pieces[-1].finish_reason == "stop"
