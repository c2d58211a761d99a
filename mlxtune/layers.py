"""Inspect and convert the layers of any MLX model, whichever library has built it."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils


def embedding_table(model: nn.Module) -> nn.Module:
    """Find the tokens' embedding, among those of positions or of gemma's inputs to each block."""
    tables = [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.QuantizedEmbedding) and "per_layer" not in path
    ]
    return max(tables, key=lambda table: table.weight.shape[0])


def freeze(model: nn.Module) -> None:
    vars(model).setdefault("_no_grad", set())  # Some of mlx-lm's models skip Module.__init__.
    model.freeze()


def as_stored(model: nn.Module, config: dict[str, Any], within: str = "") -> None:
    """Give a new model its config's type, and the layers `within` a path its quantization."""
    stored_type = config.get("dtype") or config.get("torch_dtype")
    model.set_dtype(mx.float32 if stored_type == "float32" else mx.bfloat16)
    if quantization := config.get("quantization") or config.get("quantization_config"):
        group_size = quantization.get("group_size", 64)
        bits = quantization.get("bits", 4)
        mode = quantization.get("mode", "affine")

        def wanted(path: str, layer: nn.Module) -> Any:
            fits = hasattr(layer, "to_quantized") and layer.weight.shape[-1] % group_size == 0
            return quantization.get(path, fits and path.startswith(within))

        nn.quantize(model, group_size, bits, mode=mode, class_predicate=wanted)
    freeze(model)


def is_quantized(module: nn.Module) -> bool:
    return any("scales" in part for part in module.modules())


def stored_bits(layer: nn.Module) -> int | None:
    """Return a layer's bits in the model's files, or None for floats.

    A layer that has been `dequantized` still knows them.
    """
    return getattr(layer, "bits", None) if "scales" in layer else vars(layer).get("_stored_bits")


def dequantized(model: nn.Module) -> nn.Module:
    """Dequantize a model. Its layers remember their `stored_bits`.

    They matter because mlx-lm will load the adapter onto the quantized layers.
    """
    bits = {path: stored_bits(layer) for path, layer in model.named_modules()}
    model = utils.dequantize_model(model)
    for path, layer in model.named_modules():
        if bits.get(path):
            vars(layer)["_stored_bits"] = bits[path]
    return model
