"""Undo what mlx-lm does to a model's tensors as it loads, so that transformers reads them too.

A model that was converted for MLX is stored as mlx-lm left it: with other names, stacked experts,
transposed convolutions and, in some families, 1 added to its norms. All of this is lazy.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine.trees import Arrays
from mlxtune.model.weights import sanitized

if TYPE_CHECKING:
    from mlxtune.exporting.tensors import Tensor

Tensors = list["Tensor"]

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
    """The unquantized `tensors` in transformers' layout, as far as mlx-lm reads that back."""
    shapes = _shapes(_loaded(model, tensors))
    changes: list[Callable[[Tensors], Tensors]] = []
    arranged = tensors
    for change in _changes(config):
        candidate = change(arranged)
        if _shapes(_bases(candidate)) != _shapes(_bases(arranged)) and _fits(
            model, candidate, shapes
        ):
            changes.append(change)
            arranged = candidate
    if not changes:
        return tensors
    # What loading adds to a vector of zeros, it adds to any. The results have mlx-lm's names.
    zeros = [replace(t, base=mx.zeros_like(t.base)) if t.base.ndim == 1 else t for t in arranged]
    added = _loaded(model, zeros)
    arranged = [
        replace(t, base=t.base - added[t.name]) if t.base.ndim == 1 and t.name in added else t
        for t in tensors
    ]
    for change in changes:
        arranged = change(arranged)
    return [replace(tensor, packed=None) for tensor in arranged]


def _changes(config: dict[str, Any]) -> list[Callable[[Tensors], Tensors]]:
    """In an order in which each can be read back without the later ones."""
    if config.get("model_type") in QWEN3_5:
        names = _QWEN3_5_NAMES if "text_config" in config else _QWEN3_5_TEXT_NAMES
        return [_gate_and_up_joined, _channels_first, lambda tensors: _renamed(tensors, names)]
    if config.get("model_type") == "step3p5":
        return [lambda tensors: _renamed(tensors, _STEP3P5_NAMES)]
    return [_experts_apart, _depthwise_channels_first]


def _experts_apart(tensors: Tensors) -> Tensors:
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
    """Experts stay stacked, with their first two layers in one tensor."""
    by_name, joined = {tensor.name: tensor for tensor in tensors}, []
    for tensor in tensors:
        block, _, layer = tensor.name.partition(".switch_mlp.")
        if layer == "gate_proj.weight":
            halves = tensor, by_name[f"{block}.switch_mlp.up_proj.weight"]
            base, update = mx.concatenate([half.base for half in halves], axis=1), None
            if any(half.update is not None for half in halves):
                updates = [mx.zeros(h.base.shape) if h.update is None else h.update for h in halves]
                update = mx.concatenate(updates, axis=1)
            name = f"{block}.experts.gate_up_proj"
            joined.append(replace(tensor, name=name, base=base, update=update))
        elif layer == "down_proj.weight":
            joined.append(replace(tensor, name=f"{block}.experts.down_proj"))
        elif layer != "up_proj.weight":
            joined.append(tensor)
    return joined


def _depthwise_channels_first(tensors: Tensors) -> Tensors:
    """The short convolutions of recurrent layers, which have one input channel."""

    def is_depthwise(tensor: "Tensor") -> bool:
        return "conv" in tensor.name and tensor.base.ndim == 3 and tensor.base.shape[-1] == 1

    return [_transposed(tensor) if is_depthwise(tensor) else tensor for tensor in tensors]


def _channels_first(tensors: Tensors) -> Tensors:
    """Those, and the convolution that cuts an image into patches."""
    patches = "vision_tower.patch_embed.proj.weight"
    return [_transposed(t) if t.name == patches else t for t in _depthwise_channels_first(tensors)]


def _transposed(tensor: "Tensor") -> "Tensor":
    update = None if tensor.update is None else tensor.update.moveaxis(-1, 1)
    return replace(tensor, base=tensor.base.moveaxis(-1, 1), update=update)


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    def renamed(name: str) -> str:
        old = next((part for part in names if part in name), None)
        return name.replace(old, names[old], 1) if old else name

    return [replace(tensor, name=renamed(tensor.name)) for tensor in tensors]


def _fits(model: nn.Module, tensors: Tensors, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Whether loading turns the `tensors` into parameters of these names and shapes."""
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
