"""Read prompts into the batched caches that sampling goes on from."""

from itertools import pairwise, takewhile
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import PromptProcessingBatch
from mlx_lm.models.cache import make_prompt_cache

from mlxtune.engine.batch import tile_edges
from mlxtune.engine.modality import ImageInputs, forward, modality_of

_WORTH_SHARING = 8  # Tokens.


def prefilled(model: nn.Module, prompts: list[list[int]], tile_tokens: int) -> list[Any]:
    """A batch's caches. Equal prompts are read once."""
    distinct = sorted(dict.fromkeys(map(tuple, prompts)), key=len, reverse=True)
    read = _one_by_one if modality_of(model).prefills_prompts_apart else _side_by_side
    cache, places = read(model, distinct, tile_tokens), {p: line for line, p in enumerate(distinct)}
    for layer in cache:
        layer.filter([places[tuple(prompt)] for prompt in prompts])
    return cache


def after(model: nn.Module, prompts: list[list[int]]) -> list[ImageInputs]:
    """If the model takes images, how it sees each prompt's last token, and so all later ones."""
    return modality_of(model).inputs_at((np.array([prompt]), 1) for prompt in prompts)


def _side_by_side(model: nn.Module, distinct: list[tuple[int, ...]], tile_tokens: int) -> list[Any]:
    """The start that all of them share is read once too."""

    def read(lines: list[list[int]], past: list[Any]) -> PromptProcessingBatch:
        caches = [past] * len(lines)
        batch = PromptProcessingBatch(model, [0] * len(lines), caches, None, tile_tokens)
        batch.prompt(lines)
        return batch

    alike = takewhile(lambda column: len(set(column)) == 1, zip(*distinct, strict=False))
    shared, past = len([*alike]), make_prompt_cache(model)
    if shared := shared * (len(distinct) > 1 and shared > _WORTH_SHARING):
        past = read([list(distinct[0][:shared])], past).extract_cache(0)
    cache, waiting = list[Any](), [list(prompt[shared:]) for prompt in distinct]
    while waiting:
        lines = max(1, tile_tokens // max(1, len(waiting[0])))
        more, waiting = read(waiting[:lines], past).prompt_cache, waiting[lines:]
        for layer, others in zip(cache, more, strict=False):
            layer.extend(others)
        cache = cache or more
    return cache


def _one_by_one(model: nn.Module, distinct: list[tuple[int, ...]], tile_tokens: int) -> list[Any]:
    caches, tiles = [make_prompt_cache(model) for _ in distinct], []
    for cache, prompt in zip(caches, distinct, strict=True):
        line = np.array([prompt], np.int64)
        edges = tile_edges(line, tile_tokens)
        tiles += [(cache, line[:, :b], b - a) for a, b in pairwise(edges) if a < b]
    image_inputs = modality_of(model).inputs_at((history, width) for _, history, width in tiles)
    for (cache, _, _), images in zip(tiles, image_inputs, strict=True):
        forward(model, images.tokens, cache, images)
        mx.eval([layer.state for layer in cache])  # The logits are never computed.
    return [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
