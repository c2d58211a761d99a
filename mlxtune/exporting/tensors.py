"""Which tensors a merged model has, and what the adapter adds to each. All of it is lazy."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxtune import notices
from mlxtune.engine.modality import modality_of
from mlxtune.engine.trees import Arrays, pull_back
from mlxtune.errors import InputError
from mlxtune.exporting import layout
from mlxtune.exporting.layout import Tensor
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.trained import Trained, adapter_layers
from mlxtune.layers import is_quantized
from mlxtune.model.lora import dense_weight
from mlxtune.model.weights import sanitized


def merged_tensors(trained: Trained, precision: Precision) -> tuple[list[Tensor], dict[str, str]]:
    """Return the merged model's tensors, and the metadata for their files.

    Unless they are to be quantized, they have transformers' layout.
    """
    base = trained.base()
    updates = _updates(trained)
    if precision.quantize:
        return _in_mlx_layout(base, updates, precision), {"format": "mlx"}
    if is_quantized(base) or trained.files.setting("quantization_config"):
        tensors = _in_mlx_layout(base, updates, precision) + _left_out_tower(trained, base)
        metadata = {"format": "mlx"}
    else:
        stored, metadata = trained.base_tensors()
        tensors = _in_stored_layout(base, stored, updates)
    tensors = layout.for_transformers(base, trained.files.config, tensors)
    has_mlx_names = layout.is_laid_out_for_mlx(trained.files.config, tensors)
    if metadata.get("format") == "mlx" and has_mlx_names:
        notices.warn(
            "mlx-layout",
            "The base model is laid out for mlx-lm, so transformers may not load this one. For"
            " transformers, name the model that the base was converted from in --model.",
        )
    return tensors, metadata or {"format": "pt"}


def loaded_tensors(trained: Trained) -> list[Tensor]:
    """Return the tensors as mlx-lm has them in memory, each quantized as it is in the base."""
    base = trained.base()
    as_it_is = Precision(dtype=None, quantize=is_quantized(base), bits=None, group_size=None)
    return _in_mlx_layout(base, _updates(trained), as_it_is)


def _left_out_tower(trained: Trained, base: nn.Module) -> list[Tensor]:
    """Return the vision tower of a Qwen3.5 that was loaded without it: transformers expects it."""
    if trained.files.config.get("model_type") not in layout.QWEN3_5:
        return []
    if modality_of(base).towers:  # Their tensors are among the loaded ones.
        return []
    stored, _ = trained.base_tensors()
    tower = [
        Tensor(name, array) for name, array in stored.items() if name.startswith("vision_tower.")
    ]
    if any(tensor.name.endswith(".scales") for tensor in tower):
        return []
    return tower


def _updates(trained: Trained) -> Arrays:
    """Return what training has added to each weight, by its name in the loaded model."""
    layers = adapter_layers(trained.adapted(trained.base()))
    updates = {f"{path}.weight": layer.update() for path, layer in layers.items()}
    saved = trained.stored.tensors
    tuned_in_full = [name for name in saved if name.rpartition(".")[0] not in layers]
    if tuned_in_full:
        before = _parameters(modality_of(trained.base()).whole)
        for name in tuned_in_full:
            updates[name] = saved[name].astype(mx.float32) - before[name]
    return updates


def _parameters(model: nn.Module) -> Arrays:
    return dict(tree_flatten(model.parameters()))


def _in_stored_layout(model: nn.Module, stored: Arrays, updates: Arrays) -> list[Tensor]:
    """Return the tensors of the base model's files, each with its part of the updates."""
    loaded = sanitized(model, stored)
    loaded_names = {id(array): name for name, array in loaded.items()}
    if "lm_head.weight" in stored and not any(name.endswith("lm_head.weight") for name in loaded):
        del stored["lm_head.weight"]  # A copy of the embedding, which would go stale.
    # Loading at most renames these.
    unchanged = {
        key: loaded_names[id(array)] for key, array in stored.items() if id(array) in loaded_names
    }
    found = {key: updates.pop(name) for key, name in unchanged.items() if name in updates}
    if updates:
        rearranged = [
            key
            for key, array in stored.items()
            if key not in unchanged and mx.issubdtype(array.dtype, mx.floating)
        ]
        found |= _undo_loading(model, stored, rearranged, updates)
    return [Tensor(key, array, found.get(key)) for key, array in stored.items()]


