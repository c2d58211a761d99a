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
    """The frozen cache."""

    is_full: bool

    def touch(self, key: str) -> bool: ...
    def make_room(self, wanted: int, count: int) -> None: ...
    def read(self, key: str, size: int) -> memoryview | None: ...
    def write(self, key: str, values: memoryview) -> None: ...


class Tower:
    """An image's features come in `levels`: its embedding, and any that later blocks add.

    If the projector trains, the first level is instead the input of the module at `ends_at`.
    `whole` is mlx-vlm's model, which is only looked at. `load` gives another, to compute with.
    """

    def __init__(
        self, whole: nn.Module, load: Callable[[], nn.Module], image_registry: ImageRegistry
    ) -> None:
        self.image_registry, self._whole, self._load = image_registry, whole, load
        self._settings = whole.config.vision_config
        is_deep = hasattr(whole.language_model.get("model"), "_deepstack_process")
        self.levels = 1 + (len(self._settings.deepstack_visual_indexes) if is_deep else 0)
        self.ends_at: str | None = None
        self.store: FeatureStore | None = None
        self.upcoming: list[RegisteredImage] = []  # Those that the run is known to need.
        self._expected: dict[int, RegisteredImage] = {}
        self._unstored: dict[int, list[np.ndarray]] = {}

    @property
    def dtype(self) -> mx.Dtype:
        return self._embedding[1]

    def expect(self, pictures: Iterable[RegisteredImage]) -> None:
        """Those of one batch. What the store has no room for is kept until the next."""
        self._expected = {picture.token: picture for picture in pictures}
        self._unstored = {k: v for k, v in self._unstored.items() if k in self._expected}

    def features(self, picture: RegisteredImage, level: int, is_blank: bool = False) -> mx.array:
        shape, dtype = self._shape(picture, level), self.dtype
        if is_blank:
            return mx.ones(shape, dtype)
        found: Any = self.store and self.store.read(_key(picture, level), prod(shape) * dtype.size)
        if not found and picture.token not in self._unstored:
            others = [
                other for other in self.missing(self._expected.values()) if other is not picture
            ]
            for each, levels in self.run([picture, *others]):
                if each is picture or self.missing([each]):
                    self._unstored[each.token] = levels
        values = np.frombuffer(found, np.uint8) if found else self._unstored[picture.token][level]
        return mx.array(values).view(dtype).reshape(shape)

    def missing(self, pictures: Iterable[RegisteredImage]) -> list[RegisteredImage]:
        """The others count as just used, so that they are evicted last."""

        def is_known(picture: RegisteredImage) -> bool:
            keys = (_key(picture, level) for level in range(self.levels))
            return picture.token in self._unstored or bool(
                self.store and all(map(self.store.touch, keys))
            )

        return [picture for picture in pictures if not is_known(picture)]

    def run(
        self, pictures: Sequence[RegisteredImage]
    ) -> Iterator[tuple[RegisteredImage, list[np.ndarray]]]:
        """Computes and stores each one's levels, as bytes. An image always runs alone."""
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
        return sum(self._sizes(picture)) * self.dtype.size

    def peak_bytes(self, picture: RegisteredImage) -> int:
        """An estimate for `run`, from shapes: the weights, the pixels, and one block at work."""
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
        each = (8 + len(_blocks(self._whole))) * width + 4 * inner
        each += 2 * heads * patches * backend.on_cpu()
        pixels = 3 * 4 * prod(picture.layout.pixel_shape)
        return weights + pixels + crops * patches * each * self.dtype.size

    def _is_converted(self) -> bool:
        return backend.on_cpu() and self.dtype == mx.float32

    @cached_property
    def _embedding(self) -> tuple[int, mx.Dtype]:
        """Its width and type. They are first asked for once the model has been converted."""
        sample = embedding_table(self._whole.language_model)(mx.array([0]))
        return sample.shape[-1], sample.dtype

    def _shape(self, picture: RegisteredImage, level: int) -> tuple[int, ...]:
        if self.ends_at and not level:
            return self._patches(picture)
        return picture.layout.count, self._embedding[0]

    def _sizes(self, picture: RegisteredImage) -> list[int]:
        return [prod(self._shape(picture, level)) for level in range(self.levels)]

    def _patches(self, picture: RegisteredImage) -> tuple[int, int, int]:
        """The shape of the tower's hidden state: crops, the patches of each, and its width."""
        shape, width = picture.layout.pixel_shape, self._settings.hidden_size
        if picture.layout.grid is not None:
            return 1, int(picture.layout.grid.prod()), width
        return prod(shape[:-3]), prod(shape[-2:]) // self._settings.patch_size**2, width

    def _compute_levels(self, whole: nn.Module, picture: RegisteredImage) -> list[mx.array]:
        processor, (width, dtype) = self.image_registry.processor, self._embedding
        inputs = processor(self.image_registry.image(picture), processor.delimited)
        at = mx.array(np.flatnonzero(np.array(inputs["input_ids"]) == processor.placeholder))
        taken: list[mx.array] = []

        def blank(_: nn.Module, tokens: mx.array) -> mx.array:  # So that the table is never read.
            return mx.zeros((*tokens.shape, width), dtype)

        def finish(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            mx.eval(output := original(block, *args, **kwargs))  # Frees the block's arrays.
            return output

        def take(projector: nn.Module, x: mx.array) -> mx.array:
            taken.append(x)
            return original(projector, x)

        with ExitStack() as stack:
            stack.enter_context(intercept([embedding_table(whole.language_model)], blank))
            stack.enter_context(intercept(_blocks(whole), finish))
            if self.ends_at:
                stack.enter_context(intercept([module_at(whole, self.ends_at)], take))
            found = whole.get_input_embeddings(**inputs)
        later = found.deepstack_visual_embeds if self.levels > 1 else []
        return [taken[0] if taken else found.inputs_embeds[0, at], *later]


def module_at(root: nn.Module, path: str) -> nn.Module:
    return reduce(getitem, path.split("."), root)


def _key(picture: RegisteredImage, level: int) -> str:
    return f"{picture.token:016x}-{level}"


def _blocks(whole: nn.Module) -> list[nn.Module]:
    """The tower's: the longest list of modules outside the language model."""
    parts = (m for path, m in whole.named_modules() if not path.startswith("language_model"))
    lists = (value for part in parts for value in part.values() if isinstance(value, list))
    return max((x for x in lists if x and isinstance(x[0], nn.Module)), key=len, default=[])
