"""The twin follows Metal's rules, and its fused kernels compute what the CPU's fallbacks do."""

import functools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import twin
from mlxtune.device import backend, limits, meter, system
from tests.oracle import error, peak

MIB = 2**20


def evaluated(array):
    mx.eval(array)
    return array


def spent(work):
    before = twin.counts()
    mx.eval(work())
    return {name: count - before[name] for name, count in twin.counts().items()}


def chain(x, length=30):
    """Each step makes a new array, and is large enough to fill a command buffer."""
    for step in range(length):
        x = x.astype(mx.int32 if step % 2 else mx.int16)
    return x


def test_the_product_and_mlxs_layers_take_a_gpus_choices():
    assert not backend.on_cpu()
    logits, targets = evaluated(mx.ones((4, 50))), evaluated(mx.zeros(4, mx.int32))
    assert spent(lambda: nn.losses.cross_entropy(logits, targets))["kernels"] == 1


@pytest.mark.parametrize(("asked", "given"), [(100, 100), (16385, 32768)])
def test_large_buffers_are_whole_pages(asked, given):
    mx.clear_cache()
    before = meter.active_bytes()
    held = mx.array(np.ones(asked, np.uint8))
    assert meter.active_bytes() - before == given >= held.nbytes


def test_waiting_for_one_launch_leaves_later_ones_running(mac):
    mac(dry=True)
    matrix = evaluated(mx.ones((4096, 4096)))
    launches = [matrix @ matrix for _ in range(3)]
    mx.eval(matrix @ matrix)  # Compiles the kernel, and leaves no other work running.
    started = twin.clock()
    for launch in launches:
        mx.async_eval(launch)
    mx.eval(launches[0])
    first = twin.clock() - started
    mx.synchronize()
    assert first < 0.5 * (twin.clock() - started)


def test_dead_arrays_wait_for_their_command_buffers(mac):
    peaks = {}
    for in_flight in (1, 10):
        mac(dry=True, in_flight=in_flight)
        x = evaluated(mx.ones(32 * MIB, mx.int32))
        peaks[in_flight] = peak(lambda x=x: chain(x))
    assert peaks[1] / (96 * MIB) == pytest.approx(3, abs=0.5)
    assert peaks[10] / (96 * MIB) == pytest.approx(12, abs=0.5)


def test_the_memory_limit_holds_the_encoder_back_and_empties_the_cache(mac):
    mac(dry=True, in_flight=10)
    x = evaluated(mx.ones(32 * MIB, mx.int32))
    mx.clear_cache()
    mx.eval(mx.ones(500 * MIB, mx.uint8))
    assert mx.get_cache_memory() >= 500 * MIB
    with limits.holding(mx.set_memory_limit, meter.active_bytes() + 300 * MIB):
        assert 300 * MIB < peak(lambda: chain(x)) <= (300 + 129) * MIB
    assert mx.get_cache_memory() < 500 * MIB


def test_a_dry_run_computes_only_small_graphs_of_whole_numbers(mac):
    mac(dry=True)
    assert mx.cumsum(mx.linspace(0, 3, 4).astype(mx.int32)).tolist() == [0, 1, 3, 6]
    assert (mx.arange(4) + 0.5).tolist() == [0] * 4
    assert mx.ones(MIB, mx.int32).sum().item() == 0


def test_the_footprint_lags(mac):
    mac(dry=True, lag_seconds=3)
    mx.clear_cache()
    twin.clock(sleep=4)
    before = system.process_bytes()
    mx.eval(mx.ones(1000 * MIB, mx.uint8))
    mx.clear_cache()
    twin.clock(sleep=2)
    assert system.process_bytes() - before >= 1000 * MIB
    twin.clock(sleep=2)
    assert system.process_bytes() - before < MIB


def test_a_product_takes_the_time_of_its_arithmetic_or_of_its_bytes(mac):
    mac(dry=True, mac="M3 Pro")
    weight = evaluated(mx.ones((16384, 16384), mx.bfloat16))
    for rows, seconds in ((4096, 2 * 4096 * 16384**2 / 5e12), (1, weight.nbytes / 112.5e9)):
        x = evaluated(mx.ones((rows, 16384), mx.bfloat16))
        mx.eval(x @ weight)
        counts = spent(lambda x=x: x @ weight)
        assert counts["seconds"] - counts["python_seconds"] == pytest.approx(seconds, rel=0.06)


