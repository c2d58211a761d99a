"""Read prompts into the caches that sampling goes on from."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import BatchKVCache, KVCache, RotatingKVCache, make_prompt_cache

from mlxtune.engine.batch import tile_edges
from mlxtune.engine.modality import forward, modality_of
from mlxtune.generation.cache_batch import CacheBatch
from mlxtune.generation.conversation_cache import Cache, ConversationCache, common_length
from mlxtune.generation.shared_keys import Pool, Slots

MOST_POOLED_LINES = 8  # Each line that is read at once takes a copy of one layer's keys.
_WORTH_SHARING_TOKENS = 8

# Some recurrent layers read the padding of a shorter line into their state. These do not.
RECURRENT_AND_PADDABLE = frozenset(
    {"granitemoehybrid", "lfm2", "mamba2", "qwen3_5", "qwen3_5_moe", "qwen3_next"}
)


@dataclass(frozen=True)
class Prompt:
    """The `tokens` to have in a `cache`, which has a start of them or is empty.

    Empty caches whose first `shared` tokens are the same read those once, and get one pool.
    """

    cache: ConversationCache
    tokens: list[int]
    shared: int

    @property
    def unread(self) -> list[int]:
        return self.tokens[len(self.cache.tokens) :]


def read_batch(model: nn.Module, prompts: list[list[int]], tile_tokens: int) -> Cache:
    """Return a batched cache with a line for each prompt. Equal prompts are read once."""
    wanted = [Prompt(ConversationCache(), tokens, len(tokens)) for tokens in prompts]
    batch = Reader(model, tile_tokens, merges=True).read(wanted)
    line_of = {cache: line for line, cache in enumerate(batch.lines)}
    batch.keep([line_of[prompt.cache] for prompt in wanted])
    return batch.layers


def read_one(model: nn.Module, prompt: list[int], tile_tokens: int) -> Cache:
    """Return the model's own kind of cache for a single prompt."""
    wanted = Prompt(ConversationCache(), prompt, len(prompt))
    return Reader(model, tile_tokens, merges=False).read([wanted]).layers


