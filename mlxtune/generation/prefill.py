"""Read prompts into the caches that sampling goes on from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import PromptProcessingBatch
from mlx_lm.models.cache import BatchKVCache, KVCache, RotatingKVCache, make_prompt_cache

from mlxtune.engine.batch import tile_edges
from mlxtune.engine.modality import forward, modality_of

_WORTH_SHARING_TOKENS = 8

Cache = list[Any]
"""One of mlx-lm's caches for each layer."""

_Prompt = tuple[int, ...]
_Tile = tuple[Cache, np.ndarray, int]  # Its cache, its line from the start, and its width.


def read_batch(model: nn.Module, prompts: list[list[int]], tile_tokens: int) -> Cache:
    """Return a batched cache with a line for each prompt. Equal prompts are read once."""
    distinct = sorted(dict.fromkeys(map(tuple, prompts)), key=len, reverse=True)
    if modality_of(model).prefills_prompts_apart:
        cache = _merged(_read_apart(model, distinct, tile_tokens))
    else:
        cache = _read_side_by_side(model, distinct, tile_tokens)
    line_of = {prompt: line for line, prompt in enumerate(distinct)}
    for layer in cache:
        layer.filter([line_of[tuple(prompt)] for prompt in prompts])
    return cache


def read_one(model: nn.Module, prompt: list[int], tile_tokens: int) -> Cache:
    """Return the model's own kind of cache for a single prompt."""
    [cache] = _read_apart(model, [tuple(prompt)], tile_tokens)
    return cache


def read_on(
    model: nn.Module, cache: Cache, prompt: list[int], known: int, tile_tokens: int
) -> None:
    """Read the rest of a prompt into a cache that has its first `known` tokens."""
    _read_tiles(model, _tiles_of(cache, prompt, known, tile_tokens))


def _read_side_by_side(model: nn.Module, prompts: list[_Prompt], tile_tokens: int) -> Cache:
    """Read as many prompts at once as fill a tile. The start that all share is read only once."""

    def read(lines: list[list[int]], past: Cache) -> PromptProcessingBatch:
        batch = PromptProcessingBatch(
            model, uids=[0] * len(lines), caches=[past] * len(lines), prefill_step_size=tile_tokens
        )
        with _without_spare_room(batch.prompt_cache):
            batch.prompt(lines)
        return batch

    past = make_prompt_cache(model)
    # Some recurrent layers would read the padding of a shorter line into their state.
    may_pad = all(isinstance(layer, KVCache | RotatingKVCache) for layer in past)
    shared = _tokens_to_share(prompts)
    if shared:
        past = read([list(prompts[0][:shared])], past).extract_cache(0)
    cache: Cache = []
    waiting = [list(prompt[shared:]) for prompt in prompts]
    while waiting:
        lines = max(1, tile_tokens // max(1, len(waiting[0])))
        if not may_pad or len(waiting[0]) == 1:  # A window's cache refuses to pad a single token.
            lines = sum(len(line) == len(waiting[0]) for line in waiting[:lines])
        more = read(waiting[:lines], past).prompt_cache
        waiting = waiting[lines:]
        if cache:
            for layer, more_lines in zip(cache, more, strict=True):
                layer.extend(more_lines)
        else:
            cache = more
    return cache


@contextmanager
def _without_spare_room(cache: Cache) -> Iterator[None]:
    """Let a cache grow by just what is read, and not by 256 tokens at a time.

    Lines are copied several times as they are aligned and joined. For short prompts, most of what
    is copied would be empty.
    """
    layers = [layer for layer in cache if isinstance(layer, BatchKVCache)]
    for layer in layers:
        layer.step = 1
    yield
    for layer in layers:
        layer.step = BatchKVCache.step


def _tokens_to_share(prompts: list[_Prompt]) -> int:
    """Return the length of the prompts' common start, or 0 if it is not worth reading apart."""
    length = 0
    for column in zip(*prompts, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    saved_tokens = length * (len(prompts) - 1)
    return length if saved_tokens > _WORTH_SHARING_TOKENS else 0


def _read_apart(model: nn.Module, prompts: list[_Prompt], tile_tokens: int) -> list[Cache]:
    """Read each prompt into a cache of its own, tile by tile."""
    caches = [make_prompt_cache(model) for _ in prompts]
    tiles = []
    for cache, prompt in zip(caches, prompts, strict=True):
        tiles += _tiles_of(cache, prompt, 0, tile_tokens)
    _read_tiles(model, tiles)
    return caches


def _tiles_of(cache: Cache, prompt: Sequence[int], known: int, tile_tokens: int) -> list[_Tile]:
    line = np.array([prompt], np.int64)
    edges = pairwise(tile_edges(line[:, known:], tile_tokens))
    return [(cache, line[:, : known + end], end - start) for start, end in edges if start < end]


def _read_tiles(model: nn.Module, tiles: list[_Tile]) -> None:
    image_inputs = modality_of(model).inputs_at((history, width) for _, history, width in tiles)
    for number, (cache, history, width) in enumerate(tiles):
        images = image_inputs[number] if image_inputs else None
        forward(model, history[:, -width:], cache, images)
        mx.eval([layer.state for layer in cache])  # The logits are never computed.


def _merged(caches: list[Cache]) -> Cache:
    return [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
