"""The language side of a vision model, in the form of an mlx-lm model.

Its parameters have the names that they have in mlx-vlm's whole model, so adapters move freely.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import cache as caches
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_vlm.models import cache as their_caches

from mlxtune.engine.batch import Batch
from mlxtune.engine.modality import ImageInputs, Modality
from mlxtune.errors import InputError
from mlxtune.image_tokens import is_image
from mlxtune.layers import embedding_table
from mlxtune.vision.check import check_images
from mlxtune.vision.families import PROVEN
from mlxtune.vision.image_registry import ImageRegistry, RegisteredImage
from mlxtune.vision.tower import Tower, module_at


class _Part(NamedTuple):
    """The positions of an image that lie in a tile."""

    picture: RegisteredImage
    span: slice


class VisionModel(nn.Module):
    """The language side, which is called as mlx-lm's models are, or with `images`.

    `whole` is mlx-vlm's model, and `load` gives another. Neither is read by being made.
    """

    def __init__(
        self, whole: nn.Module, load: Callable[[], nn.Module], image_registry: ImageRegistry
    ) -> None:
        super().__init__()
        # As an entry, its tower would be read with our weights.
        self.__dict__["whole"] = whole
        self.language_model = whole.language_model
        self._load = load
        self.model_type = whole.config.model_type
        self.tower = Tower(whole, load, image_registry)
        self._has_scans = _use_mlx_lms_scans(self.layers, whole.config.text_config)
        for module in self.modules():  # On Metal too, positions take the path that the tests cover.
            if hasattr(module, "fused_apply"):
                module.fused_apply = False
        if predicate := getattr(whole, "quant_predicate", None):
            self.quant_predicate = predicate
        table = embedding_table(self.language_model)  # An adapter may take its place later.
        self._table = next(path for path, module in self.named_modules() if module is table)

    @property
    def layers(self) -> list[nn.Module]:
        return self.whole.layers

    def __call__(
        self, tokens: mx.array, cache: Any = None, images: ImageInputs | None = None
    ) -> mx.array:
        embedded = module_at(self, self._table)(tokens)
        options: dict[str, Any] = {}
        if images and images.embedded:
            embedded[images.places] = images.embedded().astype(embedded.dtype)
        if images and images.added:
            options["visual_pos_masks"] = images.is_image
            options["deepstack_visual_embeds"] = [features() for features in images.added]
        if hasattr(self.language_model, "bidirectional_image_token_id"):
            options["has_image_tokens"] = bool(images and images.is_image.any())
        if hasattr(self.language_model, "get_rope_index"):
            offsets = (each.offset for each in cache or () if hasattr(each, "offset"))
            start = mx.array(next(offsets, 0))
            positions = start.reshape(-1, 1) + mx.arange(tokens.shape[1])
            positions = positions + (mx.array(images.shift) if images else 0)
            options["position_ids"] = mx.broadcast_to(positions, (3, *tokens.shape))
        return self.language_model(tokens, inputs_embeds=embedded, cache=cache, **options).logits

    def image_inputs(
        self, tiles: Sequence[tuple[np.ndarray, int]], are_blank: bool
    ) -> list[ImageInputs]:
        """Make each tile's inputs, and tell the tower which images they will ask for.

        A tile is its lines from their start, and its width. Blank images need no tower.
        """
        found = []
        pictures: list[RegisteredImage] = []
        for history, width in tiles:
            shifts = []
            parts: list[_Part] = []
            for line in history:
                shift, line_parts = self._read(line, width)
                shifts.append(shift)
                parts += line_parts
            levels = range(self.tower.levels if parts else 0)
            features = [partial(self._features, parts, level, are_blank) for level in levels]
            tokens = history[:, -width:]
            inputs = ImageInputs(
                tokens=self.tower.image_registry.with_placeholders(tokens),
                is_image=is_image(tokens),
                shift=np.stack(shifts, axis=1),
                embedded=features[0] if features else None,
                added=features[1:],
            )
            found.append(inputs)
            pictures += [part.picture for part in parts]
        if pictures and not are_blank:
            self.tower.expect(pictures)
        return found

    @property
    def modality(self) -> "VisionModality":
        return VisionModality(self)

    def check_images(self) -> None:
        """Compare a fresh copy of the model with mlx-vlm's own path, and raise if they differ."""
        check_images(VisionModel(self._load(), self._load, self.tower.image_registry))

    def take_projector(self) -> tuple[str, nn.Module]:
        """Move the projector from the tower into this model, and return its path and itself."""
        path = self.tower.image_registry.processor.family.projector
        if not path:
            raise InputError(
                f"train_projector is not known to work for {self.model_type} models. Leave it out."
            )
        projector = module_at(self.whole, path)
        *parents, name = path.split(".")
        owner = self
        for parent in parents:
            owner = owner.setdefault(parent, nn.Module())
        owner[name] = projector
        self.tower.projector_path = path
        projector.set_dtype(self.tower.dtype)
        projector.freeze()
        return path, projector

    def make_cache(self) -> list[Any]:
        """Make a cache of mlx-lm's kinds, which the engine knows, wherever they can stand in."""

        def ours(cache: Any) -> Any:
            match type(cache):
                case their_caches.KVCache:
                    return caches.KVCache()
                case their_caches.RotatingKVCache:
                    return caches.RotatingKVCache(cache.max_size, cache.keep)
                case their_caches.ArraysCache if self._has_scans:
                    return caches.ArraysCache(len(cache.cache))
            return cache

        return [ours(cache) for cache in their_caches.make_prompt_cache(self.language_model)]

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Turn the tensors of the model's files into its parameters, as mlx-vlm does."""
        # Qwen3.5 adds to its norms in place, so those get a second handle.
        weights = {name: mx.array(x) if x.ndim == 1 else x for name, x in weights.items()}
        for part in (self.whole, self.language_model):
            if hasattr(part, "sanitize"):
                weights = part.sanitize(weights)
        return weights

    def _read(self, line: np.ndarray, width: int) -> tuple[np.ndarray, list[_Part]]:
        """Return the shift of a line's last `width` positions, and the parts of images among them.

        An image with a grid takes only as many positions as its longer side has tokens.
        """
        shift = np.zeros((3, len(line)), np.int32)
        parts = []
        for picture, columns in self.tower.image_registry.within(line):
            count = len(columns)
            first = int(columns.searchsorted(len(line) - width))
            if first < count:
                parts.append(_Part(picture, slice(first, count)))
            if picture.layout.grid is not None:
                merge = self.whole.config.vision_config.spatial_merge_size
                sides = picture.layout.grid // [1, merge, merge]
                shift[:, columns] += np.indices(sides).reshape(3, -1)[:, :count] - range(count)
                shift[:, columns[-1] + 1 :] += sides.max() - picture.layout.count
        return shift[:, -width:], parts

    def _features(self, parts: Sequence[_Part], level: int, are_blank: bool) -> mx.array:
        """Join the parts' features. A projector that trains runs here, so it gets a gradient."""
        lines = []
        for picture, span in parts:
            features = self.tower.features(picture, level, are_blank)
            if self.tower.projector_path and level == 0:
                projector = module_at(self, self.tower.projector_path)
                features = projector(features).reshape(picture.layout.count, -1)
                family = PROVEN[self.model_type]
                features = family.embedded(self.whole, features, picture.layout.grid)
            lines.append(features[span])
        return mx.concatenate(lines)


