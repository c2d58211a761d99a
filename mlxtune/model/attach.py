"""Choose what trains: adapters on some layers, or the last blocks themselves."""

from collections.abc import Callable, Iterable

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlxtune.config import AdapterSettings, LoraParameters
from mlxtune.engine.modality import modality_of
from mlxtune.errors import InputError, near_miss
from mlxtune.layers import is_quantized, stored_bits
from mlxtune.model import lora

_ADAPTERS: list[tuple[tuple[type, ...], dict[str, Callable[..., lora.Adapter]]]] = [
    ((nn.Linear, nn.QuantizedLinear), {"lora": lora.LoRALinear, "dora": lora.DoRALinear}),
    (
        (nn.Embedding, nn.QuantizedEmbedding),
        {"lora": lora.LoRAEmbedding, "dora": lora.DoRAEmbedding},
    ),
    ((SwitchLinear, QuantizedSwitchLinear), {"lora": lora.LoRASwitchLinear}),
]

# Their models read `.weight` of these layers instead of calling them.
_NOT_CALLED = ("altup.prediction_coefs", "altup.correction_coefs", "_res_proj")


def attach_all(model: nn.Module, shape: AdapterSettings) -> None:
    """Make all that the settings ask for trainable: blocks, and perhaps the projector."""
    attach(model, shape.fine_tune_type, shape.num_layers, shape.lora_parameters)
    if shape.train_projector:
        _attach_to_projector(model, shape.fine_tune_type, shape.lora_parameters)


def attach(model: nn.Module, kind: str, num_layers: int, settings: LoraParameters) -> None:
    """Put adapters of a `kind` on a frozen model's last blocks, or for "full" unfreeze them."""
    blocks = model.layers[-max(num_layers, 0) :]
    if kind == "full":
        _unfreeze(blocks)
        return
    inner = {key for block in model.layers for key in _adaptable(block)}
    if settings.keys is None:
        keys = {key for key in inner if not key.endswith(_NOT_CALLED)}
    else:
        paths = set(_adaptable(model))
        keys = {found for key in settings.keys for found in _resolve(key, inner, paths)}
    for parent in [*blocks, model]:
        layers = _adaptable(parent)
        adapters = [
            (key, _adapter(key, layer, kind, settings))
            for key, layer in layers.items()
            if key in keys
        ]
        for key, adapter in adapters:
            vars(adapter)["_key"] = key
        if adapters:
            parent.update_modules(tree_unflatten(adapters))
    if not adapted_layers(model):
        raise InputError(
            f"None of the last {len(blocks)} blocks has a layer that lora_parameters.keys names."
            " Raise num_layers, or name other layers."
        )


def adapted_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the adapters in a model or a block, ours or mlx-lm's, by their paths."""
    return {path: layer for path, layer in module.named_modules() if "lora_a" in layer}


def adapter_keys(model: nn.Module) -> list[str]:
    """Return the `keys` that tell mlx-lm which layers `attach` gave adapters."""
    keys = (vars(layer).get("_key") for layer in adapted_layers(model).values())
    return sorted({key for key in keys if key})


def switched_off(model: nn.Module) -> dict[str, mx.array]:
    """Return values for the adapters' parameters with which they change nothing."""
    layers = adapted_layers(model)
    values = {f"{path}.lora_b": mx.zeros_like(layer.lora_b) for path, layer in layers.items()}
    values |= vars(model).get("_first_projector", {})
    for path, layer in layers.items():
        if "m" in layer:
            values[f"{path}.m"] = mx.sqrt(layer._squared_norms)
    return values


def _attach_to_projector(model: nn.Module, kind: str, settings: LoraParameters) -> None:
    """Adapt the projector's linear layers. If it has none, as in Gemma 3, unfreeze it."""
    path, projector = modality_of(model).take_projector()
    if kind == "full":
        _unfreeze([projector])
    elif layers := _adaptable(projector):
        adapters = [(key, _adapter(key, layer, kind, settings)) for key, layer in layers.items()]
        projector.update_modules(tree_unflatten(adapters))
    else:
        projector.unfreeze()
        first = tree_flatten(projector.parameters(), prefix=f".{path}")
        model.__dict__["_first_projector"] = dict(first)


def _unfreeze(blocks: list[nn.Module]) -> None:
    was_quantized = any(stored_bits(layer) for block in blocks for layer in block.modules())
    if was_quantized or any(is_quantized(block) for block in blocks):
        raise InputError(
            "fine_tune_type: full cannot train quantized weights. Use lora or dora, or a model"
            " that is not quantized. mlx_lm.convert --dequantize makes one from this model."
        )
    for block in blocks:
        block.unfreeze()


def _adaptable(parent: nn.Module) -> dict[str, nn.Module]:
    kinds = tuple(kind for bases, _ in _ADAPTERS for kind in bases)
    return {path: layer for path, layer in parent.named_modules() if isinstance(layer, kinds)}


def _resolve(key: str, inner: set[str], paths: set[str]) -> Iterable[str]:
    """Find the layers that a key names.

    It is one of the `inner` paths within a block, the end of some of those, or one of the `paths`
    from the model's root.
    """
    if key in inner or key in paths:
        return [key]
    if matches := sorted(path for path in inner if path.endswith(f".{key}")):
        return matches
    inner_ends = tuple(f".{path}" for path in inner)
    outer = {path for path in paths if not path.endswith(inner_ends)}
    meant = near_miss(key, inner | outer)
    hint = f" Did you mean {meant}?" if meant else ""
    raise InputError(
        f"lora_parameters.keys: the model has no layer {key}.{hint}"
        f" Its layers are {', '.join(sorted(inner) + sorted(outer))}."
    )


def _adapter(key: str, layer: nn.Module, kind: str, settings: LoraParameters) -> nn.Module:
    if kind == "lora" and hasattr(layer, "to_lora"):  # A fused layer brings its own.
        return layer.to_lora(r=settings.rank, scale=settings.scale, dropout=settings.dropout)
    classes = next(classes for bases, classes in _ADAPTERS if isinstance(layer, bases))
    if kind not in classes:
        raise InputError(
            f"{key} holds experts, which take no DoRA adapter. Use fine_tune_type: lora, or leave"
            " the experts out of lora_parameters.keys."
        )
    return classes[kind](layer, settings.rank, settings.scale, settings.dropout)
