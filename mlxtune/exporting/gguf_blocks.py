"""Repack MLX's arrays as GGUF's tensor types. No weight is rounded here.

MLX's affine quantization stores `scale * code + bias` for a group of weights. So do Q4_1 and Q5_1,
for a block of 32. Q8_0 has no bias, and holds a grid that is symmetric about zero.
"""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import quant_shape_to_byte_shape

from mlxtune.errors import InputError
from mlxtune.exporting.layout import Tensor
from mlxtune.exporting.rounding import codes_of, row_ranges

BLOCK = 32
# Codes of 2 and 3 bits fit into 4.
_TYPES_BY_BITS = {
    2: TensorType.Q4_1,
    3: TensorType.Q4_1,
    4: TensorType.Q4_1,
    5: TensorType.Q5_1,
    8: TensorType.Q8_0,
}
_FLOAT_TYPES = {
    mx.float32: TensorType.F32,
    mx.float16: TensorType.F16,
    mx.bfloat16: TensorType.BF16,
}


class ScaleRounding:
    """What it changes that a GGUF file has its scales and biases in float16."""

    def __init__(self) -> None:
        self._groups = 0
        self._largest_error = 0.0

    def in_float16(self, scales: mx.array, biases: mx.array, bits: int) -> np.ndarray:
        """Return each group's scale and bias as a pair."""
        exact = mx.stack([scales, biases], axis=-1).astype(mx.float32)
        rounded = exact.astype(mx.float16)
        difference = np.abs(np.array(rounded - exact))
        errors = difference[..., 0] * (2**bits - 1) + difference[..., 1]
        self._groups += int(np.count_nonzero(errors))
        self._largest_error = max(self._largest_error, float(errors.max()))
        return np.array(rounded)

    def findings(self) -> Iterator[str]:
        if self._groups:
            yield (
                f"GGUF stores scales in float16, which rounds those of {self._groups:,} of the"
                f" groups. That moves no weight by more than {self._largest_error:.1e}."
            )


def type_of(tensor: Tensor) -> TensorType:
    """Return the type that a tensor has in the file."""
    if tensor.quantization:
        return _TYPES_BY_BITS[tensor.quantization["bits"]]
    if not is_matrix(tensor):
        return TensorType.F32
    return _FLOAT_TYPES[tensor.dtype or tensor.base.dtype]


def is_matrix(tensor: Tensor) -> bool:
    """Tell whether llama.cpp only multiplies by it or looks rows up. It wants others in float32."""
    return tensor.base.ndim > 1 and ".conv1d." not in tensor.name


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape in the file. A depthwise convolution has no axis for its one channel."""
    return tensor.base.shape if is_matrix(tensor) else tensor.base.shape[:2]


def encoded(tensor: Tensor, arrays: list[mx.array], rounding: ScaleRounding) -> np.ndarray:
    """Return a tensor's data, row by row, from the arrays in which MLX stores it."""
    kind = type_of(tensor)
    for array in arrays:
        in_float16 = kind is TensorType.F16 or tensor.quantization
        if in_float16 and mx.issubdtype(array.dtype, mx.floating):
            _check_fits_float16(tensor.name, array)
    if kind is TensorType.F32:
        return np.asarray(arrays[0].astype(mx.float32)).reshape(shape_of(tensor))
    if not tensor.quantization:
        return np.asarray(arrays[0].view(mx.uint16))  # NumPy has no bfloat16.
    data = np.empty(quant_shape_to_byte_shape(tensor.base.shape, kind), np.uint8)
    for rows in row_ranges(tensor):
        grid = [array[rows] for array in arrays]
        blocks = _blocks(grid, tensor.quantization["bits"], rounding)
        data[rows] = blocks.reshape(data[rows].shape)
    return data


def _check_fits_float16(name: str, array: mx.array) -> None:
    extremes = mx.stack([array.min(), array.max()]).astype(mx.float16)
    if not mx.isfinite(extremes).all():
        raise InputError(
            f"{name} has numbers that float16 cannot hold. Export it with --dtype bfloat16, and"
            " without --q-bits."
        )


def _blocks(grid: list[mx.array], bits: int, rounding: ScaleRounding) -> np.ndarray:
    """Return the bytes of each block of some rows."""
    packed, scales, biases = grid
    codes = codes_of(packed, scales, bits).astype(np.uint8).reshape(-1, BLOCK)
    pairs = rounding.in_float16(scales, biases, bits).reshape(-1, 2)
    pairs = pairs.repeat(len(codes) // len(pairs), axis=0).view(np.uint8)
    if bits == 8:  # The scale, and each code as a signed byte.
        return np.hstack([pairs[:, :2], codes ^ 128])
    # A byte has one code of the block's first half, and one of its second.
    low_bits = codes[:, : BLOCK // 2] & 15 | codes[:, BLOCK // 2 :] << 4
    if bits == 5:
        fifth_bits = np.packbits(codes >> 4, axis=-1, bitorder="little")
        return np.hstack([pairs, fifth_bits, low_bits])
    return np.hstack([pairs, low_bits])
