"""Encode rows under any template, and show their trained tokens between ⟦ and ⟧."""

import itertools
import json

from tokenizers import Tokenizer

from mlxtune.config import Config, Features
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.model.files import ModelFiles
from mlxtune.objectives import objective_of
from tests import tiny

CONTROL = ["<|user|>", "<|bot|>", "<|result|>", "<|open|>", "<|close|>"]


def encoder(folder, template, stops=(), tags=(), **settings):
    """For a model that has `template` as its own, and stops at `</s>` and at `stops`.

    `tags` are further special tokens.
    """
    tiny.save_tokenizer(folder, template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*CONTROL, *stops, *tags])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = [tiny.EOS, *map(tokenizer.token_to_id, stops)]
    (folder / "config.json").write_text(json.dumps(tiny.config("llama") | {"eos_token_id": ends}))
    config = Config(**{"model": str(folder), "train_on": "assistant"} | settings)
    return Encoder(config, ModelFiles.find(str(folder)), objective_of(config))


def encode(encoder, row):
    return encoder(row if isinstance(row, dict) else {"messages": row}, Features())


def shown(encoder, found):
    tokens = zip(found.tokens.tolist(), found.trained, strict=True)
    text = ""
    for is_trained, run in itertools.groupby(tokens, lambda pair: pair[1]):
        piece = encoder.tokenizer.decode([token for token, _ in run])
        text += f"⟦{piece}⟧" if is_trained else piece
    return text.removeprefix("<s>")
