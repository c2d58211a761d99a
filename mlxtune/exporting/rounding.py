"""Round merged weights for storing, and measure what that leaves of the update."""

import zlib
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlxtune.engine.trees import Arrays
from mlxtune.exporting.layout import Tensor

_WEIGHTS_AT_ONCE = 2**20
_WELL_KEPT = 0.9
_MOST_MADE_UP = 1.1


class UpdateRetention:
    """How much of the update is in the change that is stored, over all updated weights."""

    def __init__(self) -> None:
        self._along = 0.0  # The dot product of the change and the update.
        self._meant = 0.0  # That of the update with itself.

    def add(self, change: mx.array, update: mx.array) -> None:
        self._along += float((change * update).sum())
        self._meant += float(mx.square(update).sum())

    @property
    def is_poor(self) -> bool:
        return self._along < _WELL_KEPT * self._meant

    def findings(self) -> Iterator[str]:
        if self._meant:
            yield f"{self._along / self._meant:.1%} of the update survives rounding."


def stored(tensor: Tensor, survival: UpdateRetention) -> Arrays:
    """Return the evaluated arrays that go into the file for `tensor`."""
    dtype = tensor.dtype or tensor.base.dtype
    if tensor.update is None and (tensor.packed or not tensor.quantization):
        arrays = tensor.packed or {tensor.name: tensor.base}
        arrays = {
            name: array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) else array
            for name, array in arrays.items()
        }
    else:
        pieces = [_rounded(tensor, rows, dtype, survival) for rows in row_ranges(tensor)]
        stem = tensor.name.removesuffix("weight")
        names = [tensor.name, stem + "scales", stem + "biases"][: len(pieces[0])]
        arrays = {
            name: mx.concatenate([piece[place] for piece in pieces])
            for place, name in enumerate(names)
        }
    mx.eval(arrays)
    return arrays


def row_ranges(tensor: Tensor) -> list[slice]:
    """Divide a tensor into pieces whose float32 copies are small."""
    rows = len(tensor.base)
    at_once = max(1, _WEIGHTS_AT_ONCE * rows // tensor.base.size)
    return [slice(start, start + at_once) for start in range(0, rows, at_once)]


def codes_of(packed: mx.array, scales: mx.array, bits: int) -> np.ndarray:
    """Unpack the integers of an affine quantization, as floats."""
    group_size = packed.shape[-1] * 32 // bits // scales.shape[-1]
    ones = mx.ones(scales.shape)
    return np.array(mx.dequantize(packed, ones, 0 * ones, group_size, bits))


def _rounded(
    tensor: Tensor, rows: slice, dtype: mx.Dtype, survival: UpdateRetention
) -> list[mx.array]:
    """Merge and round some rows. Return their weights and, if quantized, scales and biases."""
    base = tensor.base[rows].astype(mx.float32)
    wanted = base if tensor.update is None else base + tensor.update[rows]
    merged = wanted.astype(dtype)
    arrays = [merged]
    quantization = tensor.quantization
    if quantization:
        if tensor.is_symmetric:
            arrays = _rounded_symmetrically(wanted, quantization["group_size"], dtype)
        else:
            arrays = list(mx.quantize(merged, **quantization))
        merged = mx.dequantize(*arrays, **quantization)  # type: ignore[arg-type]
        if tensor.packed and tensor.update is not None and quantization["mode"] == "affine":
            grid = [array[rows] for array in tensor.packed.values()]
            seed = zlib.crc32(tensor.name.encode()), rows.start
            on_grid = _rounded_at_random(grid, tensor.update[rows], quantization["bits"], seed)
            on_grid[1:] = [array.astype(dtype) for array in on_grid[1:]]
            merged_on_grid = mx.dequantize(*on_grid, **quantization)  # type: ignore[arg-type]
            if not _is_new_grid_better(merged - base, merged_on_grid - base, tensor.update[rows]):
                arrays, merged = on_grid, merged_on_grid
    mx.eval(arrays)  # Frees this piece's float32 copies.
    if tensor.update is not None:
        survival.add(merged - base, tensor.update[rows])
    return arrays


def _is_new_grid_better(change: mx.array, change_on_old_grid: mx.array, update: mx.array) -> bool:
    """Tell whether quantizing anew keeps the update, and comes nearer to it than the old grid.

    The first alone is not enough: beside a tiny update, the noise of rounding can pass for it.
    """
    retention = UpdateRetention()
    retention.add(change, update)
    is_nearer = mx.square(change - update).sum() < mx.square(change_on_old_grid - update).sum()
    return bool(is_nearer) and not retention.is_poor


def _rounded_symmetrically(weights: mx.array, group_size: int, dtype: mx.Dtype) -> list[mx.array]:
    """Round to 8 bits with code 128 at zero, and with scales that float16 holds as well."""
    groups = mx.unflatten(weights, -1, (-1, group_size))
    scales = (mx.abs(groups).max(axis=-1) / 127).astype(mx.float16).astype(dtype)
    steps = mx.where(scales == 0, 1, scales)[..., None]
    codes = (mx.clip(mx.round(groups / steps), -127, 127) + 128).astype(mx.uint8)
    return [codes.reshape(weights.shape).view(mx.uint32), scales, -128 * scales]


def _rounded_at_random(
    grid: list[mx.array], update: mx.array, bits: int, seed: tuple[int, int]
) -> list[mx.array]:
    """Round stochastically: move each code by its update, up or down with fair odds.

    An update that is far smaller than a step of the grid would be lost by rounding to the nearest
    code. This keeps it on average, and leaves most codes and all scales and biases as they are.
    """
    packed, scales, biases = grid
    steps = np.array(scales.astype(mx.float32))[..., None]
    moves = np.array(update).reshape(*scales.shape, -1) / np.where(steps == 0, np.inf, steps)
    codes = codes_of(packed, scales, bits)
    moves *= _make_up_factor(codes.reshape(moves.shape), moves, steps, bits)
    # NumPy's legacy generator gives the same numbers on every machine and in every version.
    moves = np.floor(moves + np.random.RandomState(seed).random_sample(moves.shape))
    codes = np.clip(codes + moves.reshape(codes.shape), 0, 2**bits - 1).astype(np.uint8)
    # MLX lays the codes end to end, lowest bit first.
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    words = np.packbits(stream, bitorder="little").view("<u4").reshape(packed.shape)
    return [mx.array(words), scales, biases]


def _make_up_factor(codes: np.ndarray, moves: np.ndarray, steps: np.ndarray, bits: int) -> float:
    """Return how much further the codes have to move for the update to keep its size.

    A code at either end of the grid cannot move outwards, so the others make up for its part.
    """
    possible = np.clip(moves, -codes, 2**bits - 1 - codes)
    weighted = moves * steps**2
    meant, kept = (float((each * weighted).sum(dtype=np.float64)) for each in (moves, possible))
    return min(meant / kept, _MOST_MADE_UP) if kept else 1.0
