"""Keys and values that several sequences share, so that a group holds one copy of its prompt.

A pool has a slot for each token that any of its sequences has read. Attention does not care about
the order of keys, so a sequence is just a list of slots. In decoding, the new tokens of a pool's
sequences are the queries of one call of attention, and a mask hides each one's siblings.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import create_attention_mask

from mlxtune.engine.patches import swapped

# Metal's kernel for decoding skips the keys that are masked. It takes up to 8 queries, and up to
# 32 together with the heads that share a key. Beyond that, MLX computes every score.
_MOST_QUERIES = 8
_MOST_QUERIES_FOR_A_KEY = 32


def with_spare_slots(slots: int) -> int:
    """Return the size that a pool gets for so many slots. The spare ones save it some copying."""
    return slots + slots // 16


class Pool:
    """The keys and the values of each layer, by its number, as (1, heads, `capacity`, dims)."""

    def __init__(self) -> None:
        self.layers: dict[int, list[mx.array]] = {}
        self.capacity = 0
        self.members: WeakSet[Slots] = WeakSet()  # Slots are free once no sequence has them.

    def is_used(self) -> np.ndarray:
        is_used = np.zeros(self.capacity, bool)
        for member in self.members:
            is_used[member.indices] = True
        return is_used

    def reserve(self, lengths: Mapping["Slots", int]) -> None:
        """See that each of these sequences has slots for so many tokens."""
        missing = {member: max(0, n - len(member.indices)) for member, n in lengths.items()}
        needed = int(self.is_used().sum()) + sum(missing.values())
        if not needed <= self.capacity <= 2 * needed:
            self.resize(with_spare_slots(needed))
        free = np.flatnonzero(~self.is_used())
        for member, count in missing.items():
            member.indices = np.concatenate([member.indices, free[:count]])
            free = free[count:]

    def resize(self, capacity: int) -> None:
        """Move the slots that are in use to the front of new arrays."""
        is_used = self.is_used()
        self.fill_from(self, np.flatnonzero(is_used), capacity)
        moved_to = np.cumsum(is_used) - 1
        for member in self.members:
            member.indices = moved_to[member.indices]

    def fill_from(self, source: "Pool", indices: np.ndarray, capacity: int) -> None:
        """Begin with these slots of the `source`, which may be this pool."""
        taken = mx.array(np.pad(indices, (0, capacity - len(indices))))
        for layer in source.layers:
            self.layers[layer] = [_gather(x, taken) for x in source.layers[layer]]
            mx.eval(self.layers[layer])  # Frees the old arrays, so only one layer is held twice.
        self.capacity = capacity

    def write(self, layer: int, indices: mx.array, new: Sequence[mx.array]) -> list[mx.array]:
        """Put keys and values into these slots, and return all that the layer has."""
        if layer not in self.layers:
            self.layers[layer] = [
                mx.zeros((1, x.shape[1], self.capacity, x.shape[3]), x.dtype) for x in new
            ]
        # Nothing else holds the old arrays, so MLX writes in place.
        self.layers[layer] = [
            mx.put_along_axis(stored, indices[None, None, :, None], x, axis=2)
            for stored, x in zip(self.layers[layer], new, strict=True)
        ]
        return self.layers[layer]


class Slots:
    """Where one sequence's tokens are in a pool. Those past its `length` are reserved for it."""

    def __init__(self, pool: Pool, indices: Sequence[int] | np.ndarray = ()) -> None:
        self.pool = pool
        self.indices = np.array(indices, np.int64)
        self.length = len(self.indices)
        pool.members.add(self)

    def start(self, length: int) -> "Slots":
        """Return a sequence that shares the first `length` tokens, and goes on by itself."""
        return Slots(self.pool, self.indices[:length])

    def in_new_pool(self, capacity: int) -> "Slots":
        """Return a copy that shares nothing."""
        pool = Pool()
        pool.fill_from(self.pool, self.indices[: self.length], capacity)
        return Slots(pool, np.arange(self.length))


def by_pool(lines: Sequence[Slots]) -> list[tuple[Pool, list[Slots]]]:
    """Return the runs of neighbouring lines that have the same pool."""
    return [(pool, list(run)) for pool, run in groupby(lines, lambda line: line.pool)]


