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
    files, shape = trained.files, trained.shape
    if (model_type := files.config["model_type"]) not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise InputError(
            f"--format gguf is for {known}, and this model is {model_type}. {_INSTEAD}"
        )
    if shape.fine_tune_type != "lora":
        raise InputError(
            f"llama.cpp takes only LoRA, and this is {shape.fine_tune_type}. {_INSTEAD}"
        )
    architecture = _ARCHITECTURES[model_type]
    names = gguf.get_tensor_name_map(architecture, files.setting("num_hidden_layers"))
    tensors: dict[str, np.ndarray] = {}
    for path, layer in trained.layers("llama.cpp").items():
        name = names.get_name(path.removeprefix("language_model.").replace("switch_mlp", "experts"))
        if not name or isinstance(layer, lora.LoRAEmbedding):
            raise InputError(f"llama.cpp has no place for the adapter of {path}. {_INSTEAD}")
        down, up = np.array(layer.lora_a), np.array(layer.lora_b)
        if not isinstance(layer, lora.LoRASwitchLinear):
            down, up = down.T, up.T
        rotated = architecture is gguf.MODEL_ARCH.LLAMA and path.endswith(("q_proj", "k_proj"))
        if rotated and not files.setting("rope_traditional"):
            heads = files.setting("num_attention_heads")
            up = _interleaved(
                up, files.setting("head_dim") or files.setting("hidden_size") // heads
            )
        if ".linear_attn." in path:
            down, up = _in_tiled_order(path, down, up, files)
        tensors |= {f"{name}.weight.lora_a": down, f"{name}.weight.lora_b": up}

    def write(path: Path) -> None:
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        alpha = shape.lora_parameters.scale * shape.lora_parameters.rank
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, tensor in tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(tensor).view(_CheckedArray))
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    return write


class _CheckedArray(np.ndarray):
    """gguf writes with `tofile`, and NumPy's own ignores a failure to write its last buffer."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.tobytes())


def _in_tiled_order(
    path: str, down: np.ndarray, up: np.ndarray, files: ModelFiles
) -> tuple[np.ndarray, np.ndarray]:
    """Qwen3.5 groups value heads by their key head. llama.cpp takes one of each group in turn."""
    keys, values = (files.setting(f"linear_num_{kind}_heads") for kind in ("key", "value"))

    def tiled(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(rows.shape)

    if path.endswith("out_proj"):
        return tiled(down.T).T, up
    start = 2 * keys * files.setting("linear_key_head_dim") * path.endswith("in_proj_qkv")
    return down, np.concatenate([up[:start], tiled(up[start:])])


def _interleaved(rows: np.ndarray, head_size: int) -> np.ndarray:
    """For llama, llama.cpp rotates neighbouring pairs where others rotate a head's two halves."""
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[-1])
    return halves.swapaxes(1, 2).reshape(rows.shape)
