"""Which tensors a merged model has, and what the adapter adds to each. All of it is lazy."""

import logging
import re
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine.modality import modality_of
from mlxtune.engine.trees import Arrays, pull_back
from mlxtune.errors import InputError
from mlxtune.exporting import layout
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.trained import Trained, adapter_layers, parameters
from mlxtune.model.lora import dense_weight
from mlxtune.model.weights import is_quantized, sanitized

log = logging.getLogger(__name__)

_OWN_NAMES = re.compile(r"switch_mlp|^language_model\.|^model\.h\.")


@dataclass(frozen=True)
class Tensor:
    """`base` plus a float32 `update`, to be stored with these arguments of `mx.quantize`.

    If the base is stored like that already, `packed` has its tensors as they are.
    """

    name: str
    base: mx.array
    update: mx.array | None = None
    quantization: dict[str, Any] | None = None
    packed: Arrays | None = None


def merged_tensors(trained: Trained, precision: Precision) -> tuple[list[Tensor], dict[str, str]]:
    """With the files' metadata. Unless they are to be quantized, they have transformers' layout."""
    base, updates = trained.base(), _updates(trained)
    if precision.quantize:
        return _in_mlx_layout(base, updates, precision), {"format": "mlx"}
    if is_quantized(base) or trained.files.setting("quantization_config"):
        tensors = _in_mlx_layout(base, updates, precision) + _unused_tower(trained, base)
        metadata = {"format": "mlx"}
    else:
        stored, metadata = trained.tensors()
        tensors = _in_stored_layout(base, stored, updates)
    tensors = layout.for_transformers(base, trained.files.config, tensors)
    if metadata.get("format") == "mlx" and any(_OWN_NAMES.search(t.name) for t in tensors):
        log.warning(
            "The base model is laid out for mlx-lm, so transformers may not load this one. For"
            " transformers, name the model that the base was converted from in --model."
        )
    return tensors, metadata or {"format": "pt"}


def _unused_tower(trained: Trained, base: nn.Module) -> list[Tensor]:
    """Every Qwen3.5 has a vision tower, which mlx-lm leaves out and transformers expects."""
    if modality_of(base).towers or trained.files.config.get("model_type") not in layout.QWEN3_5:
        return []
    stored = trained.tensors()[0]
    tower = [Tensor(name, x) for name, x in stored.items() if name.startswith("vision_tower.")]
    return [] if any(tensor.name.endswith(".scales") for tensor in tower) else tower


def _updates(trained: Trained) -> Arrays:
    layers, stored = adapter_layers(trained.adapted(trained.base())), trained.stored.tensors
    updates = {f"{path}.weight": layer.update() for path, layer in layers.items()}
    if tuned_in_full := [name for name in stored if name.rpartition(".")[0] not in layers]:
        before = parameters(_whole(trained.base()))
        updates |= {name: stored[name].astype(mx.float32) - before[name] for name in tuned_in_full}
    return updates


def _whole(model: nn.Module) -> nn.Module:
    """With its vision tower, if it has one."""
    return modality_of(model).whole


def _in_stored_layout(model: nn.Module, stored: Arrays, updates: Arrays) -> list[Tensor]:
    """mlx-lm renames, transposes, splits and stacks tensors as it loads, and we have to undo that.

    It is a linear map that only moves numbers or scales them, so autodiff gives its inverse.
    """
    loaded = sanitized(model, stored)
    names = {id(array): name for name, array in loaded.items()}
    if "lm_head.weight" in stored and not any(name.endswith("lm_head.weight") for name in loaded):
        del stored["lm_head.weight"]  # A copy of the embedding, which would go stale.
    kept = {key: names[id(array)] for key, array in stored.items() if id(array) in names}
    found = {key: updates.pop(name) for key, name in kept.items() if name in updates}
    if updates:
        floats = (
            k for k in stored if k not in kept and mx.issubdtype(stored[k].dtype, mx.floating)
        )
        moved = {key: stored[key].astype(mx.float32) for key in floats}

        def load(tensors: Arrays) -> Arrays:
            return sanitized(model, stored | tensors)

        zeros, ones = ({k: mx.full(v.shape, fill) for k, v in moved.items()} for fill in (0.0, 1.0))
        low, high = load(zeros), load(ones)
        [gains] = pull_back(load, [zeros], {name: high[name] - low[name] for name in updates})
        [pulled] = pull_back(load, [zeros], updates)
        found |= {key: pulled[key] / mx.where(gains[key] == 0, 1, gains[key]) for key in moved}
    return [Tensor(key, array, found.get(key)) for key, array in stored.items()]


def _in_mlx_layout(model: nn.Module, updates: Arrays, precision: Precision) -> list[Tensor]:
    plain, tensors = parameters(_whole(model)), []
    requantizes = precision.bits or precision.group_size or not is_quantized(model)
    in_language = dict(model.named_modules())  # A vision tower stays as it is stored.
    for path, layer in _whole(model).named_modules():
        if "scales" not in layer and not hasattr(layer, "to_quantized"):
            continue
        if "global_scale" in layer:
            raise InputError(
                f"{path} has a global scale, which cannot be merged. "
                "Use --model to name the model before it was quantized."
            )
        names = (f"{path}.{part}" for part in ("weight", "scales", "biases"))
        packed = {name: plain.pop(name) for name in names if name in plain}
        name, weight, own = f"{path}.weight", dense_weight(layer), None
        if "scales" in layer:
            own = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
        is_open = requantizes and path in in_language
        wanted = _quantization(model, path, layer, own, precision) if is_open else own
        wanted = wanted if precision.quantize else None
        is_same = wanted == own
        tensors.append(Tensor(name, weight, updates.get(name), wanted, packed if is_same else None))
    if precision.quantize and not any(tensor.quantization for tensor in tensors):
        raise InputError("No layer's width is a multiple of the group. Lower --q-group-size.")
    return tensors + [Tensor(name, array, updates.get(name)) for name, array in plain.items()]


def _quantization(
    model: nn.Module, path: str, layer: nn.Module, own: dict[str, Any] | None, precision: Precision
) -> dict[str, Any] | None:
    affine = own if own and own["mode"] == "affine" else {"group_size": 64, "bits": 4}
    wanted: dict[str, Any] = {
        "group_size": precision.group_size or affine["group_size"],
        "bits": precision.bits or affine["bits"],
        "mode": "affine",
    }
    # A model may keep some layers finer, such as its routers.
    advice = getattr(model, "quant_predicate", lambda *_: True)(path, layer)
    wanted |= advice if isinstance(advice, dict) else {}
    return wanted if advice and dense_weight(layer).shape[-1] % wanted["group_size"] == 0 else None
