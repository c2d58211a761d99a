"""The little that differs between MLX's back ends."""

import mlx.core as mx
import mlx.nn as nn

from mlxtune import blas, notices
from mlxtune.layers import embedding_table


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def on_cpu() -> bool:
    return not on_gpu()


def default_tile_tokens(model: nn.Module) -> int:
    """Choose the smallest tile that keeps the device busy.

    A GPU needs about 512 tokens for a block of an 8B model, more for a smaller block, and more
    again for experts, which each see a fraction of the tokens.
    """
    if on_cpu():
        # A scan there keeps its whole state for every token, and is no faster for a longer tile.
        return 64 if any("A_log" in module for module in model.modules()) else 256
    if any(hasattr(module, "num_experts") for module in model.layers[-1].modules()):
        return 2048
    width = embedding_table(model)(mx.array([0])).shape[-1]
    if width >= 3072:
        return 512
    if width >= 1536:
        return 1024
    return 2048


def tile_cost() -> int:
    """Return what one more pass over the weights costs, in positions.

    It is more on a GPU, which idles on small products.
    """
    return 24 if on_cpu() else 256


def warn_if_slow() -> None:
    """Tell the user if MLX runs on the CPU without a fast BLAS."""
    if on_cpu() and blas.REMEDY:
        notices.warn(
            "slow-blas", f"Matrix products will be about 20 times too slow: {blas.REMEDY}."
        )
