"""The little that differs between MLX's back ends."""

import logging

import mlx.core as mx
import mlx.nn as nn

from mlxtune import blas
from mlxtune.layers import embedding_table

log = logging.getLogger(__name__)


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def on_cpu() -> bool:
    return not on_gpu()


def default_tile_tokens(model: nn.Module) -> int:
    """The smallest tile that keeps the device busy.

    A GPU needs about 512 tokens for a block of an 8B model, more for a smaller block, and more
    again for experts, which each see a fraction of the tokens.
    """
    if on_cpu():
        # A scan there keeps its whole state for every token, and is no faster for a longer tile.
        return 64 if any("A_log" in module for module in model.modules()) else 256
    if any(hasattr(module, "num_experts") for module in model.layers[-1].modules()):
        return 2048
    width = embedding_table(model)(mx.array([0])).shape[-1]
    return 512 if width >= 3072 else 1024 if width >= 1536 else 2048


def tile_cost() -> int:
    """What one more pass over the weights costs, in positions: a GPU idles on small products."""
    return 24 if on_cpu() else 256


def warn_if_slow() -> None:
    if on_cpu() and blas.REMEDY:
        log.warning("Matrix products will be about 20 times too slow: %s.", blas.REMEDY)
