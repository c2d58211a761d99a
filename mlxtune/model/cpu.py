"""Speed on the CPU back end, where only float32 matrix products have a fast BLAS."""

from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlxtune import notices
from mlxtune.device import backend
from mlxtune.layers import dequantized, freeze, is_quantized

_WEIGHTS_AT_ONCE = 2**21
_FEW_TOKENS = 8  # Up to here, unpacking costs more than it saves.


def float32_fits(model: nn.Module, room: int) -> bool:
    """Tell whether the model in float32 leaves some of `room` to train in."""
    return 4 * utils.get_total_parameters(model) <= 0.8 * room


def fast_on_cpu(model: nn.Module) -> nn.Module:
    """Convert the model to float32, if it runs on the CPU and would be slow otherwise."""
    if not _is_slow(model):
        return model
    notices.inform(
        "cpu-float32", "Weights are converted to float32 for speed on the CPU (cpu_float32)."
    )
    model = dequantized(model)
    model.set_dtype(mx.float32)
    freeze(model)
    return model


def float32_but_packed(model: nn.Module) -> nn.Module:
    """On the CPU, compute in float32, and unpack quantized weights only a few rows at a time."""
    if _is_slow(model):
        model.set_dtype(mx.float32)
        for layer in model.modules():
            if type(layer) is nn.QuantizedLinear:
                object.__setattr__(layer, "__class__", _UnpackingLinear)
    return model


def _is_slow(model: nn.Module) -> bool:
    types = {parameter.dtype for _, parameter in tree_flatten(model.parameters())}
    return backend.on_cpu() and (is_quantized(model) or bool(types & {mx.bfloat16, mx.float16}))


class _UnpackingLinear(nn.QuantizedLinear):
    """A quantized layer that multiplies by dense pieces of its weight, one after another."""

    def __call__(self, x: mx.array) -> mx.array:
        if x.size <= _FEW_TOKENS * x.shape[-1]:
            return super().__call__(x)
        packed = [self[name] for name in ("weight", "scales", "biases") if name in self]
        step = max(1, _WEIGHTS_AT_ONCE // x.shape[-1])
        pieces = [slice(start, start + step) for start in range(0, self.weight.shape[0], step)]

        def unpack(rows: slice, after: mx.array) -> mx.array:
            weight, scales, *rest = mx.depends([part[rows] for part in packed], [after])
            biases = rest[0] if rest else None
            return mx.dequantize(
                weight, scales, biases, self.group_size, self.bits, self.mode
            ).astype(after.dtype)

        @mx.custom_function
        def product(x: mx.array) -> mx.array:
            outputs = [x]
            for rows in pieces:
                outputs.append(x @ unpack(rows, outputs[-1]).T)
            return mx.concatenate(outputs[1:], axis=-1)

        @product.vjp
        def _(x: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
            total = mx.depends(mx.zeros_like(x), cotangent)
            for rows in pieces:
                total = total + cotangent[..., rows] @ unpack(rows, total)
            return total

        y = cast(mx.array, product(x))
        return y + self.bias if "bias" in self else y
