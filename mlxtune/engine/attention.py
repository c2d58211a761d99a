"""Attention with sinks or a sliding window, in memory that is linear in the length.

Metal's fused backward pass takes neither. Plain operations hold a score for every query and key,
so a sink is turned into one more key, and a window is computed in bands that are not kept.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

FUSED_HEAD_DIMS = frozenset({64, 72, 80, 96, 128, 192, 256})  # Of Metal's backward pass.
SINK_DIMS = 8  # What a head is widened by, to hold its sink.

Attention = Callable[..., mx.array]


@dataclass(frozen=True)
class CausalMask:
    """The mask for so many `queries` after so many `earlier` keys. A call makes its array."""

    queries: int
    earlier: int = 0
    window: int | None = None

    def __call__(self) -> mx.array:
        array = create_causal_mask(self.queries, self.earlier, window_size=self.window)
        _masks[id(array)] = self
        weakref.finalize(array, _masks.pop, id(array))
        return array


_masks: dict[int, CausalMask] = {}  # By the `id` of an array, for as long as that array lives.


def causal_mask_of(value: object) -> CausalMask | None:
    """Return the `CausalMask` that made this very array, if one did."""
    return _masks.get(id(value))


def recognizable_mask(queries: int, offset: int = 0, **options: Any) -> mx.array:
    """Stand in for mlx-lm's `create_causal_mask`, so that `attend` recognizes a window's mask."""
    if options.keys() == {"window_size"} and options["window_size"]:
        return CausalMask(queries, offset, options["window_size"])()
    return create_causal_mask(queries, offset, **options)


def attend(plain: Attention, q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Return what MLX's `plain` attention would, in the way that holds the fewest scores."""
    queries, keys = q.shape[2], k.shape[2]
    mask, sinks = options.get("mask"), options.get("sinks")
    if options.keys() <= {"scale", "mask", "sinks"} and q.dtype == k.dtype == v.dtype:
        known = causal_mask_of(mask)
        if known and known.window and mask.shape == (queries, keys):
            return _in_window(q, k, v, sinks, options["scale"], known.window)
        if sinks is not None and isinstance(mask, str) and has_room_for_sinks(q, v):
            return _with_sinks_as_a_key(plain, q, k, v, sinks, options["scale"])
    if sinks is not None and isinstance(mask, str):
        # Metal's fused backward raises on sinks. An array mask takes the path that has one.
        options["mask"] = create_causal_mask(queries, keys - queries)
    return plain(q, k, v, **options)


def has_room_for_sinks(q: mx.array, v: mx.array) -> bool:
    """Tell whether these heads, widened to hold their sinks, have a fused backward pass."""
    return q.shape[3] == v.shape[3] and q.shape[3] + SINK_DIMS in FUSED_HEAD_DIMS


def _with_sinks_as_a_key(  # noqa: PLR0913
    plain: Attention, q: mx.array, k: mx.array, v: mx.array, sinks: mx.array, scale: float
) -> mx.array:
    """Attend causally, with a first key whose score is the head's sink and whose value is zero.

    Each query carries its head's sink in further dimensions, where only that key is not zero.
    """
    rows, heads, queries, dims = q.shape
    carried = mx.broadcast_to(sinks.reshape(heads, 1, 1), (rows, heads, queries, SINK_DIMS))
    q = mx.concatenate([q, carried.astype(q.dtype)], axis=3)
    widths = [(0, 0), (0, 0), (1, 0), (0, SINK_DIMS)]
    k, v = mx.pad(k, widths), mx.pad(v, widths)
    k[:, :, 0, dims:] = mx.array(_terms(1 / scale, SINK_DIMS), k.dtype)
    return plain(q, k, v, scale=scale, mask="causal")[..., :dims]


@cache
def _terms(total: float, count: int) -> list[float]:
    """Split `total` into a sum of numbers of 8 significant bits, which bfloat16 does not round."""
    terms: list[float] = []
    for _ in range(count):
        mantissa, exponent = math.frexp(total - sum(terms))
        terms.append(math.ldexp(round(256 * mantissa) / 256, exponent))
    return terms


