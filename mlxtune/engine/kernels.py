"""Operations that are swapped while a step runs, to suit the back end's kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.models import gated_delta
from mlx_lm.models.base import create_causal_mask

from mlxtune.engine.patches import swapped


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


@contextmanager
def suited_kernels() -> Iterator[None]:
    attention, loop = mx.fast.scaled_dot_product_attention, gated_delta.gated_delta_ops

    def attend(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        # Metal's fused backward raises on sinks. An array mask takes the path that has one.
        if options.get("sinks") is not None and isinstance(options.get("mask"), str):
            options["mask"] = create_causal_mask(q.shape[2], k.shape[2] - q.shape[2])
        return attention(q, k, v, **options)

    def scan(*arrays: Any) -> Any:
        # mlx-lm trains through a Python loop over tokens. MLX's operation has a fused backward on
        # Metal for the usual head sizes, and is the same loop elsewhere.
        return tuple(mx.fast.gated_delta_update(*arrays)) if arrays[6] is None else loop(*arrays)

    with ExitStack() as stack:
        stack.enter_context(swapped(mx.fast, "scaled_dot_product_attention", attend))
        stack.enter_context(swapped(gated_delta, "gated_delta_ops", scan))
        yield
