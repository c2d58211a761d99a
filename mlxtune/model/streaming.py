"""Leave frozen weights in their files: read a block just ahead of its use, and drop it after.

MLX loads lazily, so a weight that is not in memory is simply an array that nobody has evaluated.
Dropping one means putting a fresh such array in its place.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine.traversal import NotStreamableError, WeightLoader
from mlxtune.errors import InputError, first_line, switch
from mlxtune.layers import stored_bits
from mlxtune.model.file_changes import WatchedFile
from mlxtune.model.files import WEIGHTS
from mlxtune.model.weights import sanitized


@dataclass(frozen=True)
class _Slot:
    """Where the stored tensor `name` goes. Adapters wrap a layer, but leave it the same object."""

    layer: nn.Module
    key: str
    name: str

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
        """Without a `folder` it only tells sizes."""
        self._model, self._folder = model, folder
        self._paths = sorted(folder.glob(WEIGHTS)) if folder else []
        self._watched = [WatchedFile(path) for path in self._paths]
        self._stream = _reading_stream(threading.current_thread())
        self._unread: dict[str, mx.array] = {}
        self._stored: dict[int, list[mx.array]] = {}
        self._in_use: set[int] = set()
        self._source_bytes = 0  # Of the largest tensor that is quantized as it is read.
        owners = {id(m): id(block) for block in model.layers for m in block.modules()}
        self._slots: dict[int, list[_Slot]] = {id(b): [] for b in (None, *model.layers)}
        chosen = {id(layer) for module in only or [model] for layer in module.modules()}
        for path, layer in model.named_modules():
            for key, value in layer.items() if id(layer) in chosen else []:
                if isinstance(value, mx.array) and not key.startswith("_"):
                    slot = _Slot(layer, key, f"{path}.{key}".lstrip("."))
                    self._slots[owners.get(id(layer), id(None))].append(slot)

    def start(self) -> None:
        self._slots = {k: [s for s in slots if s.is_frozen] for k, slots in self._slots.items()}
        for slot in (slot for slots in self._slots.values() for slot in slots):
            if stored_bits(slot.layer) and "scales" not in slot.layer:
                raise NotStreamableError(f"{slot.name} was dequantized after loading")
        if self._folder:
            found = self._open()
            for slot in (slot for slots in self._slots.values() for slot in slots):
                if slot.name not in found or found[slot.name].shape != slot.layer[slot.key].shape:
                    raise NotStreamableError(f"mlx-lm rebuilds {slot.name} as it loads")
            for group in self._slots:
                self._refresh(group)

    def arrays(self) -> list[mx.array]:
        """Those that must stay unevaluated."""
        return [slot.layer[slot.key] for slots in self._slots.values() for slot in slots]

    def block_bytes(self) -> list[int]:
        groups = (self._slots[id(block)] for block in self._model.layers)
        return [sum(slot.layer[slot.key].nbytes for slot in slots) for slots in groups]

    def largest_bytes(self) -> int:
        """The most that is loaded at once: two blocks, or the embedding or the head."""
        layers: dict[int, int] = {}
        for slot in self._slots[id(None)]:
            layers[id(slot.layer)] = layers.get(id(slot.layer), 0) + slot.layer[slot.key].nbytes
        return max(2 * max(self.block_bytes()), *layers.values(), 0) + self._source_bytes

    def need(self, current: nn.Module | None, following: nn.Module | None = None) -> None:
        wanted = {id(current)} if following is None else {id(current), id(following)}
        self._check_files()
        with self._reading():
            self._release(self._in_use - wanted)
            self._in_use = wanted
            if current is not None:
                self._stored[id(current)] = []  # A tensor that is converted can then go.
                for slot in self._slots[id(current)]:
                    mx.eval(slot.layer[slot.key])
            if following is not None and not self._source_bytes:  # All its sources would load.
                mx.async_eval(self._stored[id(following)])

    def release(self) -> None:
        """Every step ends here, so nothing that was computed from a changed file is used."""
        with self._reading():
            self._release(self._in_use)
            self._in_use = set()

    def drop(self) -> None:
        """If the files have changed, what was read before that is all that there is."""
        with suppress(InputError):
            self._check_files()
            self._in_use = set(self._slots)
            self.release()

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
                    f" use {switch('resume')}."
                ) from None

    def _release(self, groups: set[int]) -> None:
        mx.synchronize()  # The last tile may still be using them.
        mx.synchronize(self._stream)
        for group in groups:
            self._refresh(group)

    def _refresh(self, group: int) -> None:
        slots = self._slots[group]
        if any(slot.name not in self._unread for slot in slots):
            self._unread = self._open()
        stored = [self._unread.pop(slot.name) for slot in slots]
        for slot, tensor in zip(slots, stored, strict=True):
            slot.layer[slot.key] = tensor.astype(slot.layer[slot.key].dtype)
        self._stored[group] = [] if group == id(None) else stored

    def _open(self) -> dict[str, mx.array]:
        """All tensors as the model has them, with any `q_bits`. Only headers are read."""
        tensors: Any = {}
        with mx.stream(self._stream):
            try:
                for file in self._paths:
                    tensors.update(mx.load(str(file), stream=self._stream))
            except RuntimeError as error:
                raise InputError(f"{self._folder}: {first_line(error)}. Put it back.") from None
            tensors = sanitized(self._model, tensors)
        for slot in (slot for slots in self._slots.values() for slot in slots):
            stem, layer = slot.name.removesuffix("scales"), slot.layer
            if slot.key == "scales" and slot.name not in tensors and stem + "weight" in tensors:
                self._source_bytes = max(self._source_bytes, tensors[stem + "weight"].nbytes)
                packed = mx.quantize(tensors[stem + "weight"], layer.group_size, layer.bits)
                names = (stem + part for part in ("weight", "scales", "biases"))
                tensors.update(zip(names, packed, strict=True))
        return tensors


@cache
def _reading_stream(thread: threading.Thread) -> mx.Stream:
    """Reading on it overlaps with other work. A stream belongs to one `thread`, and never ends."""
    return mx.new_stream(mx.cpu)
