"""Causal attention in memory linear in the length, which Metal has and the CPU lacks."""

from typing import Any, cast

import mlx.core as mx

_QUERIES_AT_ONCE = 128
_attention = mx.fast.scaled_dot_product_attention


def linear_attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Attend with a few queries at a time. As on Metal, only the mask "causal" saves memory."""
    if not isinstance(options.get("mask"), str) or options.get("sinks") is not None:
        return _attention(q, k, v, **options)
    spans = [(start, start + _QUERIES_AT_ONCE) for start in range(0, q.shape[2], _QUERIES_AT_ONCE)]

    def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return _attention(q, k, v, **options)

    @mx.custom_function
    def whole(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        parts: list[mx.array] = []
        for start, end in spans:
            queries = q[:, :, start:end]
            if parts:  # One span has to finish before the next begins.
                queries = mx.depends(queries, parts[-1])
            parts.append(attend(queries, k[:, :, :end], v[:, :, :end]))
        return mx.concatenate(parts, axis=2)

    @whole.vjp
    def backward(primals: Any, cotangent: mx.array, output: mx.array) -> tuple[mx.array, ...]:
        q, k, v = primals
        dq: list[mx.array] = []
        dk, dv = mx.zeros_like(k), mx.zeros_like(v)
        for start, end in spans:
            queries, part = mx.depends(
                [q[:, :, start:end], cotangent[:, :, start:end]], [dk, dv, *dq[-1:]]
            )
            _, grads = mx.vjp(attend, [queries, k[:, :, :end], v[:, :, :end]], [part])
            dq.append(grads[0])
            dk = dk.at[:, :, :end].add(grads[1])
            dv = dv.at[:, :, :end].add(grads[2])
        return mx.concatenate(dq, axis=2), dk, dv

    return cast(mx.array, whole(q, k, v))
