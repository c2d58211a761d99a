"""NEFTune: uniform noise on the token embeddings while training (arXiv 2310.05914)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.model.lora import dense_weight


@contextmanager
def noisy_embeddings(model: nn.Module, alpha: float, lengths: Sequence[int]) -> Iterator[None]:
    """For a batch of rows with these `lengths`: noise within alpha / sqrt(length x width)."""
    if not alpha:
        yield
        return
    kinds = nn.Embedding | nn.QuantizedEmbedding
    tables = [
        m for path, m in model.named_modules() if isinstance(m, kinds) and "per_layer" not in path
    ]
    table = max(tables, key=lambda layer: dense_weight(layer).shape[0])
    cls: type = type(table)
    table.__dict__["_bounds"] = [alpha / length**0.5 for length in lengths]
    object.__setattr__(table, "__class__", _noisy(cls))
    try:
        yield
    finally:
        object.__setattr__(table, "__class__", cls)
        del table.__dict__["_bounds"]


@cache
def _noisy(cls: Any) -> type:
    def call(table: Any, tokens: mx.array) -> mx.array:
        found, bounds = cls.__call__(table, tokens), table.__dict__["_bounds"]
        if tokens.shape[0] != len(bounds):  # The head's stand-in tokens.
            return found
        scale = mx.array(bounds)[:, None, None] / found.shape[-1] ** 0.5
        return found + (mx.random.uniform(-1, 1, found.shape) * scale).astype(found.dtype)

    return type(cls.__name__, (cls,), {"__call__": call})
