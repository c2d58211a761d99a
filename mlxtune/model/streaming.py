"""Leave frozen weights in their files: read a block just ahead of its use, and drop it after.

MLX loads lazily, so a weight that is not in memory is simply an array that nobody has evaluated.
Dropping one means putting a fresh such array in its place.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine.traversal import NotStreamableError, WeightLoader
from mlxtune.errors import InputError, as_option, first_line
from mlxtune.layers import stored_bits
from mlxtune.model.file_changes import WatchedFile
from mlxtune.model.files import WEIGHTS
from mlxtune.model.weights import sanitized

_OUTER = id(None)
"""The group of the weights outside the blocks. A block's group is the block's `id`."""


@dataclass(frozen=True)
class _Slot:
    """Where the stored tensor `name` goes. Adapters wrap a layer, but leave it the same object."""

    layer: nn.Module
    key: str
    name: str

    @property
    def array(self) -> mx.array:
        return self.layer[self.key]

    @property
    def is_frozen(self) -> bool:
        return self.key in self.layer._no_grad


class StreamedWeights(WeightLoader):
    """Reads a model's weights as they are needed. Make it before adapters, and `start` it after.

    Or it reads `only` those of some modules that have no adapters, and can be made at any time.
    """

    streamed = True

    def __init__(
        self, model: nn.Module, folder: Path | None, only: Sequence[nn.Module] | None = None
    ) -> None:
        """Find the model's weights. Without a `folder` it only tells their sizes."""
        self._model = model
        self._folder = folder
        self._paths = sorted(folder.glob(WEIGHTS)) if folder else []
        self._watched = [WatchedFile(path) for path in self._paths]
        self._stream = _reading_stream(threading.current_thread())
        self._unread: dict[str, mx.array] = {}
        self._stored: dict[int, list[mx.array]] = {}
        self._in_use: set[int] = set()
        self._source_bytes = 0  # Of the largest tensor that is quantized as it is read.
        self._slots = _slots_by_group(model, only or [model])

    def start(self) -> None:
        """Take over the weights that are frozen. Raises if one cannot be read from the files."""
        for group, slots in self._slots.items():
            self._slots[group] = [slot for slot in slots if slot.is_frozen]
        for slot in self._all_slots():
            if stored_bits(slot.layer) and "scales" not in slot.layer:
                raise NotStreamableError(f"{slot.name} was dequantized after loading")
        if self._folder:
            found = self._open()
            for slot in self._all_slots():
                if slot.name not in found or found[slot.name].shape != slot.array.shape:
                    raise NotStreamableError(f"mlx-lm rebuilds {slot.name} as it loads")
            for group in self._slots:
                self._refresh(group)

    def arrays(self) -> list[mx.array]:
        """Return the streamed weights, which must stay unevaluated."""
        return [slot.array for slot in self._all_slots()]

    def block_bytes(self) -> list[int]:
        """Return the size of each block's streamed weights."""
        groups = (self._slots[id(block)] for block in self._model.layers)
        return [sum(slot.array.nbytes for slot in slots) for slots in groups]

    def largest_bytes(self) -> int:
        """Return the most that is loaded at once: two blocks, or the embedding or the head."""
        by_layer = Counter[int]()
        for slot in self._slots[_OUTER]:
            by_layer[id(slot.layer)] += slot.array.nbytes
        largest_outer = max(by_layer.values(), default=0)
        return max(2 * max(self.block_bytes()), largest_outer) + self._source_bytes

    def need(self, current: nn.Module | None, following: nn.Module | None = None) -> None:
        wanted = {id(current)} if following is None else {id(current), id(following)}
        self._check_files()
        with self._reading():
            self._release(self._in_use - wanted)
            self._in_use = wanted
            if current is not None:
                self._stored[id(current)] = []  # A tensor that is converted can then go.
                for slot in self._slots[id(current)]:
                    mx.eval(slot.array)
            if following is not None and not self._source_bytes:  # All its sources would load.
                mx.async_eval(self._stored[id(following)])

    def release(self) -> None:
        """Let go of the weights in use, and check that their files have not changed.

        Every step ends here, so nothing that was computed from a changed file is used.
        """
        with self._reading():
            self._release(self._in_use)
            self._in_use = set()

    def drop(self) -> None:
        """Let go of all weights, unless the files have changed and they cannot be read again."""
        with suppress(InputError):
            self._check_files()
            self._in_use = set(self._slots)
            self.release()

    def _all_slots(self) -> list[_Slot]:
        return [slot for slots in self._slots.values() for slot in slots]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        finally:  # A change also explains a read that failed.
            self._check_files()

    def _check_files(self) -> None:
        for file in self._watched:
            if file.has_changed():
                raise InputError(
                    f"{file.name} was changed or removed while the run was reading weights from"
                    " it. Nothing was trained on the new contents. Put the original back, and"
                    f" use {as_option('resume')}."
                ) from None

    def _release(self, groups: set[int]) -> None:
        mx.synchronize()  # The last tile may still be using them.
        mx.synchronize(self._stream)
        for group in groups:
            self._refresh(group)

    def _refresh(self, group: int) -> None:
        """Put unevaluated arrays in place of a group's weights."""
        slots = self._slots[group]
        if any(slot.name not in self._unread for slot in slots):
            self._unread = self._open()
        stored = [self._unread.pop(slot.name) for slot in slots]
        for slot, tensor in zip(slots, stored, strict=True):
            slot.layer[slot.key] = tensor.astype(slot.array.dtype)
        self._stored[group] = [] if group == _OUTER else stored

    def _open(self) -> dict[str, mx.array]:
        """Open all tensors as the model has them, with any `q_bits`. Only headers are read."""
        tensors: Any = {}
        with mx.stream(self._stream):
            try:
                for file in self._paths:
                    tensors.update(mx.load(str(file), stream=self._stream))
            except RuntimeError as error:
                raise InputError(f"{self._folder}: {first_line(error)}. Put it back.") from None
            tensors = sanitized(self._model, tensors)
        for slot in self._all_slots():
            stem = slot.name.removesuffix("scales")
            layer = slot.layer
            if slot.key == "scales" and slot.name not in tensors and stem + "weight" in tensors:
                self._source_bytes = max(self._source_bytes, tensors[stem + "weight"].nbytes)
                packed = mx.quantize(tensors[stem + "weight"], layer.group_size, layer.bits)
                names = (stem + part for part in ("weight", "scales", "biases"))
                tensors.update(zip(names, packed, strict=True))
        return tensors


def _slots_by_group(model: nn.Module, chosen: Sequence[nn.Module]) -> dict[int, list[_Slot]]:
    """Find the weights of the `chosen` modules, for each block and for what is outside them."""
    groups = {id(layer): id(block) for block in model.layers for layer in block.modules()}
    chosen_ids = {id(layer) for module in chosen for layer in module.modules()}
    slots: dict[int, list[_Slot]] = {_OUTER: []} | {id(block): [] for block in model.layers}
    for path, layer in model.named_modules():
        if id(layer) not in chosen_ids:
            continue
        for key, value in layer.items():
            if isinstance(value, mx.array) and not key.startswith("_"):
                slot = _Slot(layer, key, f"{path}.{key}".lstrip("."))
                slots[groups.get(id(layer), _OUTER)].append(slot)
    return slots


@cache
def _reading_stream(thread: threading.Thread) -> mx.Stream:
    """Return the stream on which reading overlaps with other work.

    A stream belongs to one `thread` and never ends, so each thread has only one.
    """
    return mx.new_stream(mx.cpu)
