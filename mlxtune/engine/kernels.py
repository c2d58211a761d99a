"""Keep a step on those of the back end's kernels that have a gradient."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, rwkv7

from mlxtune.engine.attention import attend, recognizable_mask
from mlxtune.engine.experts import lean_experts
from mlxtune.engine.patches import swapped

# A model that is given no cache gets its masks from one of these.
_MAKE_MASKS = "mlx_lm.models.base", "mlx_vlm.models.base"


@contextmanager
def suited_kernels() -> Iterator[None]:
    """Swap attention, scans and experts for lean forms that have a gradient on every back end."""
    attention = partial(attend, mx.fast.scaled_dot_product_attention)
    loop = gated_delta.gated_delta_ops

    def scan(*arrays: Any) -> Any:
        # mlx-lm trains through a Python loop over tokens. MLX's operation has a fused backward on
        # Metal for the usual head sizes, and is the same loop elsewhere.
        mask = arrays[6]
        return tuple(mx.fast.gated_delta_update(*arrays)) if mask is None else loop(*arrays)

    with ExitStack() as stack:
        stack.enter_context(swapped(mx.fast, "scaled_dot_product_attention", attention))
        for name in _MAKE_MASKS:
            if module := sys.modules.get(name):
                stack.enter_context(swapped(module, "create_causal_mask", recognizable_mask))
        stack.enter_context(swapped(gated_delta, "gated_delta_ops", scan))
        stack.enter_context(swapped(rwkv7, "wkv7_kernel", _wkv7_by_token))
        stack.enter_context(lean_experts())
        yield


@contextmanager
def training(model: nn.Module, dropout: bool | None = None) -> Iterator[None]:
    """Put the model in training mode for a while. `dropout` is turned on or off, or left as it is.

    In evaluation mode some layers take Metal kernels that have no gradient.
    """
    modes = [(module, module.training) for module in model.modules()]
    for module, mode in modes:
        if isinstance(module, nn.Dropout):
            module._training = mode if dropout is None else dropout
        else:
            module._training = True
    try:
        yield
    finally:
        for module, mode in modes:
            module._training = mode


def _wkv7_by_token(*arrays: mx.array) -> tuple[mx.array, mx.array]:
    """Run RWKV 7's scan in plain operations. On Metal, mlx-lm takes its kernel even to train."""
    *sequences, state = arrays
    outputs = []
    for token in range(sequences[0].shape[1]):
        output, state = rwkv7._wkv7_step_ops(*(each[:, token] for each in sequences), state)
        outputs.append(output.squeeze(-1))
    return mx.stack(outputs, axis=1).astype(sequences[0].dtype), state
