"""Attention with sinks or a sliding window, in memory that is linear in the length.

Metal's fused backward pass takes neither. Plain operations hold a score for every query and key,
so a sink is turned into one more key, and a window is computed in bands that are not kept.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mlxtune.engine.tile import MIN_WIDTH

FUSED_HEAD_DIMS = frozenset({64, 72, 80, 96, 128, 192, 256})  # Of Metal's backward pass.
SINK_DIMS = 8  # What a head is widened by, to hold its sink.
_BANDS_IN_A_WINDOW = 4  # More would have fewer scores, and more gradients to add up for each key.

Attention = Callable[..., mx.array]


@dataclass(frozen=True)
class CausalMask:
    """The mask for so many `queries` after so many `earlier` keys. A call makes its array."""

    queries: int
    earlier: int = 0
    window: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries, self.earlier + self.queries

    def __call__(self) -> mx.array:
        array = create_causal_mask(self.queries, self.earlier, window_size=self.window)
        _masks[id(array)] = self
        weakref.finalize(array, _masks.pop, id(array))
        return array


_masks: dict[int, CausalMask] = {}  # By the `id` of an array, for as long as that array lives.


def causal_mask_of(value: object) -> CausalMask | None:
    """Return the `CausalMask` that made this very array, if one did."""
    return _masks.get(id(value))


def recognizable_mask(
    queries: int, offset: int = 0, window_size: int | None = None, **padding: Any
) -> mx.array:
    """Stand in for `create_causal_mask`, so that `attend` recognizes a window's mask."""
    if window_size and not padding:
        return CausalMask(queries, offset, window_size)()
    return create_causal_mask(queries, offset, window_size, **padding)


