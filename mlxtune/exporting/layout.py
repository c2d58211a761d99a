"""Undo what mlx-lm does to a model's tensors as it loads, so that transformers reads them too.

A model that was converted for MLX is stored as mlx-lm left it: with other names, stacked experts,
transposed convolutions and, in some families, 1 added to its norms. All of this is lazy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine.trees import Arrays
from mlxtune.model.weights import sanitized


@dataclass(frozen=True)
class Tensor:
    """A tensor of the merged model: `base` plus a float32 `update`.

    `quantization` has the arguments of `mx.quantize` with which it is to be stored. If the base is
    stored like that already, `packed` has its arrays as they are. With `is_symmetric`, it gets a
    grid that is centred on zero. Its floats are stored as `dtype`, or else as the base's are.
    """

    name: str
    base: mx.array
    update: mx.array | None = None
    quantization: dict[str, Any] | None = None
    packed: Arrays | None = None
    is_symmetric: bool = False
    dtype: mx.Dtype | None = None


Tensors = list[Tensor]
_Change = Callable[[Tensors], Tensors]

QWEN3_5 = "qwen3_5", "qwen3_5_moe"
_QWEN3_5_NAMES = {
    "language_model.lm_head.": "lm_head.",
    "language_model.model.": "model.language_model.",
    "vision_tower.": "model.visual.",
}
_QWEN3_5_TEXT_NAMES = {"language_model.lm_head.": "lm_head.", "language_model.model.": "model."}
_STEP3P5_NAMES = {
    ".mlp.switch_mlp.": ".moe.",
    ".mlp.gate.gate.": ".moe.gate.",
    ".mlp.gate.router_bias": ".moe.router_bias",
    ".mlp.share_expert.": ".share_expert.",
}


def for_transformers(model: nn.Module, config: dict[str, Any], tensors: Tensors) -> Tensors:
    """Put unquantized tensors into transformers' layout, as far as mlx-lm reads that back."""
    shapes = _shapes(_loaded(model, tensors))
    changes: list[_Change] = []
    arranged = tensors
    for change in _changes(config):
        candidate = change(arranged)
        has_effect = _shapes(_bases(candidate)) != _shapes(_bases(arranged))
        if has_effect and _fits(model, candidate, shapes):
            changes.append(change)
            arranged = candidate
    if not changes:
        return tensors
    # What loading adds to a vector of zeros, it adds to any. The results have mlx-lm's names.
    added = _loaded(model, [_zeroed_if_vector(tensor) for tensor in arranged])
    arranged = [_subtracted_if_vector(tensor, added) for tensor in tensors]
    for change in changes:
        arranged = change(arranged)
    return [replace(tensor, packed=None) for tensor in arranged]


def _zeroed_if_vector(tensor: Tensor) -> Tensor:
    if tensor.base.ndim != 1:
        return tensor
    return replace(tensor, base=mx.zeros_like(tensor.base))


def _subtracted_if_vector(tensor: Tensor, added: Arrays) -> Tensor:
    if tensor.base.ndim != 1 or tensor.name not in added:
        return tensor
    return replace(tensor, base=tensor.base - added[tensor.name])


def _changes(config: dict[str, Any]) -> list[_Change]:
    """Return the changes to try, in an order in which each can be read back without the rest."""
    if config.get("model_type") in QWEN3_5:
        names = _QWEN3_5_NAMES if "text_config" in config else _QWEN3_5_TEXT_NAMES
        return [_gate_and_up_joined, _channels_first, partial(_renamed, names=names)]
    if config.get("model_type") == "step3p5":
        return [partial(_renamed, names=_STEP3P5_NAMES)]
    return [_experts_apart, _depthwise_channels_first]


def _experts_apart(tensors: Tensors) -> Tensors:
    """Split each stack of experts into a tensor for each expert."""
    apart = []
    for tensor in tensors:
        if ".switch_mlp." not in tensor.name:
            apart.append(tensor)
            continue
        for number, base in enumerate(tensor.base):
            name = tensor.name.replace(".switch_mlp.", f".experts.{number}.")
            update = None if tensor.update is None else tensor.update[number]
            apart.append(replace(tensor, name=name, base=base, update=update))
    return apart


def _gate_and_up_joined(tensors: Tensors) -> Tensors:
    """Join the first two layers of the experts in one tensor. The experts stay stacked."""
    by_name = {tensor.name: tensor for tensor in tensors}
    joined = []
    for tensor in tensors:
        block, _, layer = tensor.name.partition(".switch_mlp.")
        if layer == "gate_proj.weight":
            up = by_name[f"{block}.switch_mlp.up_proj.weight"]
            joined.append(_concatenated(f"{block}.experts.gate_up_proj", tensor, up))
        elif layer == "down_proj.weight":
            joined.append(replace(tensor, name=f"{block}.experts.down_proj"))
        elif layer != "up_proj.weight":
            joined.append(tensor)
    return joined


def _concatenated(name: str, gate: Tensor, up: Tensor) -> Tensor:
    base = mx.concatenate([gate.base, up.base], axis=1)
    if gate.update is None and up.update is None:
        return replace(gate, name=name, base=base)
    updates = [
        mx.zeros(half.base.shape) if half.update is None else half.update for half in (gate, up)
    ]
    return replace(gate, name=name, base=base, update=mx.concatenate(updates, axis=1))


def _depthwise_channels_first(tensors: Tensors) -> Tensors:
    """Transpose the short convolutions of recurrent layers, which have one input channel."""

    def is_depthwise(tensor: Tensor) -> bool:
        return "conv" in tensor.name and tensor.base.ndim == 3 and tensor.base.shape[-1] == 1

    return [_transposed(tensor) if is_depthwise(tensor) else tensor for tensor in tensors]


def _channels_first(tensors: Tensors) -> Tensors:
    """Transpose the depthwise convolutions, and the one that cuts an image into patches."""
    patches = "vision_tower.patch_embed.proj.weight"
    return [
        _transposed(tensor) if tensor.name == patches else tensor
        for tensor in _depthwise_channels_first(tensors)
    ]


def _transposed(tensor: Tensor) -> Tensor:
    update = None if tensor.update is None else tensor.update.moveaxis(-1, 1)
    return replace(tensor, base=tensor.base.moveaxis(-1, 1), update=update)


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    def renamed(name: str) -> str:
        for old, new in names.items():
            if old in name:
                return name.replace(old, new, 1)
        return name

    return [replace(tensor, name=renamed(tensor.name)) for tensor in tensors]


def _fits(model: nn.Module, tensors: Tensors, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Tell whether loading turns the `tensors` into parameters of these names and shapes."""
    try:
        return _shapes(_loaded(model, tensors)) == shapes
    except (KeyError, ValueError):
        return False


def _loaded(model: nn.Module, tensors: Tensors) -> Arrays:
    return sanitized(model, _bases(tensors))


def _bases(tensors: Tensors) -> Arrays:
    return {tensor.name: tensor.base for tensor in tensors}


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