class Reading:
    """One call of the model on `width` further tokens of each line, for which it has slots.

    Each layer gets a passing copy of the lines' keys and values, laid out as in mlx-lm's batches.
    """

    def __init__(self, lines: Sequence[Slots], width: int) -> None:
        self.offset = _offset_of(lines)
        self._pools = [line.pool for line in lines]
        self._longest = max(line.length for line in lines)
        self._padding = [self._longest - line.length for line in lines]
        self._new = [mx.array(line.indices[line.length : line.length + width]) for line in lines]
        self._all = [
            mx.array(np.pad(line.indices[: line.length + width], (padding, 0)))
            for line, padding in zip(lines, self._padding, strict=True)
        ]

    def mask(self, width: int, return_array: bool, window_size: int | None) -> Any:
        if not any(self._padding):
            return create_attention_mask(width, self._longest, return_array, window_size)
        padding = mx.array(self._padding)
        return create_causal_mask(width, self._longest, window_size, left_padding=padding)

    def update(self, layer: int, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        for line, (pool, new) in enumerate(zip(self._pools, self._new, strict=True)):
            pool.write(layer, new, [keys[line : line + 1], values[line : line + 1]])

        def gathered(part: int) -> mx.array:
            lines = zip(self._pools, self._all, strict=True)
            return mx.concatenate([_gather(p.layers[layer][part], at) for p, at in lines])

        return gathered(0), gathered(1)


@dataclass(frozen=True)
class _StandIn:
    """What a model is given for its keys, its values or its mask, and hands on to attention.

    It is no array, so a model that does anything else with it raises an error.
    """

    layer: int | None = None


class Decoding:
    """One call of the model on one further token of each line, which copies no keys."""

    def __init__(self, lines: Sequence[Slots]) -> None:
        self.offset = _offset_of(lines)
        self._pools: list[Pool] = []
        self._new: list[mx.array] = []
        self._masks: list[np.ndarray] = []
        for pool, members in by_pool(lines):
            mask = np.zeros((len(members), pool.capacity), bool)
            for row, member in zip(mask, members, strict=True):
                row[member.indices[: member.length + 1]] = True
            self._pools.append(pool)
            self._new.append(mx.array([int(each.indices[each.length]) for each in members]))
            self._masks.append(mask)
        self._calls: dict[int, list[tuple[Pool, mx.array]]] = {}
        self._plain_attention = mx.fast.scaled_dot_product_attention

    @contextmanager
    def attending(self) -> Iterator[None]:
        with swapped(mx.fast, "scaled_dot_product_attention", self._attend):
            yield

    def mask(self, width: int, return_array: bool, window_size: int | None) -> Any:
        if window_size:
            raise TypeError("A pool has no mask for a sliding window.")
        return _StandIn()

    def update(self, layer: int, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        sizes = [len(mask) for mask in self._masks]
        parts = zip(_as_tokens(keys, sizes), _as_tokens(values, sizes), strict=True)
        for pool, new, part in zip(self._pools, self._new, parts, strict=True):
            pool.write(layer, new, part)
        return _StandIn(layer), _StandIn(layer)

    def _attend(self, queries: mx.array, keys: Any, values: Any, **options: Any) -> mx.array:
        if not isinstance(keys, _StandIn) or keys.layer is None:
            return self._plain_attention(queries, keys, values, **options)
        if values != keys or not isinstance(options.pop("mask", None), _StandIn):
            raise TypeError("The model attends with other values or another mask than its cache's.")
        layer = keys.layer
        heads_for_a_key = queries.shape[1] // self._pools[0].layers[layer][0].shape[1]
        most = min(_MOST_QUERIES, max(1, _MOST_QUERIES_FOR_A_KEY // heads_for_a_key))
        calls = self._calls_of(most)
        parts = _as_tokens(queries, [len(mask) for _, mask in calls])
        outputs = [
            self._plain_attention(part, *pool.layers[layer], mask=mask, **options)
            for part, (pool, mask) in zip(parts, calls, strict=True)
        ]
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)

    def _calls_of(self, most: int) -> list[tuple[Pool, mx.array]]:
        """Return the pool and the mask of each call of attention, for at `most` so many queries."""
        if most not in self._calls:
            self._calls[most] = [
                (pool, mx.array(mask[start : start + most]))
                for pool, mask in zip(self._pools, self._masks, strict=True)
                for start in range(0, len(mask), most)
            ]
        return self._calls[most]


class PooledLayer:
    """The `cache` argument of one layer, for one call of the model."""

    def __init__(self, call: Reading | Decoding, layer: int) -> None:
        self.offset = call.offset
        self._call = call
        self._layer = layer

    def make_mask(
        self, width: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        return self._call.mask(width, return_array, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        self.offset = self.offset + keys.shape[2]
        return self._call.update(self._layer, keys, values)


def _gather(stored: mx.array, indices: mx.array) -> mx.array:
    """Copy these slots. `mx.take` along their axis would give a transposed array."""
    _, heads, capacity, dims = stored.shape
    rows = capacity * mx.arange(heads)[:, None] + indices
    return mx.take(stored.reshape(-1, dims), rows, axis=0)[None]


def _offset_of(lines: Sequence[Slots]) -> mx.array | int:
    return mx.array([line.length for line in lines]) if len(lines) > 1 else lines[0].length


def _as_tokens(lines: mx.array, sizes: list[int]) -> list[mx.array]:
    """Turn lines of one token into sequences of so many tokens."""
    tokens = lines.swapaxes(0, 2)
    if len(sizes) == 1:
        return [tokens]
    return list(mx.split(tokens, np.cumsum(sizes[:-1]).tolist(), axis=2))
