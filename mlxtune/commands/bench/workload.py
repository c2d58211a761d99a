"""What is measured: a model with adapters, and a batch of random tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models import llama

from mlxtune.model.cpu import fast_on_cpu, float32_fits
from mlxtune.model.weights import load_model

# Llama 3 8B at a sixteenth of its width. The built-in model has fewer blocks, to be quick.
NARROW_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": 8016,
    "tie_word_embeddings": False,
}
BUILT_IN_BLOCKS = 4


@dataclass(frozen=True)
class Workload:
    """The settings of a measurement. Without a `folder`, the built-in model is measured."""

    folder: str | None
    vocabulary: int
    seq_lens: list[int]
    batch_size: int
    num_layers: int
    rank: int
    tile_tokens: int | None
    steps: int
    cpu_float32: bool
    budget_bytes: int

    def base_model(self) -> nn.Module:
        if self.folder:
            model = load_model(Path(self.folder))
            if self.cpu_float32 and float32_fits(model, self.budget_bytes):
                return fast_on_cpu(model)
            return model
        mx.random.seed(0)
        arguments = NARROW_LLAMA | {"num_hidden_layers": BUILT_IN_BLOCKS}
        model = llama.Model(llama.ModelArgs.from_dict(arguments))
        model.freeze()
        return model

    def tokens(self, seq_len: int) -> np.ndarray:
        shape = (self.batch_size, seq_len + 1)
        return np.random.default_rng(seq_len).integers(1, self.vocabulary, shape, np.int32)


def randomize_adapters(model: nn.Module) -> None:
    """Fill the adapters with random values, so that no gradient is zero.

    mlx-lm's layers and mlxtune's get the same values.
    """

    def values(parameter: mx.array) -> mx.array:
        return 0.005 * mx.random.normal(parameter.shape, key=mx.random.key(parameter.shape[0]))

    model.update(tree_map(values, model.trainable_parameters()))