def _undo_loading(model: nn.Module, stored: Arrays, keys: list[str], updates: Arrays) -> Arrays:
    """Turn updates of loaded weights into updates of the stored tensors with these keys.

    mlx-lm transposes, splits and stacks tensors as it loads. That is a linear map that only moves
    numbers or scales them, so autodiff gives its inverse.
    """

    def load(tensors: Arrays) -> Arrays:
        return sanitized(model, stored | tensors)

    zeros = {key: mx.full(stored[key].shape, 0.0) for key in keys}
    ones = {key: mx.full(stored[key].shape, 1.0) for key in keys}
    from_zeros, from_ones = load(zeros), load(ones)
    slopes = {name: from_ones[name] - from_zeros[name] for name in updates}
    [gains] = pull_back(load, [zeros], slopes)
    [pulled] = pull_back(load, [zeros], updates)
    return {key: pulled[key] / mx.where(gains[key] == 0, 1, gains[key]) for key in keys}


def _in_mlx_layout(model: nn.Module, updates: Arrays, precision: Precision) -> list[Tensor]:
    """Return the loaded model's tensors, each with its update and the quantization it is to get."""
    whole = modality_of(model).whole
    remaining = _parameters(whole)
    requantizes = precision.bits or precision.group_size or not is_quantized(model)
    language_layers = dict(model.named_modules())  # A tower stays as it is stored.
    tensors = []
    for path, layer in whole.named_modules():
        if "scales" not in layer and not hasattr(layer, "to_quantized"):
            continue
        if "global_scale" in layer:
            raise InputError(
                f"{path} has a global scale, which cannot be merged. "
                "Use --model to name the model before it was quantized."
            )
        names = [f"{path}.{part}" for part in ("weight", "scales", "biases")]
        packed = {name: remaining.pop(name) for name in names if name in remaining}
        present = _present_quantization(layer)
        if not precision.quantize:
            wanted = None
        elif requantizes and path in language_layers:
            wanted = _new_quantization(model, path, layer, precision)
        else:
            wanted = present
        name = f"{path}.weight"
        tensors.append(
            Tensor(
                name,
                base=dense_weight(layer),
                update=updates.get(name),
                quantization=wanted,
                packed=packed if wanted == present else None,
            )
        )
    if precision.quantize and not any(tensor.quantization for tensor in tensors):
        raise InputError("No layer's width is a multiple of the group. Lower --q-group-size.")
    return tensors + [Tensor(name, array, updates.get(name)) for name, array in remaining.items()]


def _present_quantization(layer: nn.Module) -> dict[str, Any] | None:
    if "scales" not in layer:
        return None
    return {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}


def _new_quantization(
    model: nn.Module, path: str, layer: nn.Module, precision: Precision
) -> dict[str, Any] | None:
    """Return the arguments of `mx.quantize` for a layer, or None if it is to stay dense."""
    defaults = _present_quantization(layer)
    if not defaults or defaults["mode"] != "affine":
        defaults = {"group_size": 64, "bits": 4}
    wanted: dict[str, Any] = {
        "group_size": precision.group_size or defaults["group_size"],
        "bits": precision.bits or defaults["bits"],
        "mode": "affine",
    }
    if hasattr(model, "quant_predicate"):  # It may keep some layers finer, such as its routers.
        advice = model.quant_predicate(path, layer)
        if not advice:
            return None
        if isinstance(advice, dict):
            wanted |= advice
    if dense_weight(layer).shape[-1] % wanted["group_size"]:
        return None
    return wanted