def _use_mlx_lms_scans(blocks: Sequence[nn.Module], settings: Any) -> bool:
    """Swap mlx-vlm's gated delta rule for mlx-lm's, and tell whether any block had one.

    They take the same weights, but only mlx-lm's has a fused backward pass.
    """
    with_scans = [
        block
        for block in blocks
        if type(block.get("linear_attn")).__name__ == "Qwen3_5GatedDeltaNet"
    ]
    for block in with_scans:
        theirs = block.linear_attn
        block.linear_attn = GatedDeltaNet(settings)
        block.linear_attn.norm.weight = theirs.pop("norm").weight
        dict.update(block.linear_attn, theirs)
    return bool(with_scans)


class VisionModality(Modality):
    """How a `VisionModel` takes its inputs."""

    library = "mlx-vlm"
    loads_tuned_embedding = False
    loads_full_fine_tune = False
    loads_any_quantized_dora = True
    prefills_prompts_apart = True

    @property
    def family(self) -> str:
        return self.model.model_type

    @property
    def may_share_keys(self) -> bool:
        return self.family in PROVEN

    @property
    def towers(self) -> list[Tower]:
        return [self.model.tower]

    @property
    def whole(self) -> nn.Module:
        return self.model.whole

    def prove(self, tested_families: Collection[str]) -> bool:
        if self.family in PROVEN:
            return True
        self.model.check_images()
        return False

    def inputs_of(self, batch: Batch) -> list[ImageInputs]:
        tiles = [(tile.history(), tile.width) for tile in batch.tiles]
        return self.model.image_inputs(tiles, batch.has_blank_images)

    def inputs_at(self, tiles: Iterable[tuple[np.ndarray, int]]) -> list[ImageInputs]:
        return self.model.image_inputs(list(tiles), are_blank=False)

    def take_projector(self) -> tuple[str, nn.Module]:
        return self.model.take_projector()

    def adapter_paths(self, paths: Sequence[str]) -> Sequence[str]:
        return paths