@dataclass(frozen=True)
class Bands:
    """Queries in `count` bands of `size`. Each sees its own keys, and so many `earlier` ones."""

    count: int
    size: int
    earlier: int

    @classmethod
    def of(cls, queries: int, keys: int, window: int) -> "Bands":
        """Choose bands of half a window, or one for all queries if that has fewer scores.

        Narrower bands would have fewer scores still, but each band has its own copy of its keys.
        """
        size = math.ceil(window / 2)
        several = cls(math.ceil(queries / size), size, 2 * size)
        one = cls(1, queries, min(keys - queries, window - 1))
        return min(one, several, key=lambda bands: bands.scores)

    @property
    def keys(self) -> int:
        """The number of keys that a band sees."""
        return self.earlier + self.size

    @property
    def scores(self) -> int:
        """The number of scores for one head of one row."""
        return self.count * self.size * self.keys


def _in_window(  # noqa: PLR0913
    q: mx.array, k: mx.array, v: mx.array, sinks: mx.array | None, scale: float, window: int
) -> mx.array:
    """Attend within a sliding window. The scores are computed again once the cotangent is there."""

    def banded(q: mx.array, k: mx.array, v: mx.array, sinks: mx.array | None = None) -> mx.array:
        return _in_bands(scale * q, k, v, sinks, window)

    inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
    opaque = mx.custom_function(banded)

    @opaque.vjp
    def _(primals: Sequence[mx.array], cotangent: mx.array, _: Any) -> Sequence[mx.array]:
        return mx.vjp(banded, mx.depends(list(primals), [cotangent]), [cotangent])[1]

    # Laid out by position, as the model's next step wants it.
    return cast(mx.array, opaque(*inputs)).swapaxes(1, 2)


def _in_bands(
    q: mx.array, k: mx.array, v: mx.array, sinks: mx.array | None, window: int
) -> mx.array:
    """Return (rows, queries, heads, dims) for scaled queries, computing all bands side by side."""
    rows, heads, queries, dims = q.shape
    key_heads, keys = k.shape[1:3]
    bands = Bands.of(queries, keys, window)
    padding = bands.count * bands.size - queries
    missing = bands.earlier - (keys - queries)  # Keys that the first band sees before the row's.

    def key_bands(x: mx.array) -> mx.array:
        x = _padded(x[:, :, max(0, -missing) :], max(0, missing), padding)
        if bands.count == 1:
            parts = [x[:, :, None]]
        else:
            x = mx.unflatten(x, 2, (-1, bands.size))
            parts = [x[:, :, i : i + bands.count] for i in range(bands.keys // bands.size)]
        if sinks is not None:
            parts.append(mx.zeros((rows, key_heads, bands.count, SINK_DIMS, x.shape[-1]), x.dtype))
        return mx.concatenate(parts, axis=3)

    k, v = key_bands(k), key_bands(v)
    columns = mx.arange(k.shape[3])
    distance = mx.arange(bands.earlier, bands.keys)[:, None] - columns
    exists = columns >= missing - bands.size * mx.arange(bands.count).reshape(-1, 1, 1, 1)
    is_seen = (distance >= 0) & (distance < window) & exists
    unseen = mx.array(-mx.inf, q.dtype)
    if sinks is not None:
        sinks = sinks.astype(q.dtype).reshape(key_heads, 1, -1, 1, 1)
        unseen = mx.where(columns == bands.keys, sinks, unseen)

    q = _padded(q, 0, padding).reshape(rows, key_heads, -1, bands.count, bands.size, dims)
    q = q.swapaxes(2, 3).flatten(3, 4)
    scores = mx.unflatten(q @ k.swapaxes(3, 4), 3, (-1, bands.size))
    weights = mx.softmax(mx.where(is_seen, scores, unseen), axis=-1, precise=True)
    output = mx.unflatten(weights.flatten(3, 4) @ v, 3, (-1, bands.size))
    return output.transpose(0, 2, 4, 1, 3, 5).reshape(rows, -1, heads, v.shape[-1])[:, :queries]


def _padded(x: mx.array, before: int, after: int) -> mx.array:
    """Add positions of zeros."""
    return mx.pad(x, [(0, 0), (0, 0), (before, after), (0, 0)]) if before or after else x
