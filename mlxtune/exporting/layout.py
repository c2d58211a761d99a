"""Undo what mlx-lm does to a model's tensors as it loads, so that transformers reads them too.

A model that was converted for MLX is stored as mlx-lm left it: with other names, stacked experts,
transposed convolutions and, in some families, 1 added to its norms. All of this is lazy.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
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
_Names = dict[str, str]
"""Patterns of mlx-lm's names, and what replaces each."""

_IN_A_VISION_MODEL = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.language_model.",
}
_UNWRAPPED = {r"^language_model\.": ""}
_QWEN3_5_NAMES = _IN_A_VISION_MODEL | {r"^vision_tower\.": "model.visual."}
_STEP3P5_NAMES = {
    r"\.mlp\.switch_mlp\.": ".moe.",
    r"\.mlp\.gate\.gate\.": ".moe.gate.",
    r"\.mlp\.gate\.router_bias": ".moe.router_bias",
    r"\.mlp\.share_expert\.": ".share_expert.",
}
_GPT_NEOX_NAMES = {
    r"^model\.h\.": "gpt_neox.layers.",
    r"^model\.embed_out\.": "embed_out.",
    r"^model\.(?=embed_in|final_layer_norm)": "gpt_neox.",
}
_NUMBERED_LAYERS = {r"\.gate_proj\.": ".w1.", r"\.down_proj\.": ".w2.", r"\.up_proj\.": ".w3."}
_NEMOTRON_H_NAMES = {r"\.fc1\.": ".up_proj.", r"\.fc2\.": ".down_proj."}
_BAILING_NAMES = {r"\.mlp\.gate\.gate_proj\.": ".mlp.gate."}
_EXAONE_MOE_NAMES = {r"\.gate\.e_score_": ".e_score_"}
_LAGUNA_NAMES = {r"\.gate\.proj\.": ".gate.", r"\.gate\.e_score_": ".experts.e_score_"}
_LONGCAT_NGRAM_NAMES = {r"\.ngram_embeddings\.word_embeddings\.": ".embed_tokens."}

_DBRX_EXPERT = re.compile(r"\.experts\.(\d+)\.(v1|w1|w2)\.weight$")
_STACK_OF_EXPERTS = re.compile(r"\.(?:switch_mlp|experts)\.(?=\w+\.(?:weight|bias)$)")
_ONLY_IN_MLX = re.compile(rf"{_STACK_OF_EXPERTS.pattern}|\.switch_glu\.|\.embed_q\.|^model\.h\.")
# Their published files, too, have names that start with `language_model`.
_PUBLISHED_WITH_PREFIX = "gemma3", "kimi_k25", "kimi_vl", "llama4", "mistral3", "pixtral"
# mlx-lm has these in a layout of its own, and the names do not tell what the original's was.
_NOT_RESTORED = "hunyuan", "llama4_text", "muse_glimmer", "nanochat", "rwkv7"


def is_laid_out_for_mlx(config: dict[str, Any], tensors: Tensors) -> bool:
    """Tell whether tensors that were converted for MLX have names that transformers lacks."""
    names = [tensor.name for tensor in tensors]
    if config.get("model_type") in _NOT_RESTORED or any(map(_ONLY_IN_MLX.search, names)):
        return True
    if config.get("model_type") in _PUBLISHED_WITH_PREFIX:
        return any(name.startswith("vision_tower.") for name in names)  # It may be transposed.
    return any(name.startswith("language_model.") for name in names)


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