@pytest.mark.parametrize(
    ("dims", "mask", "is_fused"),
    [(64, "causal", True), (48, "causal", False), (64, "array", False)],
)
def test_attention_holds_no_scores_where_metals_is_fused(mac, dims, mask, is_fused):
    mac(dry=True)
    q = evaluated(mx.ones((1, 4, 8192, dims), mx.bfloat16))
    mask = evaluated(mx.tri(8192, dtype=mx.bool_)) if mask == "array" else mask
    step = mx.grad(
        lambda q: mx.fast.scaled_dot_product_attention(q, q, q, scale=1, mask=mask).sum()
    )
    assert (peak(lambda: step(q)) < 4 * 8192**2 * 2 / 4) == is_fused


def test_sinks_train_only_with_the_fused_backward_turned_off(mac):
    mac(dry=True)
    q = evaluated(mx.ones((1, 4, 2048, 64), mx.bfloat16))
    attend = functools.partial(
        mx.fast.scaled_dot_product_attention, scale=1, mask="causal", sinks=mx.zeros(4, q.dtype)
    )
    with pytest.raises(RuntimeError, match="no backward for sinks"):
        mx.vjp(attend, [q, q, q], [q])
    with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
        output, gradients = mx.vjp(attend, [q, q, q], [q])
    score_bytes = 4 * 2048**2 * 2
    assert peak(lambda: output) < score_bytes < peak(lambda: gradients)


def plain_attention(q, k, v):
    scores = mx.where(mx.tri(12, dtype=mx.bool_), 0.1 * q @ k.swapaxes(2, 3), -mx.inf)
    return mx.softmax(scores, axis=-1) @ v


def plain_rope(x):
    angles = (mx.arange(12) + 3)[:, None] * 100 ** (-mx.arange(32) / 32)
    (a, b), cos, sin = x.split(2, axis=-1), mx.cos(angles), mx.sin(angles)
    return mx.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def plain_scan(q, k, v):
    state, outputs = mx.zeros((1, 16, 128, 128)), []
    for t in range(q.shape[1]):
        state = 0.9 * state
        miss = v[:, t] - (state * k[:, t, :, None]).sum(axis=-1)
        state = state + 0.5 * miss[..., None] * k[:, t, :, None]
        outputs.append((state * q[:, t, :, None]).sum(axis=-1))
    return mx.stack(outputs, axis=1)


def fused_scan(q, k, v):
    decay = mx.full((1, 3, 16), 0.9)
    strength = mx.full((1, 3, 16), 0.5)
    return mx.fast.gated_delta_update(q, k, v, decay, strength)[0]


HEADS = 1, 2, 12, 64
KERNELS = {
    "rms_norm": (
        lambda x, w: mx.fast.rms_norm(x, w, 1e-5),
        lambda x, w: w * x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + 1e-5),
        [HEADS, (64,)],
    ),
    "layer_norm": (
        lambda x, b: mx.fast.layer_norm(x, None, b, 1e-5),
        lambda x, b: (x - x.mean(-1, True)) * mx.rsqrt(x.var(-1, True) + 1e-5) + b,
        [HEADS, (64,)],
    ),
    "rope": (
        lambda x: mx.fast.rope(x, 64, traditional=False, base=100, scale=1, offset=3),
        plain_rope,
        [HEADS],
    ),
    "attention": (
        lambda *qkv: mx.fast.scaled_dot_product_attention(*qkv, scale=0.1, mask="causal"),
        plain_attention,
        [HEADS] * 3,
    ),
    "cross_entropy": (
        lambda x: mx.fast.cross_entropy(x, mx.array([1, 1, 1])),
        lambda x: mx.logsumexp(x, axis=-1) - x[:, 1],
        [(3, 40)],
    ),
    "gated_delta": (fused_scan, plain_scan, [(1, 3, 16, 128)] * 3),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_fused_kernel_is_one_operation_with_the_right_values(name):
    fused, plain, shapes = KERNELS[name]
    mx.random.seed(0)
    inputs = evaluated([0.1 * mx.random.normal(shape) for shape in shapes])
    cotangents = [mx.random.normal(plain(*inputs).shape)]
    assert error(mx.vjp(fused, inputs, cotangents), mx.vjp(plain, inputs, cotangents)) < 1e-5
    assert spent(lambda: fused(*inputs))["kernels"] <= (4 if name == "gated_delta" else 1)
