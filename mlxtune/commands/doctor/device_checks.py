"""Checks of the device itself: its arithmetic, its speed, and how the system counts its memory."""

import time
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.commands.doctor import specimen
from mlxtune.device import backend, meter, system
from mlxtune.device.limits import Budget
from mlxtune.engine import Plan, engine_for
from mlxtune.engine.trees import Arrays
from mlxtune.grad import planned_step
from mlxtune.plan.block_timer import BlockTimer
from mlxtune.plan.measured_profile import Ending, measure

_FLOAT32_ERROR = 1e-3
_FREED_BYTES = 256 * 2**20
LONGEST_LAG_SECONDS = 5
_SLOWEST_DEFAULT_TILE = 1.3  # Times as long as the fastest.
_LLAMA_8B_BLOCK = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Finding:
    """Whether a check has passed, and a sentence on what it measured."""

    ok: bool
    detail: str


def gradients(dtype: mx.Dtype, bits: int | None = None) -> Finding:
    """Compare the gradients of three plans with plain autodiff of the same weights in float32.

    Half precision may be off by twice as much as plain autodiff is in half precision.
    """
    model = specimen.with_adapters(specimen.base_model(dtype, bits))
    tokens = specimen.tokens(rows=2, length=65)
    plans = [
        Plan(recompute=True, tile_tokens=48),
        Plan(recompute=True, tile_tokens=48, keep_blocks=2),
        Plan(recompute=False, tile_tokens=48),
    ]
    with mx.config.scoped_update(MLX_ENABLE_TF32=0):  # An M5 would round float32 otherwise.
        found = [_planned_gradients(model, plan, tokens) for plan in plans]
        plain = _plain_gradients(model, tokens)
        model.set_dtype(mx.float32)
        exact = _plain_gradients(model, tokens)
    error = float(np.max([largest_error(grads, exact) for grads in found]))
    allowed = max(_FLOAT32_ERROR, 2 * largest_error(plain, exact))
    return Finding(error <= allowed, f"The error is {error:.1e}, and may be {allowed:.1e}.")


def largest_error(found: Arrays, expected: Arrays) -> float:
    """Return the largest error of any tensor, as a share of that tensor's norm."""
    errors = [
        mx.linalg.norm(found[name] - tensor) / mx.linalg.norm(tensor)
        for name, tensor in expected.items()
    ]
    return float(mx.stack(errors).max())


def _planned_gradients(model: nn.Module, plan: Plan, tokens: np.ndarray) -> Arrays:
    _, grads = planned_step(model, plan)(tokens)
    return dict(tree_flatten(grads))


def _plain_gradients(model: nn.Module, tokens: np.ndarray) -> Arrays:
    def loss() -> mx.array:
        logits = model(mx.array(tokens[:, :-1])).astype(mx.float32)
        return nn.losses.cross_entropy(logits, mx.array(tokens[:, 1:])).mean()

    parameters = model.trainable_parameters()
    _, grads = nn.value_and_grad(model, loss)()
    model.update(parameters)
    mx.eval(grads)
    return dict(tree_flatten(grads))


def footprint() -> Finding:
    """Check that the process's footprint counts MLX's buffers, and soon lets go of freed ones."""
    mx.clear_cache()
    if not backend.on_cpu():
        time.sleep(LONGEST_LAG_SECONDS)  # For what earlier checks have freed.
    before = meter.read(trim=True).process_bytes
    held = mx.ones(_FREED_BYTES, mx.uint8)
    mx.eval(held)
    if meter.read().process_bytes - before < _FREED_BYTES / 2:
        return Finding(False, "The footprint does not count MLX's buffers.")
    del held
    mx.clear_cache()
    freed_at = time.monotonic()
    while system.process_bytes() - before > _FREED_BYTES / 4:
        if time.monotonic() - freed_at > LONGEST_LAG_SECONDS:
            return Finding(False, f"Freed memory still counted after {LONGEST_LAG_SECONDS} s.")
        time.sleep(0.05)
    lag = time.monotonic() - freed_at
    return Finding(True, f"Freed memory stopped counting after {lag:.1f} s.")


def fastest_tile() -> Finding:
    """Measure a profile, and check that the tile which a run would take is nearly the fastest.

    On a GPU this times a block of Llama 3 8B. A CPU gets a small one, and keeps its fixed tile.
    """
    if backend.on_cpu():
        model = specimen.base_model(hidden_size=256, intermediate_size=896)
    else:
        model = specimen.base_model(mx.bfloat16, bits=4, **_LLAMA_8B_BLOCK)
    engine = engine_for(specimen.with_adapters(model))
    room = Budget.of(None).target - system.process_bytes()
    measurement = measure(BlockTimer(engine), room)
    profile = engine.profile if backend.on_cpu() else measurement.profile(engine.profile)

    detail = profile.as_text()
    token_seconds = {tile: measurement.seconds_for_a_token(tile) for tile in measurement.seconds}
    if token_seconds:
        times = (f"{tile}: {1e6 * seconds:.1f}" for tile, seconds in token_seconds.items())
        detail += f" Microseconds for a token, by tile: {', '.join(times)}."
    if measurement.ending is Ending.NOISY:
        detail += " The times varied too much to go on. Is another program busy?"
    if profile.tile_tokens not in token_seconds:
        return Finding(backend.on_cpu(), detail)  # A run on a GPU would have to guess its tile.
    return Finding(measurement.slowdown(profile.tile_tokens) <= _SLOWEST_DEFAULT_TILE, detail)
