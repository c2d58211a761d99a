"""What the engine has to know of a model that takes images among its tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.engine.batch import Batch

Features = Callable[[], mx.array]
"""Reads a line of features for each image position of a tile."""


@dataclass(frozen=True)
class ImageInputs:
    """A tile as such a model reads it.

    `tokens` have the model's own placeholder where `is_image`. The `embedded` features take the
    place of its embedding, and `added[n]` are added to the output of block n. `shift`, of shape
    (3, lines, width), is how far each position lies from its place in the row.
    """

    tokens: np.ndarray
    is_image: np.ndarray
    shift: np.ndarray
    embedded: Features | None = None
    added: Sequence[Features] = ()

    @classmethod
    def of_texts(cls, lines: Sequence["ImageInputs"]) -> "ImageInputs":
        """Lines without an image, side by side."""
        tokens = np.concatenate([line.tokens for line in lines])
        shift = np.concatenate([line.shift for line in lines], axis=1)
        return cls(tokens, np.zeros(tokens.shape, bool), shift)

    @property
    def places(self) -> tuple[mx.array, ...]:
        return tuple(map(mx.array, np.nonzero(self.is_image)))

    def add(self, block: int, hidden: mx.array) -> mx.array:
        if block >= len(self.added):
            return hidden
        return hidden.at[self.places].add(self.added[block]())


class VisionModel(nn.Module):
    """It is called as mlx-lm's models are, or with a `images`. Tests cover it if it `is_proven`.

    Its vision `tower` is no part of it. The `whole` model, which has one, is never evaluated.
    """

    model_type: str
    is_proven: bool
    tower: Any
    whole: nn.Module

    def image_inputs(
        self, tiles: Sequence[tuple[np.ndarray, int]], are_blank: bool
    ) -> list[ImageInputs]:
        """Each tile is given as its lines from their start, and its width at their end."""
        raise NotImplementedError

    def take_projector(self) -> tuple[str, nn.Module]:
        """Make the projector a part of this model, so that it can train. Also gives its path."""
        raise NotImplementedError

    def check_images(self) -> None:
        """Raises if images do not reach its blocks as they do in the model's own library."""
        raise NotImplementedError


def image_inputs_of(model: nn.Module, batch: Batch) -> Sequence[ImageInputs | None]:
    if not isinstance(model, VisionModel):
        return [None] * len(batch.tiles)
    return model.image_inputs([(t.history(), t.width) for t in batch.tiles], batch.has_blank_images)


def forward(
    model: nn.Module, tokens: np.ndarray, cache: Any, images: ImageInputs | None
) -> mx.array:
    if images:
        return model(mx.array(images.tokens), cache=cache, images=images)
    return model(mx.array(tokens), cache=cache)
