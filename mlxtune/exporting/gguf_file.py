"""Write a GGUF file, with one tensor in memory at a time."""

import math
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import gguf
import numpy as np


def declare_tensor(
    writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType
) -> None:
    """Add a tensor to the file's table of contents. `shape` counts weights, and not bytes."""
    size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)


def write_file(writer: gguf.GGUFWriter, tensors: Iterable[np.ndarray]) -> None:
    """Write the metadata, and then the data of the tensors in the order of their declaration."""
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for data in tensors:
            writer.write_tensor_data(np.ascontiguousarray(data).view(_CheckedArray))
            del data  # Or it would stay while the next one is made.


class _CheckedArray(np.ndarray):
    """An array that raises if it cannot be written.

    gguf writes with `tofile`, and NumPy's own ignores a failure to write its last buffer.
    """

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.data)
