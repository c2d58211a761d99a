"""The small random models and rows that the checks run on, so that nothing is downloaded."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import llama
from tokenizers import Tokenizer, models, pre_tokenizers

from mlxtune.config import LoraParameters
from mlxtune.layers import freeze
from mlxtune.model.attach import attach
from mlxtune.model.weights import materialize

VOCABULARY = 512
_GROUP_SIZE = 64
# Heads of 64 take Metal's fused attention, as those of real models do.
SMALL: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}


def base_model(dtype: mx.Dtype = mx.float32, bits: int | None = None, **sizes: int) -> nn.Module:
    """Make a frozen Llama with random weights. `sizes` replace those of the small one."""
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(SMALL | sizes))
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, _GROUP_SIZE, bits)
    freeze(model)
    return model


def with_adapters(model: nn.Module) -> nn.Module:
    """Attach adapters with random values, so that no gradient is zero."""
    attach(model, "lora", -1, LoraParameters(scale=2))
    adapters = model.trainable_parameters()
    model.update(tree_map(lambda weight: 0.05 * mx.random.normal(weight.shape), adapters))
    model.train()
    materialize(model)
    return model


def tokens(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1, VOCABULARY, (rows, length))


def records(count: int, shortest: int, longest: int) -> list[dict[str, str]]:
    """Make random texts, whose lengths in tokens are spread evenly over this range."""
    lengths = np.linspace(shortest, longest, count).astype(int)
    rows = zip(tokens(count, longest), lengths, strict=True)
    return [{"text": " ".join(map(str, row[: length - 1]))} for row, length in rows]


def save(folder: Path, model: nn.Module, bits: int | None = None, **sizes: int) -> None:
    """Write a `base_model` that was made with these `bits` and `sizes`.

    The words of its tokenizer are the tokens' own numbers.
    """
    config = SMALL | sizes
    if bits:
        config["quantization"] = {"group_size": _GROUP_SIZE, "bits": bits}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    materialize(model)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    words = {"</s>": 0} | {str(number): number for number in range(1, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
