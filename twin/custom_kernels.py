"""Stand-ins for the kernels that mlx-lm and mlx-vlm write in Metal's own language.

As on Metal, each is one operation that has no gradient. Its values come from a function in here,
which takes the kernel's name and inputs.
"""

import mlx.core as mx

from twin import native


def metal_kernel(name, input_names, output_names, source, ensure_row_contiguous=True, **_):
    """Takes the place of `mx.fast.metal_kernel`."""

    def run(*, inputs, output_shapes, output_dtypes, **_):
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        if ensure_row_contiguous:
            inputs = [mx.contiguous(x) for x in inputs]
        if native.settings().dry:
            values = [mx.zeros(shape) for shape in output_shapes]
        else:
            values = _stand_in(name)(name, *inputs)
        outputs = [
            mx.broadcast_to(value, shape).astype(dtype)
            for value, shape, dtype in zip(values, output_shapes, output_dtypes, strict=True)
        ]
        native.library().twin_make_next_depends_a_kernel()
        return mx.depends(outputs, inputs)

    return run


def _stand_in(name):
    for prefix, function in _STAND_INS.items():
        if name.startswith(prefix):
            return function
    raise NotImplementedError(
        f"The twin has no values for the Metal kernel {name}. Make this a dry run, or add the"
        " kernel to twin/custom_kernels.py."
    )


def _gated_delta(name, q, k, v, gates, beta, state, length, mask=None):
    """The state is (rows, heads, value dims, key dims). A masked token leaves it as it is."""
    q, k = (mx.repeat(x, v.shape[2] // x.shape[2], axis=2).astype(mx.float32) for x in (q, k))
    gates = gates.reshape(*v.shape[:3], 1, -1)
    outputs = []
    for t in range(q.shape[1]):
        decayed = state * gates[:, t]
        miss = v[:, t, :, :, None] - decayed @ k[:, t, :, :, None]
        updated = decayed + beta[:, t, :, None, None] * miss * k[:, t, :, None, :]
        counts = True if mask is None else mask[:, t, None, None, None]
        outputs.append(mx.where(counts, updated @ q[:, t, :, :, None], 0).squeeze(-1))
        state = mx.where(counts, updated, state)
    return mx.stack(outputs, axis=1), state


def _state_space(name, x, log_decay, b, c, skip, dt, state):
    """One token of Mamba 2."""
    rows, heads = state.shape[:2]
    b, c = (mx.repeat(each[:, 0], heads // each.shape[2], axis=1) for each in (b, c))
    x, dt = x[:, 0].astype(mx.float32), dt.reshape(rows, heads, 1, 1)
    decay = mx.exp(-mx.exp(log_decay.astype(mx.float32))[:, None, None] * dt)
    state = decay * state + dt * x[..., None] * b[:, :, None, :]
    output = (state * c[:, :, None, :]).sum(axis=-1) + skip[:, None] * x
    return output[:, None], state


def _wkv7(name, r, w, k, v, a, b, state, length):
    state, outputs = state.astype(mx.float32), []
    for t in range(r.shape[1]):
        r_t, w_t, k_t, a_t, b_t = (x[:, t, :, None, :] for x in (r, w, k, a, b))
        recalled = (state * a_t).sum(axis=-1, keepdims=True)
        state = state * w_t + v[:, t, :, :, None] * k_t + recalled * b_t
        outputs.append((state * r_t).sum(axis=-1))
    return mx.stack(outputs, axis=1), state


def _residual_mix(name, earlier, inverse_rms, current, weight, eps, count):
    """Kimi K3's attention over the outputs of earlier blocks."""
    current = current.astype(mx.float32)
    own_inverse_rms = mx.rsqrt(mx.square(current).mean(axis=-1) + eps)
    streams = mx.concatenate([earlier, current[None]])
    scores = (streams @ weight) * mx.concatenate([inverse_rms, own_inverse_rms[None]])
    return [(mx.softmax(scores, axis=0)[..., None] * streams).sum(axis=0)]


def _padded_attention(name, q, k, v, pads, scale, length):
    """One query for each row, which does not see the row's first `pads` keys."""
    k, v = (mx.repeat(x, q.shape[1] // x.shape[1], axis=1).astype(mx.float32) for x in (k, v))
    is_seen = mx.arange(k.shape[2]) >= pads[:, None, None, None]
    scores = mx.where(is_seen, scale * q @ k.swapaxes(2, 3), -mx.inf)
    return [mx.softmax(scores, axis=-1) @ v]


def _padded_attention_first_pass(name, *inputs):
    """Metal divides the keys into blocks. Here every block has the whole result."""
    [result] = _padded_attention(name, *inputs)
    return result[:, :, :, None], mx.array(1.0), mx.array(0.0)


def _padded_attention_second_pass(name, results, sums, maxima):
    return [results[:, :, :, 0]]


def _rope_by_axis(name, x, positions, frequencies, axes):
    """Each frequency turns by the position along its own axis: time, height or width."""
    if positions.ndim == 2:
        angles = positions[..., None] * frequencies
    else:
        angles = positions[axes].transpose(1, 2, 0) * frequencies
    cos, sin, half = mx.cos(angles)[:, None], mx.sin(angles)[:, None], len(frequencies)
    is_interleaved = "even_odd" in name
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if is_interleaved else turned.split(2, axis=-1)
    pairs = mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if is_interleaved else -2)
    return [mx.concatenate([pairs.flatten(-2), rest], axis=-1)]


_STAND_INS = {
    "gated_delta_step": _gated_delta,
    "ssm_kernel": _state_space,
    "wkv7_kernel": _wkv7,
    "attnres_mix": _residual_mix,
    "qwen3_5_ragged_sdpa_1p": _padded_attention,
    "qwen3_5_ragged_sdpa_2p1": _padded_attention_first_pass,
    "qwen3_5_ragged_sdpa_2p2": _padded_attention_second_pass,
    "mrope_apply": _rope_by_axis,
}