def _changes(config: dict[str, Any]) -> Sequence[_Change]:
    """Return the changes to try, in an order in which each can be read back without the rest."""
    stacked_and_fused = partial(_experts_fused, stack="switch_mlp", published="experts.")
    qwen3_5: list[_Change] = [
        stacked_and_fused,
        _channels_first,
        partial(_renamed, names=_QWEN3_5_NAMES if "text_config" in config else _UNWRAPPED),
    ]
    in_a_vision_model = partial(_renamed_if_text_only, names=_IN_A_VISION_MODEL)
    gemma4_experts = partial(_experts_fused, stack="switch_glu", published="")
    numbered: list[_Change] = [
        partial(_experts_apart, names=_NUMBERED_LAYERS),
        _depthwise_channels_first,
    ]
    usual: list[_Change] = [
        partial(_experts_apart, names={}),
        _latent_joined,
        _depthwise_channels_first,
    ]
    bailing: list[_Change] = [*usual, partial(_renamed, names=_BAILING_NAMES)]
    by_family: dict[str, Sequence[_Change]] = {
        "apertus": [_alphas_as_vectors],
        "bailing_hybrid": bailing,
        "bailing_moe": bailing,
        "bailing_moe_linear": bailing,
        "dbrx": [_dbrx_experts],
        "exaone_moe": [*usual, partial(_renamed, names=_EXAONE_MOE_NAMES)],
        "gemma4": [gemma4_experts, in_a_vision_model],
        "gemma4_text": [gemma4_experts],
        "gpt2": [_gpt2_inputs_first],
        "gpt_neox": [partial(_renamed, names=_GPT_NEOX_NAMES)],
        "gptj": [partial(_renamed, names={r"^model\.": "transformer."})],
        "granitemoe": [_granite_fused],
        "granitemoehybrid": [_granite_fused, _depthwise_channels_first],
        "laguna": [*usual, partial(_renamed, names=_LAGUNA_NAMES)],
        "lfm2_moe": numbered,
        "llama4": [_llama4_experts],
        "longcat_flash_ngram": [*usual, partial(_renamed, names=_LONGCAT_NGRAM_NAMES)],
        "minimax": numbered,
        "mistral4": [stacked_and_fused, _latent_joined],
        "mixtral": numbered,
        "nemotron_h": [partial(_experts_apart, names=_NEMOTRON_H_NAMES), _depthwise_channels_first],
        "phimoe": numbered,
        "qwen2_vl": [partial(_renamed_if_text_only, names=_UNWRAPPED)],
        "qwen3_5": qwen3_5,
        "qwen3_5_moe": qwen3_5,
        "qwen3_vl": [in_a_vision_model],
        "step3p5": [partial(_renamed, names=_STEP3P5_NAMES)],
    }
    for level in (config, config.get("text_config") or {}):  # A wrapper may add nothing of its own.
        if level.get("model_type") in by_family:
            return by_family[level["model_type"]]
    return usual


def _made_of(name: str, parts: Tensors, arrange: Callable[..., mx.array]) -> Tensor:
    """Make one tensor of the `parts`, with their bases and their updates arranged alike."""
    base = arrange(*(part.base for part in parts))
    if all(part.update is None for part in parts):
        return replace(parts[0], name=name, base=base)
    updates = [mx.zeros(part.base.shape) if part.update is None else part.update for part in parts]
    return replace(parts[0], name=name, base=base, update=arrange(*updates))


def _experts_apart(tensors: Tensors, names: _Names) -> Tensors:
    """Split each stack of experts into a tensor for each expert, and rename the layers."""
    apart = []
    for tensor in tensors:
        if not _STACK_OF_EXPERTS.search(tensor.name):
            apart.append(tensor)
            continue
        for number in range(len(tensor.base)):
            name = _STACK_OF_EXPERTS.sub(f".experts.{number}.", tensor.name)
            apart.append(_made_of(name, [tensor], itemgetter(number)))
    return _renamed(apart, names)


def _joined(
    tensors: Tensors, first: str, second: str, whole: str, join: Callable[..., mx.array]
) -> Tensors:
    """Join the tensors whose names end in `first` and `second` into one that ends in `whole`."""
    by_name = {tensor.name: tensor for tensor in tensors}
    joined = []
    for tensor in tensors:
        if tensor.name.endswith(first):
            block = tensor.name.removesuffix(first)
            joined.append(_made_of(block + whole, [tensor, by_name[block + second]], join))
        elif not tensor.name.endswith(second):
            joined.append(tensor)
    return joined


