"""A LoRA adapter that llama.cpp loads on a GGUF file of the same base model."""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from mlxtune.errors import InputError
from mlxtune.exporting import gguf_layout
from mlxtune.exporting.gguf_families import Description, architecture_of
from mlxtune.exporting.gguf_file import declare_tensor, write_file
from mlxtune.exporting.trained import Trained
from mlxtune.model import lora

_INSTEAD = "Use --format gguf or --format merged, which write the whole model."


def gguf_adapter_writer(trained: Trained) -> Callable[[Path], None]:
    """Check that llama.cpp can take the adapter, and return a function that writes its file."""
    architecture = architecture_of(trained.files)
    if trained.config.fine_tune_type != "lora":
        raise InputError(
            f"llama.cpp takes only LoRA, and this is {trained.config.fine_tune_type}. {_INSTEAD}"
        )
    tensors = _tensors(trained, architecture)
    alpha = trained.config.lora_parameters.scale * trained.config.lora_parameters.rank

    def write(path: Path) -> None:
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, tensor in tensors.items():
            declare_tensor(writer, name, tensor.shape, gguf.GGMLQuantizationType.F32)
        write_file(writer, tensors.values())

    return write


def _tensors(trained: Trained, architecture: gguf.MODEL_ARCH) -> dict[str, np.ndarray]:
    """Return the adapter's matrices, with llama.cpp's names and in its order of rows."""
    layers = trained.layers("llama.cpp")
    base = trained.base()
    description = Description(architecture, getattr(base, "language_model", base).args)
    tensors = {}
    for path, layer in layers.items():
        weight = f"{path}.weight"
        name = gguf_layout.gguf_name(weight, description)
        if not name or isinstance(layer, lora.LoRAEmbedding):
            raise InputError(f"llama.cpp has no place for the adapter of {path}. {_INSTEAD}")
        down, up = np.array(layer.lora_a, np.float32), np.array(layer.lora_b, np.float32)
        if not isinstance(layer, lora.LoRASwitchLinear):
            down, up = down.T, up.T
        tensors[f"{name}.lora_a"] = gguf_layout.with_columns_in_order(weight, down, description)
        tensors[f"{name}.lora_b"] = gguf_layout.with_rows_in_order(weight, up, description)
    return tensors
