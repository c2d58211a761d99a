"""A LoRA adapter that llama.cpp and Ollama load on a GGUF file of the same base model."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from mlxtune.errors import InputError
from mlxtune.exporting.trained import Trained
from mlxtune.model import lora
from mlxtune.model.files import ModelFiles

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
}
_INSTEAD = "Use --format merged, and convert that with llama.cpp's convert_hf_to_gguf.py."


def gguf_writer(trained: Trained) -> Callable[[Path], None]:
    """Check that llama.cpp can take the adapter, and return a function that writes its file."""
    model_type = trained.files.config["model_type"]
    if model_type not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise InputError(
            f"--format gguf is for {known}, and this model is {model_type}. {_INSTEAD}"
        )
    if trained.config.fine_tune_type != "lora":
        raise InputError(
            f"llama.cpp takes only LoRA, and this is {trained.config.fine_tune_type}. {_INSTEAD}"
        )
    architecture = _ARCHITECTURES[model_type]
    tensors = _tensors(trained, architecture)
    alpha = trained.config.lora_parameters.scale * trained.config.lora_parameters.rank

    def write(path: Path) -> None:
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, tensor in tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(tensor).view(_CheckedArray))
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    return write


def _tensors(trained: Trained, architecture: gguf.MODEL_ARCH) -> dict[str, np.ndarray]:
    """Return the adapter's matrices, with llama.cpp's names and in its order of rows."""
    files = trained.files
    names = gguf.get_tensor_name_map(architecture, files.setting("num_hidden_layers"))
    tensors = {}
    for path, layer in trained.layers("llama.cpp").items():
        name = names.get_name(path.removeprefix("language_model.").replace("switch_mlp", "experts"))
        if not name or isinstance(layer, lora.LoRAEmbedding):
            raise InputError(f"llama.cpp has no place for the adapter of {path}. {_INSTEAD}")
        down, up = np.array(layer.lora_a), np.array(layer.lora_b)
        if not isinstance(layer, lora.LoRASwitchLinear):
            down, up = down.T, up.T
        is_rotated = architecture is gguf.MODEL_ARCH.LLAMA and path.endswith(("q_proj", "k_proj"))
        if is_rotated and not files.setting("rope_traditional"):
            up = _interleaved(up, files)
        if ".linear_attn." in path:
            down, up = _in_tiled_order(path, down, up, files)
        tensors[f"{name}.weight.lora_a"] = down
        tensors[f"{name}.weight.lora_b"] = up
    return tensors


class _CheckedArray(np.ndarray):
    """An array that raises if it cannot be written.

    gguf writes with `tofile`, and NumPy's own ignores a failure to write its last buffer.
    """

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.tobytes())


def _in_tiled_order(
    path: str, down: np.ndarray, up: np.ndarray, files: ModelFiles
) -> tuple[np.ndarray, np.ndarray]:
    """Reorder the value heads of a linear attention layer for llama.cpp.

    Qwen3.5 groups value heads by their key head. llama.cpp takes one of each group in turn.
    """
    key_heads = files.setting("linear_num_key_heads")
    value_heads = files.setting("linear_num_value_heads")

    def tiled(rows: np.ndarray) -> np.ndarray:
        groups = rows.reshape(key_heads, value_heads // key_heads, -1)
        return groups.swapaxes(0, 1).reshape(rows.shape)

    if path.endswith("out_proj"):
        return tiled(down.T).T, up
    first_value = 0
    if path.endswith("in_proj_qkv"):  # The queries and the keys come first, and stay in order.
        first_value = 2 * key_heads * files.setting("linear_key_head_dim")
    return down, np.concatenate([up[:first_value], tiled(up[first_value:])])


def _interleaved(rows: np.ndarray, files: ModelFiles) -> np.ndarray:
    """Interleave the two halves of each head.

    For llama, llama.cpp rotates neighbouring pairs where others rotate a head's two halves.
    """
    head_size = files.setting("head_dim")
    if not head_size:
        head_size = files.setting("hidden_size") // files.setting("num_attention_heads")
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[-1])
    return halves.swapaxes(1, 2).reshape(rows.shape)
