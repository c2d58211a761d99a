"""A whole model as one GGUF file, with the adapter merged in.

The weights are merged and rounded as for an MLX folder, but only to grids that GGUF has too. So
the file holds the same numbers as that folder would, and MLX can score it without llama.cpp.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np

from mlxtune import notices
from mlxtune.errors import InputError
from mlxtune.exporting import gguf_blocks, gguf_layout
from mlxtune.exporting.gguf_blocks import BLOCK, ScaleRounding
from mlxtune.exporting.gguf_families import USE_MERGED, describe
from mlxtune.exporting.gguf_file import declare_tensor, write_file
from mlxtune.exporting.gguf_tokenizer import tokenizer_metadata
from mlxtune.exporting.layout import Tensor
from mlxtune.exporting.merged import write_folder
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.rounding import UpdateRetention, stored
from mlxtune.exporting.tensors import loaded_tensors
from mlxtune.exporting.trained import Trained

_ROUTER = "ffn_gate_inp.weight"


class GgufModel:
    """A run's model, checked to fit into a GGUF file. Making one reads no weights."""

    def __init__(self, trained: Trained, precision: Precision) -> None:
        if trained.library != "mlx-lm":
            raise InputError(
                "This run takes images, and a GGUF file holds only a text model. Use --format"
                " merged, which mlx-vlm loads."
            )
        self._trained = trained
        self._precision = precision
        self._description = describe(trained.files, trained.base())
        self._add_tokenizer = tokenizer_metadata(trained, self._description.args.vocab_size)
        self._tensors()  # Refuses an adapter or a tensor that does not fit.
        self.survival = UpdateRetention()
        self.scale_rounding = ScaleRounding()
        if trained.files.has_tower:
            notices.inform("text-only", "The GGUF file has the text model, and takes no images.")

    def write(self, path: Path) -> None:
        """Write the file, and measure `survival` and `scale_rounding` on the way."""
        tensors = self._tensors()
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._description.architecture])
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(path.stem)
        writer.add_file_type(_file_type(tensors))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._add_settings(writer)
        self._add_tokenizer(writer)
        self._declare(writer, tensors)
        write_file(writer, self._data(tensors))

    def write_for_mlx(self, folder: Path) -> None:
        """Write the file's weights as a folder that MLX can score."""
        tensors = [_with_wide_embedding(tensor) for tensor in self._tensors()]
        write_folder(folder, self._trained, tensors, {"format": "mlx"}, dtype=None)

    def _add_settings(self, writer: gguf.GGUFWriter) -> None:
        adders = {
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in self._description.metadata.items():
            adders[type(value)](key.format(arch=writer.arch), value)  # type: ignore[operator]

    def _declare(self, writer: gguf.GGUFWriter, tensors: list[Tensor]) -> None:
        divisors = self._description.rope_divisors
        if divisors is not None:
            declare_tensor(writer, "rope_freqs.weight", divisors.shape, gguf_blocks.TensorType.F32)
        for tensor in tensors:
            shape = gguf_blocks.shape_of(tensor)
            declare_tensor(writer, self._name(tensor), shape, gguf_blocks.type_of(tensor))

    def _data(self, tensors: list[Tensor]) -> Iterator[np.ndarray]:
        """Yield each tensor's data. It empties `tensors`, which would keep what has been read."""
        if self._description.rope_divisors is not None:
            yield self._description.rope_divisors
        while tensors:
            yield self._data_of(tensors.pop(0))

    def _data_of(self, tensor: Tensor) -> np.ndarray:
        arrays = list(stored(tensor, self.survival).values())
        data = gguf_blocks.encoded(tensor, arrays, self.scale_rounding)
        data = gguf_layout.with_constants_applied(tensor.name, data, self._description)
        data = gguf_layout.with_rows_in_order(tensor.name, data, self._description)
        return gguf_layout.with_columns_in_order(tensor.name, data, self._description)

    def _name(self, tensor: Tensor) -> str:
        name = gguf_layout.gguf_name(tensor.name, self._description)
        if not name:
            raise InputError(f"llama.cpp has no place for {tensor.name}. {USE_MERGED}")
        return name

    def _tensors(self) -> list[Tensor]:
        """Return the model's lazy tensors, each with the precision that it is to get."""
        tensors = [self._with_precision(tensor) for tensor in loaded_tensors(self._trained)]
        if self._precision.quantize and not any(tensor.quantization for tensor in tensors):
            raise InputError(
                f"No layer's width is a multiple of {BLOCK}, so none can be quantized. Leave out"
                " --quantize and --q-bits."
            )
        return tensors

    def _with_precision(self, tensor: Tensor) -> Tensor:
        is_router = self._name(tensor).endswith(_ROUTER)
        if is_router or not gguf_blocks.is_matrix(tensor):
            is_exact = tensor.update is None and not is_router
            return _dense(tensor, tensor.base.dtype if is_exact else mx.float32)
        if self._precision.dtype:
            return _dense(tensor, getattr(mx, self._precision.dtype))

        present = tensor.quantization
        bits = self._precision.bits
        if not bits and present:
            bits = present["bits"] if present["mode"] == "affine" and present["bits"] <= 5 else 8
        if not bits and self._precision.quantize and not self._trained.is_quantized:
            bits = 4
        width = gguf_layout.columns_moved_together(tensor.name, self._description)
        if not bits or (width or tensor.base.shape[-1]) % BLOCK:
            return _dense(tensor, tensor.base.dtype)
        if present and (present["mode"], present["bits"]) == ("affine", bits) and bits != 8:
            return tensor
        quantization = {"group_size": BLOCK, "bits": bits, "mode": "affine"}
        return replace(tensor, quantization=quantization, packed=None, is_symmetric=bits == 8)


def _dense(tensor: Tensor, dtype: mx.Dtype) -> Tensor:
    return replace(tensor, quantization=None, packed=None, dtype=dtype)


def _with_wide_embedding(tensor: Tensor) -> Tensor:
    """Keep MLX from computing in float16 for a model that was not made for it.

    The activations take the embedding's type, and llama.cpp's are float32 whatever the file has.
    """
    dtype = tensor.dtype or tensor.base.dtype
    is_narrowed = dtype == mx.float16 and tensor.base.dtype != mx.float16
    if is_narrowed and tensor.name.endswith("embed_tokens.weight"):
        return replace(tensor, dtype=mx.float32)
    return tensor


def _file_type(tensors: list[Tensor]) -> gguf.LlamaFileType:
    """Return the label by which programs show the file's precision: that of most weights."""
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[gguf_blocks.type_of(tensor).name] += tensor.base.size
    [(usual, _)] = weights.most_common(1)
    return gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"]
