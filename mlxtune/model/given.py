"""A model that the caller has loaded. It trains in place."""

import dataclasses
import hashlib
import re
import uuid
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.engine.trees import trainable
from mlxtune.errors import InputError
from mlxtune.layers import freeze
from mlxtune.model.adapter_files import StoredWeights
from mlxtune.model.attach import adapted_layers
from mlxtune.model.files import check_trainable
from mlxtune.model.source import ModelSource

_SAMPLED_TENSORS = 16
_SAMPLED_VALUES = 64
_AS_FIRST_GIVEN = "_mlxtune_as_first_given"


class GivenModel(ModelSource):
    """A model and a tokenizer that were passed in from Python.

    Adapters that came with the model are trained further, as those in a file would be. Those that
    an earlier trainer left on it are not. So a notebook's cell that is run again, or a loop over
    settings, starts from the same model each time.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, name: str) -> None:
        if not isinstance(model, nn.Module) or not hasattr(model, "layers"):
            raise InputError(
                f"model should be one that mlx_lm.load returns, but it is a {type(model).__name__}."
                " A folder or a name goes into the config, as model."
            )
        if not hasattr(tokenizer, "encode"):
            raise InputError("tokenizer should be the one that mlx_lm.load returns with the model.")
        check_trainable(getattr(model, "model_type", None))
        self.name = name or "the model"
        self._model = model
        self.config = dataclasses.asdict(model.args) if hasattr(model, "args") else {}
        is_wrapped = isinstance(tokenizer, TokenizerWrapper)
        self._tokenizer = tokenizer if is_wrapped else TokenizerWrapper(tokenizer)
        self._first = vars(model).get(_AS_FIRST_GIVEN) or _describe(model)
        self._warn_of_earlier_choices()

    @property
    def adapter_settings(self) -> Config | None:
        """The shape of the adapters that the model came with."""
        return self._first.settings

    @property
    def adapter(self) -> StoredWeights | None:
        """The values of the adapters that the model came with."""
        tensors = {name: mx.array(value) for name, value in self._first.tensors.items()}
        return StoredWeights(Path(self.name), tensors) if tensors else None

    def load(self) -> tuple[nn.Module, Path | None]:
        model = self._model
        vars(model)[_AS_FIRST_GIVEN] = self._first
        bases = [(path, _base(path, layer)) for path, layer in adapted_layers(model).items()]
        if bases:
            model.update_modules(tree_unflatten(bases))
        freeze(model)
        return model, None

    def _warn_of_earlier_choices(self) -> None:
        model = self._model
        if _AS_FIRST_GIVEN not in vars(model):
            if not self.adapter and 0 < len(trainable(model)) < len(_base_parameters(model)):
                notices.warn(
                    "partly-frozen",
                    "The model is partly frozen, but the config decides what trains.",
                )
        elif adapted_layers(model):
            notices.warn(
                "earlier-adapters",
                "The adapters of an earlier trainer are taken off the model. To train them further,"
                " name their folder in resume_adapter_file.",
            )
        elif trainable(model):
            notices.warn(
                "earlier-weights",
                "The model keeps what an earlier trainer has changed of its own weights. Load it"
                " again to start from the original ones.",
            )

    def identity(self) -> dict[str, str]:
        return {"loaded_model": self._first.fingerprint}

    def tokenizer(self) -> Any:
        return self._tokenizer

    def tokenizer_fingerprint(self) -> str:
        """Hash the tokenizer. One that cannot describe itself never finds rows in the cache."""
        inner = self._tokenizer._tokenizer
        whole = inner.backend_tokenizer.to_str() if inner.is_fast else uuid.uuid4()
        parts = whole, inner.chat_template, inner.special_tokens_map, self._tokenizer.eos_token_ids
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class _Description:
    """A model before any trainer changed it."""

    fingerprint: str
    settings: Config | None
    tensors: dict[str, mx.array]


def _describe(model: nn.Module) -> _Description:
    parameters = _base_parameters(model)
    digest = hashlib.sha256(repr([value.shape for value in parameters]).encode())
    for value in parameters[:: max(1, len(parameters) // _SAMPLED_TENSORS)]:
        digest.update(repr(value.reshape(-1)[:_SAMPLED_VALUES].tolist()).encode())
    layers = adapted_layers(model)
    tensors = {
        f"{path}.{name}": layer[name]
        for path, layer in layers.items()
        for name in ("lora_a", "lora_b", "m")
        if name in layer
    }
    return _Description(digest.hexdigest(), _settings(model) if layers else None, tensors)


def _base_parameters(model: nn.Module) -> list[mx.array]:
    leaves = tree_flatten(model.parameters())
    return [value for name, value in leaves if not re.search(r"\.(lora_a|lora_b|m)$", name)]


def _settings(model: nn.Module) -> Config:
    """Work out the settings that would give the model the adapters that it has."""
    shapes = set()
    for path, layer in adapted_layers(model).items():
        _base(path, layer)  # Refuses an adapter of an unknown kind.
        rank = layer.lora_a.shape[1]  # Of (inputs, rank), or for experts (experts, rank, inputs).
        shapes.add(("dora" if "m" in layer else "lora", rank, layer.scale))
    if len(shapes) > 1:
        raise InputError(
            "The model's adapters differ in type, rank or scale, which mlx-lm's adapter format"
            " cannot describe. Fuse them into the model, or load it without them."
        )
    [(kind, rank, scale)] = shapes
    is_adapted = [bool(adapted_layers(block)) for block in model.layers]
    num_layers = len(is_adapted) - is_adapted.index(True) if any(is_adapted) else -1
    keys = {id(layer): path for path, layer in adapted_layers(model).items()}
    for block in model.layers:  # Within a block, a key is the path from that block.
        keys |= {id(layer): key for key, layer in adapted_layers(block).items()}
    lora = {"rank": rank, "scale": scale, "keys": sorted(set(keys.values()))}
    return Config.model_validate(
        {"fine_tune_type": kind, "num_layers": num_layers, "lora_parameters": lora}
    )


def _base(path: str, adapter: nn.Module) -> nn.Module:
    """Return the layer that an adapter wraps."""
    base = adapter.get("linear", adapter.get("embedding"))
    if base is None:
        raise InputError(f"{path} has an adapter of its own kind. Load the model without it.")
    return base
