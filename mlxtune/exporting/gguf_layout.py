"""Where llama.cpp expects a model's numbers: the tensors' names, and their rows and columns.

Rows and columns are only moved, so the same functions serve for floats and for quantized blocks.
"""

from functools import cache

import gguf
import numpy as np
from gguf import MODEL_ARCH

from mlxtune.exporting.gguf_families import Description

# mlx-lm's names, and those under which the `gguf` package finds the same tensors.
_SYNONYMS = {
    "language_model.": "",
    ".switch_mlp.": ".experts.",
    ".experts.switch_glu.": ".mlp.experts.",
    ".dt_bias": ".dt_proj.bias",
    ".layer_scalar": ".layer_scalar.weight",
    ".router.scale": ".router.proj.scale",
    ".router.per_expert_scale": ".mlp.experts.down_proj.scale",
}


def gguf_name(name: str, description: Description) -> str | None:
    """Return llama.cpp's name for one of mlx-lm's parameters, if it has one."""
    for ours, theirs in _SYNONYMS.items():
        name = name.replace(ours, theirs)
    architecture = description.architecture
    if ".mlp.experts." in name:  # The package lists Gemma 4's experts only as one joint tensor.
        architecture = MODEL_ARCH.QWEN3MOE
    names = _names(architecture, description.args.num_hidden_layers)
    return names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))


@cache
def _names(architecture: MODEL_ARCH, layers: int) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(architecture, layers)


def with_rows_in_order(name: str, array: np.ndarray, description: Description) -> np.ndarray:
    """Put the rows of the parameter `name`, which are its layer's outputs, in llama.cpp's order."""
    args = description.args
    is_rotated = ".q_proj." in name or ".k_proj." in name
    if is_rotated and description.architecture is MODEL_ARCH.LLAMA and not args.rope_traditional:
        return _halves_interleaved(array, description.head_size)
    if ".linear_attn." not in name or ".norm." in name or ".out_proj." in name:
        return array
    first_value = 0
    if ".in_proj_qkv." in name or ".conv1d." in name:  # Queries and keys come first, and stay.
        first_value = 2 * args.linear_num_key_heads * args.linear_key_head_dim
    return np.concatenate([array[:first_value], _tiled(array[first_value:], description)])


def with_columns_in_order(name: str, array: np.ndarray, description: Description) -> np.ndarray:
    """Put the columns of a matrix, which are its layer's inputs, in llama.cpp's order."""
    if not columns_moved_together(name, description):
        return array
    return _tiled(array.T, description).T


def columns_moved_together(name: str, description: Description) -> int | None:
    """Return the width of the runs in which a matrix's columns are moved, if they are."""
    return description.args.linear_value_head_dim if ".linear_attn.out_proj." in name else None


def with_constants_applied(name: str, array: np.ndarray, description: Description) -> np.ndarray:
    """Do to a parameter what mlx-lm does at each call, and llama.cpp expects to be done."""
    if name.endswith(".A_log"):
        return -np.exp(array)
    if description.architecture is MODEL_ARCH.GEMMA3 and name.endswith("norm.weight"):
        scale = description.query_scale if ".q_norm." in name else 1
        return (1 + array) * scale
    return array


def _halves_interleaved(rows: np.ndarray, head_size: int) -> np.ndarray:
    """Interleave the two halves of each head.

    For llama, llama.cpp rotates neighbouring pairs where others rotate a head's two halves.
    """
    halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)


def _tiled(rows: np.ndarray, description: Description) -> np.ndarray:
    """Reorder the value heads of a linear attention layer.

    Qwen3.5 groups value heads by their key head. llama.cpp takes one of each group in turn.
    """
    key_heads = description.args.linear_num_key_heads
    groups = rows.reshape(key_heads, description.args.linear_num_value_heads // key_heads, -1)
    return groups.swapaxes(0, 1).reshape(rows.shape)
