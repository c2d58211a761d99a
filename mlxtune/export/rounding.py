"""Round merged weights for storing, and measure what that leaves of the update."""

import logging

import mlx.core as mx
import numpy as np

from mlxtune.engine.trees import Arrays
from mlxtune.export.precision import Precision
from mlxtune.export.tensors import Tensor

log = logging.getLogger(__name__)

_WEIGHTS_AT_ONCE = 2**20
_WELL_KEPT = 0.9


class Survival:
    """The change that is stored, against the update that was meant, over all updated weights."""

    def __init__(self) -> None:
        self._sums = np.zeros(3)

    def add(self, change: mx.array, update: mx.array) -> None:
        terms = change * update, mx.square(change - update), mx.square(update)
        self._sums += np.array(mx.stack([term.sum() for term in terms]))

    def report(self, precision: Precision) -> None:
        along, error, meant = self._sums
        if not meant:
            return
        share, noise = along / meant, (error / meant) ** 0.5
        log.info(
            "%.1f%% of the update survives. Rounding is %.2g times its size.", 100 * share, noise
        )
        if share < _WELL_KEPT or noise > 1:
            remedy = "more --q-bits, or no --quantize" if precision.quantize else "--dtype float32"
            log.warning("The model may seem to forget its tuning. If so, try %s.", remedy)


def stored(tensor: Tensor, precision: Precision, survival: Survival) -> Arrays:
    """What goes into the file for `tensor`, evaluated."""
    dtype = getattr(mx, precision.dtype) if precision.dtype else tensor.base.dtype
    if tensor.update is None and (tensor.packed or not tensor.quantization):
        arrays = tensor.packed or {tensor.name: tensor.base}
        arrays = {
            name: array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array
            for name, array in arrays.items()
        }
    else:
        step = max(1, _WEIGHTS_AT_ONCE * len(tensor.base) // tensor.base.size)
        starts = range(0, len(tensor.base), step)
        pieces = [_rounded(tensor, slice(a, a + step), dtype, survival) for a in starts]
        stem = tensor.name.removesuffix("weight")
        names = tensor.name, stem + "scales", stem + "biases"
        arrays = {
            n: mx.concatenate(list(p))
            for n, p in zip(names, zip(*pieces, strict=True), strict=False)
        }
    mx.eval(arrays)
    return arrays


def _rounded(tensor: Tensor, rows: slice, dtype: mx.Dtype, survival: Survival) -> list[mx.array]:
    base = tensor.base[rows].astype(mx.float32)
    merged = (base if tensor.update is None else base + tensor.update[rows]).astype(dtype)
    arrays = [merged]
    if tensor.quantization:
        arrays = list(mx.quantize(merged, **tensor.quantization))
        merged = mx.dequantize(*arrays, **tensor.quantization)  # type: ignore[arg-type]
    mx.eval(arrays)  # Frees this piece's float32 copies.
    if tensor.update is not None:
        survival.add(merged - base, tensor.update[rows])
    return arrays
