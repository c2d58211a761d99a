"""NEFTune: uniform noise on the token embeddings while training (arXiv 2310.05914)."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.engine.batch import Batch
from mlxtune.engine.patches import intercept, original
from mlxtune.engine.tile import Tile
from mlxtune.layers import embedding_table


def with_noise(batch: Batch, alpha: float, lengths: Sequence[int]) -> Batch:
    """Give the batch noise within alpha / sqrt(a row's length x the embedding's width)."""
    return replace(batch, noise=alpha / np.sqrt(lengths)) if alpha else batch


def noisy_embeddings(model: nn.Module, batch: Batch, tile: Tile) -> AbstractContextManager[None]:
    """Have the model's embedding add the batch's noise, if it has any, to this tile."""
    if batch.noise is None:
        return nullcontext()
    bounds = batch.noise[tile.owners].reshape(-1, tile.lines).mean(axis=0)

    def embed(table: nn.Module, tokens: mx.array) -> mx.array:
        found = original(table, tokens)
        scale = mx.array(bounds, mx.float32)[:, None, None] / found.shape[-1] ** 0.5
        return found + (mx.random.uniform(-1, 1, found.shape) * scale).astype(found.dtype)

    return intercept([embedding_table(model)], embed)
