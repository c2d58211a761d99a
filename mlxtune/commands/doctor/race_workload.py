"""What every trainer in the race is given: one model, one set of adapters and one batch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxtune.commands.bench.workload import randomize_adapters
from mlxtune.commands.doctor import specimen
from mlxtune.config import LoraParameters
from mlxtune.device import backend
from mlxtune.model.attach import attach

MODEL_FOLDER = "model"
FIRST_ADAPTERS_FILE = "first.safetensors"

# A new model finds all tokens about equally likely, so it would have the same loss on any rows.
_LOGIT_SCALE = 6


@dataclass(frozen=True)
class RaceWorkload:
    """A Llama whose blocks all train, and a batch of `rows` that each predict `tokens` tokens.

    `sizes` are keys of the model's config. With `bits` it is quantized and computes in bfloat16,
    and otherwise it is in float32.
    """

    sizes: dict[str, int]
    bits: int | None
    rows: int
    tokens: int

    @property
    def blocks(self) -> int:
        return self.sizes["num_hidden_layers"]

    def describe(self) -> str:
        precision = f"{self.bits} bits and bfloat16" if self.bits else "float32"
        return (
            f"LoRA on a Llama of {self.blocks} blocks, {self.sizes['hidden_size']:,} wide, in"
            f" {precision}, with {self.rows} rows of {self.tokens:,} tokens."
        )

    def records(self) -> list[dict[str, str]]:
        return specimen.records(self.rows, shortest=self.tokens + 1, longest=self.tokens + 1)

    def batch_settings(self) -> dict[str, Any]:
        """Return settings that both trainers know. This length keeps mlx-lm from padding rows."""
        return {"batch_size": self.rows, "max_seq_length": self.tokens + 1}

    def save(self, folder: Path) -> None:
        """Write the model, and the adapters that every trainer starts from."""
        dtype = mx.bfloat16 if self.bits else mx.float32
        model = specimen.base_model(dtype, self.bits, **self.sizes)
        model.model.norm.weight *= _LOGIT_SCALE
        specimen.save(folder / MODEL_FOLDER, model, self.bits, **self.sizes)
        attach(model, "lora", self.blocks, LoraParameters())
        randomize_adapters(model)
        adapters = dict(tree_flatten(model.trainable_parameters()))
        mx.save_safetensors(str(folder / FIRST_ADAPTERS_FILE), adapters)


# The blocks are those of Llama 3.2 3B. It has a quarter of the 16 that train by default and a
# quarter of the vocabulary, so activations and logits share a step as they do in the real model.
ON_A_GPU = RaceWorkload(
    sizes={
        "num_hidden_layers": 4,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "vocab_size": 32064,
    },
    bits=4,
    rows=4,
    tokens=512,
)
ON_A_CPU = RaceWorkload(
    sizes={
        "num_hidden_layers": 4,
        "hidden_size": 256,
        "intermediate_size": 896,
        "vocab_size": 2048,
    },
    bits=None,
    rows=4,
    tokens=256,
)


def for_this_device() -> RaceWorkload:
    return ON_A_CPU if backend.on_cpu() else ON_A_GPU