def attend(plain: Attention, q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Return what MLX's `plain` attention would, in the way that holds the fewest scores."""
    mask, sinks = options.get("mask"), options.get("sinks")
    known = causal_mask_of(mask)
    if options.keys() <= {"scale", "mask", "sinks"}:
        if known and known.window and known.shape == (q.shape[2], k.shape[2]):
            return _in_window(plain, _Inputs(q, k, v, sinks, options["scale"]), known.window)
        if sinks is not None and isinstance(mask, str):
            return _causal(plain, _Inputs(q, k, v, sinks, options["scale"]))
    return plain(q, k, v, **options)


def has_room_for_sinks(q: mx.array, v: mx.array) -> bool:
    """Tell whether these heads, widened to hold their sinks, have a fused backward pass."""
    return q.shape[3] == v.shape[3] and q.shape[3] + SINK_DIMS in FUSED_HEAD_DIMS


def is_worth_bands(queries: int, window: int) -> bool:
    """Tell whether bands spare a tile enough scores to pay for computing the others twice."""
    return 2 * queries > window


def band_size(queries: int, window: int) -> int:
    """Return the size of the equal bands into which so many queries are divided."""
    count = math.ceil(queries / math.ceil(window / _BANDS_IN_A_WINDOW))
    return math.ceil(queries / count)


class _Inputs(NamedTuple):
    """Attention's inputs. The first three have the shape (rows, heads, positions, dims)."""

    q: mx.array
    k: mx.array
    v: mx.array
    sinks: mx.array | None
    scale: float


def _causal(plain: Attention, inputs: _Inputs) -> mx.array:
    """Let each query attend to its own key and all earlier ones."""
    q, k, v, sinks, scale = inputs
    queries, keys = q.shape[2], k.shape[2]
    if queries >= MIN_WIDTH and sinks is None:
        return plain(q, k, v, scale=scale, mask="causal")
    if queries >= MIN_WIDTH and sinks is not None and has_room_for_sinks(q, v):
        widened = _with_a_key_for_the_sinks(q, scale * k, v, sinks)
        return plain(*widened, scale=1, mask="causal")[..., : v.shape[3]]
    # Metal's fused backward would raise. An array mask takes the path of plain operations.
    mask = create_causal_mask(queries, keys - queries)
    return plain(q, k, v, scale=scale, mask=mask, sinks=sinks)


def _with_a_key_for_the_sinks(
    q: mx.array, k: mx.array, v: mx.array, sinks: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """Add a first key whose score is the head's sink, and whose value is zero.

    Each query carries its head's sink in further dimensions. That key is 1 in one of those, and
    all other keys are 0 there. They are scaled already, so that no scale rounds the sink.
    """
    carried = mx.broadcast_to(sinks.reshape(-1, 1, 1).astype(q.dtype), (*q.shape[:3], SINK_DIMS))
    widths = [(0, 0), (0, 0), (1, 0), (0, SINK_DIMS)]
    k = mx.pad(k, widths)
    k[:, :, 0, -1] = 1
    return mx.concatenate([q, carried], axis=3), k, mx.pad(v, widths)


def _in_window(plain: Attention, inputs: _Inputs, window: int) -> mx.array:
    """Let each query attend to its own key and the `window - 1` before it."""
    q, k, v = inputs.q, inputs.k, inputs.v
    queries, keys = q.shape[2], k.shape[2]
    if keys <= window:
        return _causal(plain, inputs)
    if keys - queries >= window - 1:
        if is_worth_bands(queries, window):
            return _recomputed_bands(inputs, window).swapaxes(1, 2)
        seen = slice(-(queries + window - 1), None)
        mask = create_causal_mask(queries, window - 1, window)
        options = {"scale": inputs.scale, "mask": mask, "sinks": inputs.sinks}
        return plain(q, k[:, :, seen], v[:, :, seen], **options)
    early = window - (keys - queries)  # So many queries still see the start of their row.
    first_window = inputs._replace(q=q[:, :, :early], k=k[:, :, :window], v=v[:, :, :window])
    first = _causal(plain, first_window)
    rest = _recomputed_bands(inputs._replace(q=q[:, :, early:]), window)
    # Laid out by position, a model joins the heads without another copy.
    return mx.concatenate([first.swapaxes(1, 2), rest], axis=1).swapaxes(1, 2)


def _recomputed_bands(inputs: _Inputs, window: int) -> mx.array:
    """Call `_in_bands` and keep no scores. They are computed again once the cotangent is there."""
    scale = inputs.scale

    def in_bands(q: mx.array, k: mx.array, v: mx.array, sinks: mx.array | None = None) -> mx.array:
        return _in_bands(_Inputs(q, k, v, sinks, scale), window)

    opaque = mx.custom_function(in_bands)

    @opaque.vjp
    def _(primals: Sequence[mx.array], cotangent: mx.array, _: Any) -> Sequence[mx.array]:
        return mx.vjp(in_bands, mx.depends(list(primals), [cotangent]), [cotangent])[1]

    return cast(mx.array, opaque(*(array for array in inputs if isinstance(array, mx.array))))


def _in_bands(inputs: _Inputs, window: int) -> mx.array:
    """Attend with queries whose windows are full. Returns (rows, queries, heads, dims).

    A band of consecutive queries has scores for its own keys and for the `window - 1` before
    them. Sinks take a further column before those.
    """
    q, k, v, sinks, scale = inputs
    rows, query_heads, queries, dims = q.shape
    key_heads = k.shape[1]
    size = band_size(queries, window)
    count = math.ceil(queries / size)
    padding = count * size - queries
    sink_columns = 0 if sinks is None else 1
    earlier = sink_columns + window - 1

    def key_bands(x: mx.array) -> mx.array:
        seen = x[:, :, -(queries + window - 1) :]
        return _overlapping(_padded(seen, sink_columns, padding), count, size)

    columns = mx.arange(earlier + size)
    distance = mx.arange(earlier, earlier + size)[:, None] - columns
    is_seen = (distance >= 0) & (distance < window)
    others = mx.array(-mx.inf, q.dtype)
    if sinks is not None:
        others = mx.where(columns == 0, sinks.reshape(key_heads, 1, -1, 1, 1), others)

    # The heads that share keys go into one product, so that the keys get one gradient.
    q = _padded(q, 0, padding).reshape(rows, key_heads, -1, count, size, dims)
    q = scale * q.swapaxes(2, 3).flatten(3, 4)
    scores = mx.unflatten(q @ key_bands(k).swapaxes(3, 4), 3, (-1, size))
    weights = mx.softmax(mx.where(is_seen, scores, others), axis=-1, precise=True)
    if sinks is not None:
        weights[..., 0] = 0
    output = mx.unflatten(weights.flatten(3, 4) @ key_bands(v), 3, (-1, size))
    by_position = output.transpose(0, 2, 4, 1, 3, 5).reshape(rows, count * size, query_heads, -1)
    return by_position[:, :queries]


def _padded(x: mx.array, before: int, after: int) -> mx.array:
    """Add positions of zeros. With none to add, `mx.pad` would still make a copy."""
    return mx.pad(x, [(0, 0), (0, 0), (before, after), (0, 0)]) if before or after else x


def _overlapping(x: mx.array, count: int, step: int) -> mx.array:
    """View the positions as `count` bands, which start `step` apart. The last runs to the end."""
    if count == 1:
        return x[:, :, None]
    rows, heads, positions, dims = x.shape
    length = positions - (count - 1) * step

    @mx.custom_function
    def view(x: mx.array) -> mx.array:
        strides = heads * positions * dims, positions * dims, step * dims, dims, 1
        return mx.as_strided(x, (rows, heads, count, length, dims), strides)

    @view.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> mx.array:
        # MLX's own rule scatters by an index for each element, and in no fixed order.
        total = mx.zeros((rows, heads, math.ceil(positions / step), step, dims), cotangent.dtype)
        for shift, start in enumerate(range(0, length, step)):
            part = cotangent[:, :, :, start : start + step]
            total = total.at[:, :, shift : shift + count, : part.shape[3]].add(part)
        return total.flatten(2, 3)[:, :, :positions]

    return cast(mx.array, view(x))