def _mlp_fused(tensors: Tensors, mlp: str, gate_and_up: str, down: str) -> Tensors:
    """Join the first two layers of each module named `mlp`, and give both results their names."""
    fused = _joined(
        tensors,
        first=f".{mlp}.gate_proj.weight",
        second=f".{mlp}.up_proj.weight",
        whole=f".{gate_and_up}",
        join=lambda gate, up: mx.concatenate([gate, up], axis=-2),
    )
    return _renamed(fused, {rf"\.{mlp}\.down_proj\.weight$": f".{down}"})


def _experts_fused(tensors: Tensors, stack: str, published: str) -> Tensors:
    """Join the first two layers of the experts in one tensor. The experts stay stacked."""
    return _mlp_fused(tensors, stack, f"{published}gate_up_proj", f"{published}down_proj")


def _granite_fused(tensors: Tensors) -> Tensors:
    layers = "input_linear.weight", "output_linear.weight"
    experts_fused = _mlp_fused(tensors, "switch_mlp", *layers)
    return _mlp_fused(experts_fused, "mlp", *(f"shared_mlp.{layer}" for layer in layers))


def _llama4_experts(tensors: Tensors) -> Tensors:
    """Fuse the experts, and put their inputs before their outputs."""
    if not any(_STACK_OF_EXPERTS.search(tensor.name) for tensor in tensors):
        return tensors
    fused = _experts_fused(tensors, stack="experts", published="experts.")
    return [_transposed(tensor) if ".experts." in tensor.name else tensor for tensor in fused]


def _dbrx_experts(tensors: Tensors) -> Tensors:
    """Put each layer of all experts into one matrix, with a row for each of their hidden units."""
    arranged = []
    experts = defaultdict[str, dict[int, Tensor]](dict)
    for tensor in tensors:
        if match := _DBRX_EXPERT.search(tensor.name):
            name = _DBRX_EXPERT.sub(r".experts.mlp.\2", tensor.name)
            experts[name][int(match[1])] = _transposed(tensor) if match[2] == "w2" else tensor
        else:
            arranged.append(tensor)
    for name, by_number in experts.items():
        parts = [by_number[number] for number in sorted(by_number)]
        arranged.append(_made_of(name, parts, lambda *matrices: mx.concatenate(list(matrices))))
    return arranged


def _alphas_as_vectors(tensors: Tensors) -> Tensors:
    """Give an axis back to the parameters of Apertus's activation function."""
    return [
        _made_of(tensor.name, [tensor], mx.flatten) if ".alpha_" in tensor.name else tensor
        for tensor in tensors
    ]


def _latent_joined(tensors: Tensors) -> Tensors:
    """Join the two halves that mlx-lm makes of a latent attention's keys and values."""

    def join(keys: mx.array, values: mx.array) -> mx.array:
        return mx.concatenate([keys.swapaxes(-1, -2), values], axis=1).flatten(0, 1)

    return _joined(tensors, ".embed_q.weight", ".unembed_out.weight", ".kv_b_proj.weight", join)


def _gpt2_inputs_first(tensors: Tensors) -> Tensors:
    """Transpose GPT-2's linear layers. Its published names have no prefix."""
    linear = re.compile(r"model\.h\..*\.c_\w+\.weight")
    turned = [_transposed(each) if linear.fullmatch(each.name) else each for each in tensors]
    return _renamed(turned, {r"^model\.": ""})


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
    """Swap a matrix's axes, or move a convolution's channels from last to second."""
    place = 0 if tensor.base.ndim == 2 else 1
    return _made_of(tensor.name, [tensor], lambda array: array.moveaxis(-1, place))


def _renamed(tensors: Tensors, names: _Names) -> Tensors:
    def renamed(name: str) -> str:
        for pattern, new in names.items():
            if re.search(pattern, name):
                return re.sub(pattern, new, name, count=1)
        return name

    return [replace(tensor, name=renamed(tensor.name)) for tensor in tensors]


def _renamed_if_text_only(tensors: Tensors, names: _Names) -> Tensors:
    """Rename a vision model's language side, unless there is a tower, which mlx-vlm has to read."""
    if all(tensor.name.startswith("language_model.") for tensor in tensors):
        return _renamed(tensors, names)
    return tensors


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