@dataclass(frozen=True)
class Reader:
    """Reads what caches lack. Without `merges`, it takes one prompt and makes no batched cache.

    The layers with the `pooled` numbers keep their keys and values in pools.
    """

    model: nn.Module
    tile_tokens: int
    merges: bool
    pooled: Collection[int] = ()

    def read(self, prompts: Sequence[Prompt]) -> CacheBatch:
        """Return a batch of the prompts' caches, in any order."""
        for prompt in prompts:
            if not prompt.cache.layers and not prompt.shared:
                self._start_empty(prompt.cache)
        fresh = [prompt for prompt in prompts if not prompt.cache.layers]
        going_on = [prompt for prompt in prompts if prompt.cache.layers]
        batches = []
        if fresh:
            batches.append(self._read_shared_starts(fresh))
            if any(p.shared < len(p.tokens) or _wants_copy(p) for p in fresh):
                _hand_back(batches.pop(), {p.cache: p.tokens[: p.shared] for p in fresh})
                going_on += fresh
        if going_on:
            for prompt in filter(_wants_copy, going_on):
                self._copy_where_settled(prompt)
            batches.append(self._read_on(going_on))
        return _joined(batches)

    def _read_shared_starts(self, prompts: list[Prompt]) -> CacheBatch:
        """Read the `shared` tokens of empty caches, once for all that have the same."""
        groups: dict[tuple[int, ...], list[ConversationCache]] = {}
        for prompt in prompts:
            groups.setdefault(tuple(prompt.tokens[: prompt.shared]), []).append(prompt.cache)
        starts = self._begun([list(tokens) for tokens in groups])
        members = {start.cache: group for start, group in zip(starts, groups.values(), strict=True)}
        batch = self._read_on(starts)
        first_lines = batch.lines
        batch.keep([index for index, line in enumerate(first_lines) for _ in members[line]])
        batch.lines = [member for line in first_lines for member in members[line]]
        for line in first_lines:
            if line.slots:
                for member in members[line]:
                    member.slots = line.slots.start(line.slots.length)
        return batch

    def _begun(self, prompts: list[list[int]]) -> list[Prompt]:
        """Make a cache for each prompt. A start that all have in common is read into it, once."""
        common = min(common_length(prompts[0], prompt) for prompt in prompts)
        is_worth_it = common * (len(prompts) - 1) > _WORTH_SHARING_TOKENS
        if not is_worth_it or modality_of(self.model).prefills_prompts_apart:
            return [Prompt(self._start_empty(ConversationCache()), tokens, 0) for tokens in prompts]
        root = self._start_empty(ConversationCache())
        self._read_apart([Prompt(root, prompts[0][:common], 0)])
        begun = []
        for tokens in prompts:
            cache = ConversationCache()
            cache.tokens = root.tokens
            cache.layers = root.layers  # They are only merged, which copies them.
            if root.slots:
                cache.slots = root.slots.in_new_pool(capacity=len(tokens))
            begun.append(Prompt(cache, tokens, 0))
        return begun

    def _start_empty(self, cache: ConversationCache) -> ConversationCache:
        cache.layers = [
            None if number in self.pooled else layer
            for number, layer in enumerate(make_prompt_cache(self.model))
        ]
        if self.pooled:
            cache.slots = Slots(Pool())
        return cache

    def _copy_where_settled(self, prompt: Prompt) -> None:
        cache = prompt.cache
        cache.drop_copy()  # This frees the old one before the new one is read.
        self._read_apart([Prompt(cache, prompt.tokens[: cache.settled], 0)])
        cache.make_copy()

    def _read_on(self, prompts: list[Prompt]) -> CacheBatch:
        """Read the rest of each prompt, as many at once as fill a tile."""
        if not self.merges or modality_of(self.model).prefills_prompts_apart:
            self._read_apart(prompts)
            return CacheBatch([prompt.cache for prompt in prompts], self.merges)
        may_pad = getattr(self.model, "model_type", None) in RECURRENT_AND_PADDABLE or all(
            isinstance(layer, KVCache | RotatingKVCache | None) for layer in prompts[0].cache.layers
        )
        waiting = sorted(prompts, key=lambda prompt: len(prompt.unread), reverse=True)
        batches = []
        while waiting:
            width = len(waiting[0].unread)
            lines = max(1, self.tile_tokens // width) if width else len(waiting)
            if self.pooled and width:
                lines = min(lines, MOST_POOLED_LINES)
            # A window's cache refuses to pad a single token.
            shortest = 1 if may_pad and width > 1 else width
            lines = sum(len(prompt.unread) >= shortest for prompt in waiting[:lines])
            batches.append(self._read_side_by_side(waiting[:lines]))
            batches = [_joined(batches)]
            waiting = waiting[lines:]
        return batches[0]

    def _read_side_by_side(self, prompts: list[Prompt]) -> CacheBatch:
        unread = [prompt.unread for prompt in prompts]
        lengths = [len(tokens) for tokens in unread]
        padding = [max(lengths) - length for length in lengths]
        tokens = np.array([line + [0] * n for line, n in zip(unread, padding, strict=True)])
        batch = CacheBatch([prompt.cache for prompt in prompts], merges=True)
        batch.reserve([len(p.tokens) + n for p, n in zip(prompts, padding, strict=True)])
        if any(padding):
            for layer in batch.own_layers:
                layer.prepare(lengths=lengths, right_padding=padding)
        with _without_spare_room(batch.own_layers):
            for start in range(0, max(lengths), self.tile_tokens):
                tile = tokens[:, start : start + self.tile_tokens]
                with batch.reading(tile.shape[1]) as cache:
                    forward(self.model, tile, cache, None)
                batch.evaluate()
        if any(padding):
            for layer in batch.own_layers:
                layer.finalize()
            for slots, prompt in zip(batch.slots, prompts, strict=False):
                slots.length = len(prompt.tokens)
            batch.evaluate()  # Frees the lines as they were before they were aligned.
        return batch

    def _read_apart(self, prompts: list[Prompt]) -> None:
        """Read each prompt into its own cache, tile by tile."""
        tiles = [_tiles_of(prompt, self.tile_tokens) for prompt in prompts]
        # A vision tower is told of all the images at once, so that it is loaded once.
        images = iter(modality_of(self.model).inputs_at(tile for own in tiles for tile in own))
        for prompt, own_tiles in zip(prompts, tiles, strict=True):
            batch = CacheBatch([prompt.cache], merges=False)
            batch.reserve([len(prompt.tokens)])
            for history, width in own_tiles:
                with batch.reading(width) as cache:
                    forward(self.model, history[:, -width:], cache, next(images, None))
                batch.evaluate()
            batch.hand_back(0, prompt.tokens)


def _wants_copy(prompt: Prompt) -> bool:
    cache = prompt.cache
    return cache.copied_at < cache.settled and len(cache.tokens) <= cache.settled


def _hand_back(batch: CacheBatch, tokens: dict[ConversationCache, list[int]]) -> None:
    for index, line in enumerate(batch.lines):
        batch.hand_back(index, tokens[line])


def _joined(batches: list[CacheBatch]) -> CacheBatch:
    first, *others = batches
    for other in others:
        first.extend(other)
    return first


def _tiles_of(prompt: Prompt, tile_tokens: int) -> list[tuple[np.ndarray, int]]:
    """Return each tile that is still to be read, as its line from the start and its width."""
    known = len(prompt.cache.tokens)
    line = np.array([prompt.tokens], np.int64)
    edges = pairwise(tile_edges(line[:, known:], tile_tokens))
    return [(line[:, : known + end], end - start) for start, end in edges if start < end]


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
