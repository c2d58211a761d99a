"""The vision tower. It is loaded for the images whose features are not stored, and then let go."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, reduce
from math import prod
from operator import getitem
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import get_total_parameters

from mlxtune.device import backend
from mlxtune.engine.patches import intercept, original
from mlxtune.errors import InputError
from mlxtune.layers import dequantized, embedding_table
from mlxtune.vision.image_registry import ImageRegistry, RegisteredImage


class FeatureStore(Protocol):
    """What the tower needs of the frozen cache's store."""

    is_full: bool

    def touch(self, key: str) -> bool: ...
    def make_room(self, wanted: int, count: int) -> None: ...
    def read(self, key: str, size: int) -> memoryview | None: ...
    def write(self, key: str, values: memoryview) -> None: ...


class Tower:
    """Computes the features of images, and keeps them in its `store` if it has one.

    An image's features come in `levels`: its embedding, and any that later blocks add. If the
    projector trains, the first level is instead the input of the module at `projector_path`.
    `whole` is mlx-vlm's model, which is only looked at. `load` gives another, to compute with.
    """

    def __init__(
        self, whole: nn.Module, load: Callable[[], nn.Module], image_registry: ImageRegistry
    ) -> None:
        self.image_registry = image_registry
        self._whole = whole
        self._load = load
        self._settings = whole.config.vision_config
        is_deep = hasattr(whole.language_model.get("model"), "_deepstack_process")
        self.levels = 1 + (len(self._settings.deepstack_visual_indexes) if is_deep else 0)
        self.projector_path: str | None = None
        self.store: FeatureStore | None = None
        self.upcoming: list[RegisteredImage] = []  # Those that the run is known to need.
        self._expected: dict[int, RegisteredImage] = {}
        self._unstored: dict[int, list[np.ndarray]] = {}

    @property
    def dtype(self) -> mx.Dtype:
        return self._embedding[1]

    def expect(self, pictures: Iterable[RegisteredImage]) -> None:
        """Note the images of one batch. What the store has no room for is kept until the next."""
        self._expected = {picture.token: picture for picture in pictures}
        self._unstored = {
            token: levels for token, levels in self._unstored.items() if token in self._expected
        }

    def features(self, picture: RegisteredImage, level: int, is_blank: bool = False) -> mx.array:
        """Return one level of an image's features. The tower runs only if they are not at hand."""
        shape = self._shape(picture, level)
        if is_blank:
            return mx.ones(shape, self.dtype)
        stored = None
        if self.store:
            stored = self.store.read(_key(picture, level), prod(shape) * self.dtype.size)
        if stored:
            values = np.frombuffer(stored, np.uint8)
        else:
            if picture.token not in self._unstored:
                self._run_with_its_batch(picture)
            values = self._unstored[picture.token][level]
        return mx.array(values).view(self.dtype).reshape(shape)

    def _run_with_its_batch(self, picture: RegisteredImage) -> None:
        """Compute this image, and while the tower is loaded, the batch's other missing ones."""
        others = [other for other in self.missing(self._expected.values()) if other is not picture]
        for each, levels in self.run([picture, *others]):
            if each is picture or not self._is_known(each):
                self._unstored[each.token] = levels

    def missing(self, pictures: Iterable[RegisteredImage]) -> list[RegisteredImage]:
        """Return the images whose features have to be computed.

        The others count as just used, so that they are evicted last.
        """
        return [picture for picture in pictures if not self._is_known(picture)]

    def _is_known(self, picture: RegisteredImage) -> bool:
        if picture.token in self._unstored:
            return True
        if not self.store:
            return False
        return all(self.store.touch(_key(picture, level)) for level in range(self.levels))

    def run(
        self, pictures: Sequence[RegisteredImage]
    ) -> Iterator[tuple[RegisteredImage, list[np.ndarray]]]:
        """Compute, store and yield each image's levels, as bytes. An image always runs alone."""
        whole = self._load()
        if self._is_converted():
            whole = dequantized(whole)
            whole.set_dtype(mx.float32)
        for picture in pictures:
            arrays = [x.astype(self.dtype).flatten() for x in self._compute_levels(whole, picture)]
            if [x.size for x in arrays] != self._sizes(picture):
                raise InputError(
                    "The model's processor and its vision tower disagree about an image's tokens."
                    " Check image_processor_kwargs, and that the model's files belong together."
                )
            levels = [np.array(arrays.pop(0).view(mx.uint8)) for _ in range(self.levels)]
            mx.synchronize()  # Nothing is stored that the device has not confirmed.
            if self.store:
                self.store.make_room(self.stored_bytes(picture), self.levels)
                for level, values in enumerate(levels):
                    self.store.write(_key(picture, level), values.data)
            yield picture, levels

    def stored_bytes(self, picture: RegisteredImage) -> int:
        """Return the size of all levels of an image's features."""
        return sum(self._sizes(picture)) * self.dtype.size

    def peak_bytes(self, picture: RegisteredImage) -> int:
        """Estimate what `run` needs from shapes: the weights, the pixels and one block at work."""
        parts = [part for name, part in self._whole.children().items() if name != "language_model"]
        sizes = [x.nbytes for _, x in tree_flatten([part.parameters() for part in parts if part])]
        weights = sum(sizes)
        if self._is_converted():
            weights = 4 * sum(get_total_parameters(part) for part in parts if part) + max(sizes)
        crops, patches, width = self._patches(picture)
        inner = getattr(self._settings, "intermediate_size", 4 * width)
        heads = getattr(
            self._settings, "num_heads", getattr(self._settings, "num_attention_heads", 16)
        )
        # Some towers keep every block's output. Only the CPU builds attention's scores.
        values_per_patch = (8 + len(_blocks(self._whole))) * width + 4 * inner
        if backend.on_cpu():
            values_per_patch += 2 * heads * patches
        pixels = 3 * 4 * prod(picture.layout.pixel_shape)
        return weights + pixels + crops * patches * values_per_patch * self.dtype.size

    def _is_converted(self) -> bool:
        """Tell whether the tower is converted to float32, as the language model has been."""
        return backend.on_cpu() and self.dtype == mx.float32

    @cached_property
    def _embedding(self) -> tuple[int, mx.Dtype]:
        """The embedding's width and type, first asked for once the model has been converted."""
        sample = embedding_table(self._whole.language_model)(mx.array([0]))
        return sample.shape[-1], sample.dtype

    def _shape(self, picture: RegisteredImage, level: int) -> tuple[int, ...]:
        if self.projector_path and not level:
            return self._patches(picture)
        return picture.layout.count, self._embedding[0]

    def _sizes(self, picture: RegisteredImage) -> list[int]:
        return [prod(self._shape(picture, level)) for level in range(self.levels)]

    def _patches(self, picture: RegisteredImage) -> tuple[int, int, int]:
        """Return the shape of the tower's hidden state: crops, the patches of each, its width."""
        shape = picture.layout.pixel_shape
        width = self._settings.hidden_size
        if picture.layout.grid is not None:
            return 1, int(picture.layout.grid.prod()), width
        return prod(shape[:-3]), prod(shape[-2:]) // self._settings.patch_size**2, width

    def _compute_levels(self, whole: nn.Module, picture: RegisteredImage) -> list[mx.array]:
        """Run the tower of `whole` on one image, a block at a time."""
        processor = self.image_registry.processor
        width, dtype = self._embedding
        inputs = processor(self.image_registry.image(picture), processor.delimited)
        at = mx.array(np.flatnonzero(np.array(inputs["input_ids"]) == processor.placeholder))
        taken: list[mx.array] = []

        def blank(_: nn.Module, tokens: mx.array) -> mx.array:  # So that the table is never read.
            return mx.zeros((*tokens.shape, width), dtype)

        def finish(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output = original(block, *args, **kwargs)
            mx.eval(output)  # Frees the block's arrays.
            return output

        def take(projector: nn.Module, x: mx.array) -> mx.array:
            taken.append(x)
            return original(projector, x)

        with ExitStack() as stack:
            stack.enter_context(intercept([embedding_table(whole.language_model)], blank))
            stack.enter_context(intercept(_blocks(whole), finish))
            if self.projector_path:
                stack.enter_context(intercept([module_at(whole, self.projector_path)], take))
            found = whole.get_input_embeddings(**inputs)
        later = found.deepstack_visual_embeds if self.levels > 1 else []
        return [taken[0] if taken else found.inputs_embeds[0, at], *later]


def module_at(root: nn.Module, path: str) -> nn.Module:
    """Return the module at a dotted path."""
    return reduce(getitem, path.split("."), root)


def _key(picture: RegisteredImage, level: int) -> str:
    return f"{picture.token:016x}-{level}"


def _blocks(whole: nn.Module) -> list[nn.Module]:
    """Find the tower's blocks: the longest list of modules outside the language model."""
    lists = []
    for path, module in whole.named_modules():
        if not path.startswith("language_model"):
            lists += [value for value in module.values() if isinstance(value, list)]
    of_modules = [items for items in lists if items and isinstance(items[0], nn.Module)]
    return max(of_modules, key=len, default=[])
