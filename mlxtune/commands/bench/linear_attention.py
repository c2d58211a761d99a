"""Causal attention in memory linear in the length, which Metal has and the CPU lacks."""

from typing import Any, cast

import mlx.core as mx

_QUERIES = 128
_attention = mx.fast.scaled_dot_product_attention


def linear_attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Like Metal's, it covers the mask "causal" only."""
    if not isinstance(options.get("mask"), str) or options.get("sinks") is not None:
        return _attention(q, k, v, **options)
    spans = [(start, start + _QUERIES) for start in range(0, q.shape[2], _QUERIES)]

    def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return _attention(q, k, v, **options)

    @mx.custom_function
    def whole(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        parts: list[mx.array] = []
        for start, end in spans:
            queries = mx.depends(q[:, :, start:end], parts[-1]) if parts else q[:, :, start:end]
            parts.append(attend(queries, k[:, :, :end], v[:, :, :end]))
        return mx.concatenate(parts, axis=2)

    @whole.vjp
    def _(primals: Any, cotangent: mx.array, output: mx.array) -> tuple[mx.array, ...]:
        q, k, v = primals
        dq: list[mx.array] = []
        dk, dv = mx.zeros_like(k), mx.zeros_like(v)
        for start, end in spans:
            queries, part = mx.depends(
                [q[:, :, start:end], cotangent[:, :, start:end]], [dk, dv, *dq[-1:]]
            )
            _, grads = mx.vjp(attend, [queries, k[:, :, :end], v[:, :, :end]], [part])
            dq.append(grads[0])
            dk, dv = dk.at[:, :, :end].add(grads[1]), dv.at[:, :, :end].add(grads[2])
        return mx.concatenate(dq, axis=2), dk, dv

    return cast(mx.array, whole(q, k, v))
