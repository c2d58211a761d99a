"""mlx-lm's adapter format: `adapters.safetensors` and `adapter_config.json`."""

import json
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlxtune import notices
from mlxtune.atomic import replacing
from mlxtune.config import Config
from mlxtune.config.remembered import Reader, stored_config
from mlxtune.config.stored import FORMAT_VERSION, SHORT_KEYS, read_stored, settings_file
from mlxtune.engine.modality import modality_of
from mlxtune.engine.trees import trainable
from mlxtune.errors import InputError, first_line
from mlxtune.model.attach import adapted_layers, adapter_keys

WEIGHTS_FILE = "adapters.safetensors"
METADATA = {"format": "mlx", "mlxtune_format_version": "1"}
_OTHER_HALF = {"lora_a": "lora_b", "lora_b": "lora_a"}


@dataclass(frozen=True)
class StoredWeights:
    """The tensors of an adapter file. They stay readable if the file is moved afterwards."""

    path: Path
    tensors: dict[str, mx.array]

    @classmethod
    def open(cls, path: Path) -> "StoredWeights":
        """Open an adapter file, or the one in a folder."""
        path = path / WEIGHTS_FILE if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"There is no adapter file {path}. Check the path.")
        try:
            tensors = mx.load(str(path), format="safetensors")
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{path} is not a whole safetensors file ({first_line(error)}). Use another save."
            ) from None
        assert isinstance(tensors, dict)
        return cls(path, tensors)

    def check_shapes(self, model: nn.Module) -> None:
        """Refuse tensors that the model has no place for, which mlx-lm would pass over."""
        wanted = trainable(model)
        if not self.tensors:
            raise InputError(f"{self.path} holds no tensors. Use another save.")
        for name, tensor in self.tensors.items():
            layer, _, part = name.rpartition(".")
            if part in _OTHER_HALF and f"{layer}.{_OTHER_HALF[part]}" not in self.tensors:
                raise InputError(
                    f"{self.path} holds {name}, but lacks {layer}.{_OTHER_HALF[part]}. Use another"
                    " save."
                )
            if name not in wanted:
                raise InputError(
                    f"{self.path} holds {name}, which this run does not train. Use the model,"
                    " fine_tune_type, num_layers and keys that it was trained with."
                )
            if tensor.shape != wanted[name].shape:
                raise InputError(
                    f"{self.path}: {name} has shape {tensor.shape}, but this run needs"
                    f" {wanted[name].shape}. Use the model and rank that it was trained with."
                )

    def load_into(self, model: nn.Module) -> None:
        """Set the model's trainable parameters to these tensors, in the types that it has."""
        wanted = trainable(model)
        missing = len(wanted) - len(self.tensors)
        if missing:
            notices.warn(
                "adapter-lacks-tensors",
                f"{self.path} lacks {missing} of the trained tensors; they start anew.",
            )
        converted = [
            (name, tensor.astype(wanted[name].dtype)) for name, tensor in self.tensors.items()
        ]
        model.load_weights(converted, strict=False)


def save_weights(tensors: dict[str, mx.array], path: Path) -> None:
    """Write an adapter file. It replaces an earlier one only once the device has finished."""
    with replacing(path) as partial:
        mx.save_safetensors(str(partial), tensors, METADATA)
        mx.synchronize()


def settings_text(config: Config, model: nn.Module) -> str:
    """Return all the run's settings as mlx-lm stores them, with the adapted layers spelled out.

    mlx-vlm reads only the whole paths of those layers, and mlx-lm reads those too.
    """
    keys = adapter_keys(model)
    paths = modality_of(model).adapter_paths(list(adapted_layers(model)))
    stored = config.model_dump(mode="json")
    del stored["run_record"]["prompt_format"]["template"]  # It has a file of its own.
    del stored["allow_changed_base"]
    stored["mlxtune_format_version"] = FORMAT_VERSION
    stored["mlxtune_working_directory"] = str(Path.cwd())
    stored["lora_parameters"]["keys"] = sorted(paths) or keys or None
    if paths:
        stored[SHORT_KEYS] = keys
    if not config.names_data:  # The rows were passed from Python.
        stored["data"] = None
    return json.dumps(stored, indent=2, sort_keys=True) + "\n"


def read_config(place: Path, read: Reader = read_stored) -> Config:
    """Read the settings that the adapter at `place` was trained with, by mlxtune or mlx-lm."""
    if config := stored_config(place, read):
        return config
    raise InputError(
        f"There is no {settings_file(place)}. Point adapter_path at a trained adapter, or leave it"
        ' empty ("") to test the base model.'
    )
