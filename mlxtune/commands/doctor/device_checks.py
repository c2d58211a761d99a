"""Checks of the device itself: its arithmetic, its speed, and how the system counts its memory."""

import time
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.commands.doctor import specimen
from mlxtune.device import backend, meter, system
from mlxtune.engine import Plan
from mlxtune.engine.trees import Arrays
from mlxtune.grad import planned_step

_FLOAT32_ERROR = 1e-3
_FREED_BYTES = 256 * 2**20
_LONGEST_LAG_SECONDS = 5
_SLOWEST_DEFAULT_TILE = 1.3  # Times as long as the fastest.
_LLAMA_8B_BLOCKS = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
_LLAMA_8B_BLOCKS |= {"num_attention_heads": 32, "num_key_value_heads": 8}


@dataclass(frozen=True)
class Finding:
    ok: bool
    detail: str


def gradients(dtype: mx.Dtype, bits: int | None = None) -> Finding:
    """In tiles and with kept activations, against plain autodiff of the same weights in float32.

    Half precision may be off by twice as much as plain autodiff is in half precision.
    """
    model, tokens = specimen.adapted(specimen.base(dtype, bits)), specimen.tokens(2, 65)
    plans = Plan(True, 48), Plan(True, 48, keep_blocks=2), Plan(False, 48)
    with mx.config.scoped_update(MLX_ENABLE_TF32=0):  # An M5 would round float32 otherwise.
        found = [dict(tree_flatten(planned_step(model, plan)(tokens)[1])) for plan in plans]
        plain = _plain_gradients(model, tokens)
        model.set_dtype(mx.float32)
        exact = _plain_gradients(model, tokens)
    error = float(np.max([largest_error(grads, exact) for grads in found]))
    allowed = max(_FLOAT32_ERROR, 2 * largest_error(plain, exact))
    return Finding(error <= allowed, f"The error is {error:.1e}, and may be {allowed:.1e}.")


def largest_error(found: Arrays, expected: Arrays) -> float:
    """The largest of each tensor's error, as a share of its own norm."""
    errors = [mx.linalg.norm(found[name] - x) / mx.linalg.norm(x) for name, x in expected.items()]
    return float(mx.stack(errors).max())


def _plain_gradients(model: nn.Module, tokens: np.ndarray) -> Arrays:
    def loss() -> mx.array:
        logits = model(mx.array(tokens[:, :-1])).astype(mx.float32)
        return nn.losses.cross_entropy(logits, mx.array(tokens[:, 1:])).mean()

    parameters = model.trainable_parameters()
    grads = dict(tree_flatten(nn.value_and_grad(model, loss)()[1]))
    model.update(parameters)
    mx.eval(grads)
    return grads


def footprint() -> Finding:
    """The process's footprint has to count MLX's buffers, and to let go of them soon."""
    mx.clear_cache()
    time.sleep(_LONGEST_LAG_SECONDS * (not backend.on_cpu()))  # For what earlier checks freed.
    before = meter.read(trim=True).process_bytes
    held = mx.ones(_FREED_BYTES, mx.uint8)
    mx.eval(held)
    if meter.read().process_bytes - before < _FREED_BYTES / 2:
        return Finding(False, "The footprint does not count MLX's buffers.")
    del held
    mx.clear_cache()
    freed_at = time.monotonic()
    while system.process_bytes() - before > _FREED_BYTES / 4:
        if time.monotonic() - freed_at > _LONGEST_LAG_SECONDS:
            return Finding(False, f"Freed memory still counted after {_LONGEST_LAG_SECONDS} s.")
        time.sleep(0.05)
    return Finding(
        True, f"Freed memory stopped counting after {time.monotonic() - freed_at:.1f} s."
    )


def fastest_tile() -> Finding:
    """On a GPU this times two blocks of Llama 3 8B. A CPU gets the small model."""
    if backend.on_cpu():
        model = specimen.adapted(specimen.base(hidden_size=256, intermediate_size=896))
    else:
        model = specimen.adapted(specimen.base(mx.bfloat16, 4, **_LLAMA_8B_BLOCKS))
    default = backend.default_tile_tokens(model)
    tokens, tiles = specimen.tokens(1, 4 * default + 1), [default * n // 2 for n in (1, 2, 4, 8)]
    seconds = dict.fromkeys(tiles, float("inf"))
    for tile in tiles * 3:  # The first round compiles kernels.
        step, started = planned_step(model, Plan(True, tile)), time.perf_counter()
        step(tokens)
        seconds[tile] = min(seconds[tile], time.perf_counter() - started)
    fastest = min(tiles, key=seconds.__getitem__)
    times = ", ".join(f"{tile}: {seconds[tile]:.2f} s" for tile in tiles)
    return Finding(
        seconds[default] <= _SLOWEST_DEFAULT_TILE * seconds[fastest],
        f"The fastest is {fastest} tokens, and the default is {default} ({times}).",
    )
