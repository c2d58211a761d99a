"""The caches of the sequences that run through a model together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList

from mlxtune.generation import shared_keys
from mlxtune.generation.conversation_cache import Cache, ConversationCache, arrays_of


class CacheBatch:
    """Takes over the layers of its `lines`, and joins them into mlx-lm's batched caches.

    Without `merges` there is one line, which keeps the model's own kind of cache.
    """

    def __init__(self, lines: Sequence[ConversationCache], merges: bool) -> None:
        self.lines = list(lines)
        self._merges = merges
        self.layers: Cache = list(lines[0].layers)
        if merges:
            self.layers = [
                None if parts[0] is None else parts[0].merge(parts)
                for parts in zip(*(line.layers for line in lines), strict=True)
            ]
        for line in lines:
            line.tokens = []
            line.layers = []

    @property
    def own_layers(self) -> Cache:
        """The layers that are not in a pool."""
        return [layer for layer in self.layers if layer is not None]

    @property
    def slots(self) -> list[shared_keys.Slots]:
        return [line.slots for line in self.lines if line.slots]

    def evaluate(self) -> None:
        """Compute what the caches hold, and not the logits."""
        pools = [pool.layers for pool, _ in shared_keys.by_pool(self.slots)]
        mx.eval(arrays_of(self.layers), pools)

    @contextmanager
    def reading(self, width: int) -> Iterator[Cache]:
        """Give the `cache` argument for a call of the model on `width` tokens of each line."""
        if not self.slots:
            yield self.layers
            return
        yield self._with_pools(shared_keys.Reading(self.slots, width))
        for slots in self.slots:
            slots.length += width

    @contextmanager
    def decoding(self) -> Iterator[Cache]:
        """Give the `cache` argument for a step of decoding."""
        if not self.slots:
            yield self.layers
            return
        call = shared_keys.Decoding(self.slots)
        with call.attending():
            yield self._with_pools(call)
        for slots in self.slots:
            slots.length += 1

    def reserve(self, lengths: Sequence[int]) -> None:
        """See that each line has slots for so many tokens, if it has a pool."""
        wanted: dict[shared_keys.Pool, dict[shared_keys.Slots, int]] = {}
        for slots, length in zip(self.slots, lengths, strict=False):
            wanted.setdefault(slots.pool, {})[slots] = length
        for pool, members in wanted.items():
            pool.reserve(members)

    def keep(self, indices: list[int]) -> None:
        """Keep these lines, in this order. A line may come more than once."""
        if indices != list(range(len(self.lines))):
            for layer in self.own_layers:
                layer.filter(indices)
            self.lines = [self.lines[index] for index in indices]

    def extend(self, other: "CacheBatch") -> None:
        for layer, more in zip(self.own_layers, other.own_layers, strict=True):
            layer.extend(more)
        self.lines += other.lines
        other.layers = []

    def hand_back(self, index: int, tokens: list[int]) -> None:
        """Give a line its layers, which have these tokens by now. It must not run here again."""
        line = self.lines[index]
        if self._merges:
            line.layers = [
                None if layer is None else _detached(layer.extract(index)) for layer in self.layers
            ]
            mx.eval(arrays_of(line.layers))  # Until then they would hold the whole batch.
        else:
            line.layers = self.layers
        if line.slots:
            line.slots = line.slots.start(len(tokens))
        line.tokens = tokens

    def _with_pools(self, call: shared_keys.Reading | shared_keys.Decoding) -> Cache:
        return [
            shared_keys.PooledLayer(call, number) if layer is None else layer
            for number, layer in enumerate(self.layers)
        ]


def _detached(layer: Any) -> Any:
    """Copy a recurrent state, which mlx-lm extracts as a view that holds the whole batch's."""
    if isinstance(layer, CacheList):
        layer.caches = tuple(map(_detached, layer.caches))
    elif isinstance(layer, ArraysCache):
        layer.cache = [mx.contiguous(state) for state in layer.cache]
    return layer
