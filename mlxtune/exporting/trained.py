"""A base model with a stored adapter on it. Nothing here reads weights: arrays stay lazy."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.config import Config
from mlxtune.config.remembered import on_another_base
from mlxtune.data.columns import with_strings_as_trained
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.engine.modality import modality_of
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError
from mlxtune.exporting.prompting import standalone_template
from mlxtune.model import adapter_files
from mlxtune.model.attach import adapted_layers, attach_all
from mlxtune.model.files import WEIGHTS, ModelFiles
from mlxtune.model.lora import Adapter
from mlxtune.places import SETTINGS_FILE


@dataclass(frozen=True)
class Trained:
    """What a run has left: the base model's files, the run's settings and its adapter.

    Only a model without a tokenizer has no `prompt_format`.
    """

    files: ModelFiles
    config: Config
    stored: adapter_files.StoredWeights
    prompt_format: PromptFormat | None

    @cached_property
    def template(self) -> str | None:
        """A chat template that prompts as training did, unless the model's own does."""
        return standalone_template(self.prompt_format) if self.prompt_format else None

    @cached_property
    def library(self) -> str:
        """The library that loads the model."""
        return modality_of(self.base()).library

    @property
    def is_quantized(self) -> bool:
        """Whether the run trained on a quantized base, from its files or by `q_bits`."""
        return bool(self.files.quantization or self.files.q_bits)

    @classmethod
    def open(cls, place: Path, model: str | None, trust_remote_code: bool) -> "Trained":
        """Open a run's folder, or one of the adapter files in it. `model` names another base."""
        run = place.parent if place.suffix == ".safetensors" and not place.is_dir() else place
        if not (run / SETTINGS_FILE).is_file():
            raise InputError(f"{run} has no {SETTINGS_FILE}. Name a run's adapter_path.")
        config = adapter_files.read_config(run)
        stored = adapter_files.StoredWeights.open(place)
        if not model and not (config.model and "model" in config.model_fields_set):
            raise InputError(f"{run / SETTINGS_FILE} names no model. Give it in --model.")
        config = with_strings_as_trained(config)
        if model:
            config = on_another_base(config, model)
        config = config.model_copy(update={"trust_remote_code": trust_remote_code})
        try:
            files = ModelFiles.base_of(config)
        except InputError as error:
            is_lost = not model and not Path(config.model).is_dir()
            advice = " --model names another place." if is_lost else ""
            raise InputError(f"{error}{advice}") from None
        files = files.in_bits(None if files.quantization else config.q_bits).as_asked(config)
        if not files.has_tokenizer:
            return cls(files, config, stored, None)
        return cls(files, config, stored, PromptFormat(config, files, files.tokenizer()))

    def base(self) -> nn.Module:
        """Load a new copy of the base model."""
        model, _ = self.files.load()
        return model

    def adapted(self, model: nn.Module) -> nn.Module:
        """Put the adapter on a `base`."""
        attach_all(model, self.config)
        self.stored.check_shapes(model)
        self.stored.load_into(model)
        return model

    def layers(self, wanted_by: str) -> dict[str, Adapter]:
        """Return the adapters by their layers' paths, for the program named in `wanted_by`."""
        if self.library != "mlx-lm":  # Only its names for layers are translated.
            raise InputError(
                f"A vision model's adapter cannot be written for {wanted_by}. mlx-vlm loads it as"
                " it is, and --format merged makes a model of it."
            )
        if self.config.fine_tune_type == "full":
            raise InputError(
                f"A full fine-tune is no adapter for {wanted_by}. Use --format merged."
            )
        return adapter_layers(self.adapted(self.base()))

    def base_tensors(self) -> tuple[Arrays, dict[str, str]]:
        """Return the tensors in the base model's files as they are, and the files' metadata."""
        tensors: Arrays = {}
        for file in sorted(self.files.fetch_weights().glob(WEIGHTS)):
            loaded: Any = mx.load(str(file), return_metadata=True)
            arrays, metadata = loaded
            tensors |= arrays
        return tensors, metadata


def adapter_layers(model: nn.Module) -> dict[str, Adapter]:
    """Return the model's adapters in the order of their paths. Refuse any that are not ours."""
    found = adapted_layers(model)
    foreign = [path for path, layer in found.items() if not isinstance(layer, Adapter)]
    if foreign:
        raise InputError(f"{foreign[0]} has an adapter of its own kind. Use mlx_lm.fuse for it.")
    return dict(sorted(found.items()))
