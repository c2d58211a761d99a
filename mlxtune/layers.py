"""Inspect and convert the layers of any MLX model, whichever library has built it."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils


def embedding_table(model: nn.Module) -> nn.Module:
    """That of the tokens, among those of positions or of gemma's inputs to each block."""
    kinds = nn.Embedding | nn.QuantizedEmbedding
    tables = (m for p, m in model.named_modules() if isinstance(m, kinds) and "per_layer" not in p)
    return max(tables, key=lambda table: table.weight.shape[0])


def freeze(model: nn.Module) -> None:
    vars(model).setdefault("_no_grad", set())  # Some of mlx-lm's models skip Module.__init__.
    model.freeze()


def as_stored(model: nn.Module, config: dict[str, Any], within: str = "") -> None:
    """Give a new model its config's type, and the layers `within` a path its quantization."""
    stored = config.get("dtype") or config.get("torch_dtype")
    model.set_dtype(mx.float32 if stored == "float32" else mx.bfloat16)
    if found := config.get("quantization") or config.get("quantization_config"):
        size = found.get("group_size", 64)

        def wanted(path: str, layer: nn.Module) -> Any:
            fits = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % size == 0
            return found.get(path, fits and path.startswith(within))

        mode = found.get("mode", "affine")
        nn.quantize(model, size, found.get("bits", 4), mode=mode, class_predicate=wanted)
    freeze(model)


def is_quantized(module: nn.Module) -> bool:
    return any("scales" in part for part in module.modules())


def stored_bits(layer: nn.Module) -> int | None:
    """A layer's bits in the model's files, even if it was dequantized since. None for floats."""
    return getattr(layer, "bits", None) if "scales" in layer else vars(layer).get("_stored_bits")


def dequantized(model: nn.Module) -> nn.Module:
    """Its layers remember their `stored_bits`, as mlx-lm will load an adapter onto those."""
    bits = {path: stored_bits(layer) for path, layer in model.named_modules()}
    model = utils.dequantize_model(model)
    for path, layer in model.named_modules():
        if bits.get(path):
            vars(layer)["_stored_bits"] = bits[path]
    return model
