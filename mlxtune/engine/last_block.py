"""Of an untrained position, the last block needs only what later positions read: keys and values.

The block's own code still runs. Its layers that treat each position alone are handed the trained
ones only, and leave arbitrary finite values at the others.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.engine.attention import CausalMask, causal_mask_of
from mlxtune.engine.patches import intercept, original, swapped
from mlxtune.engine.tile import MIN_WIDTH

_WORTH_IT_BELOW = 0.9  # Above this share of trained positions, gathering costs what it saves.


@contextmanager
def only_at(block: nn.Module, needed: np.ndarray) -> Iterator[None]:
    """Have `block` compute its output only where it is `needed`, of shape (lines, width)."""
    with ExitStack() as stack:
        if 0 < needed.mean() < _WORTH_IT_BELOW:
            attention = block.get("self_attn")
            if not isinstance(attention, nn.Module):  # longcat_flash has a list of them.
                attention = nn.Module()
            candidates = [
                block.get("mlp"),
                block.get("feed_forward"),
                attention.get("q_proj"),
                attention.get("o_proj"),
            ]
            layers = [layer for layer in candidates if isinstance(layer, nn.Module)]
            stack.enter_context(intercept(layers, _gathering(needed)))
            if "o_proj" in attention:
                late = _late_queries(needed, mx.fast.scaled_dot_product_attention)
                stack.enter_context(swapped(mx.fast, "scaled_dot_product_attention", late))
        yield


def _gathering(needed: np.ndarray) -> Any:
    """Return a handler for `intercept` that runs a layer on the `needed` positions alone."""
    chosen = mx.array(np.flatnonzero(needed))
    sources = mx.array(np.maximum(0, needed.cumsum() - 1).reshape(needed.shape))

    def call(layer: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and x.shape[:-1] == needed.shape:
            y = original(layer, x.flatten(0, 1)[chosen][None])
            if isinstance(y, mx.array):
                return y.squeeze(0)[sources]
        return original(layer, x, *args, **kwargs)

    return call


def _late_queries(needed: np.ndarray, attention: Any) -> Any:
    """Wrap `attention` so that it leaves out the queries before the first needed one.

    That is exact, because a causal mask is aligned at the last query.
    """
    width = needed.shape[1]
    first = min(int(needed.any(axis=0).argmax()), width - MIN_WIDTH)

    def attend(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        known = causal_mask_of(options.get("mask"))
        is_causal = known or isinstance(options.get("mask"), str)
        if not first or not is_causal or q.shape[2] != width:
            return attention(q, k, v, **options)
        if known:
            options["mask"] = CausalMask(width - first, known.earlier + first, known.window)()
        late = attention(q[:, :, first:], k, v, **options)
        return mx.pad(late, [(0, 0), (0, 0), (first, 0), (0, 0)])

    return attend
