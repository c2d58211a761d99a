"""What differs between a model for text and one that takes images among its tokens."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.engine.batch import Batch
from mlxtune.errors import InputError

Features = Callable[[], mx.array]
"""Reads a line of features for each image position of a tile."""


@dataclass(frozen=True)
class ImageInputs:
    """A tile as a vision model reads it.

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
        """Put lines without an image side by side."""
        tokens = np.concatenate([line.tokens for line in lines])
        shift = np.concatenate([line.shift for line in lines], axis=1)
        return cls(tokens, np.zeros(tokens.shape, bool), shift)

    @property
    def places(self) -> tuple[mx.array, ...]:
        """The lines and the columns of the image positions."""
        return tuple(map(mx.array, np.nonzero(self.is_image)))

    def add(self, block: int, hidden: mx.array) -> mx.array:
        """Add the image features that belong to this block, if any do, to its output."""
        if block >= len(self.added):
            return hidden
        return hidden.at[self.places].add(self.added[block]())


class Modality:
    """How a text model takes its inputs. A vision model brings a subclass, as its `modality`."""

    library = "mlx-lm"
    """The library that loads the model, and its adapters."""

    loads_tuned_embedding = True
    loads_full_fine_tune = True
    loads_any_quantized_dora = False
    """What that library can load as an adapter."""

    prefills_prompts_apart = False
    """Whether sampling has to read each prompt in a call of its own."""

    @property
    def may_share_keys(self) -> bool:
        """Whether its images can be read into keys that a group of completions shares."""
        return True

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    def family(self) -> str:
        """The name of the model's architecture."""
        return type(self.model).__module__.rpartition(".")[2]

    @property
    def towers(self) -> list[Any]:
        """What turns other inputs than tokens into features. They are no part of the model."""
        return []

    @property
    def whole(self) -> nn.Module:
        """The model with its towers. It is never evaluated."""
        return self.model

    def prove(self, tested_families: Collection[str]) -> bool:
        """Tell whether the tests cover the model. Raises if it is seen to misread its inputs."""
        package = type(self.model).__module__.rpartition(".")[0]
        return package == "mlx_lm.models" and self.family in tested_families

    def inputs_of(self, batch: Batch) -> Sequence[ImageInputs | None]:
        """Return what each tile is given beside its tokens."""
        return [None] * len(batch.tiles)

    def inputs_at(self, tiles: Iterable[tuple[np.ndarray, int]]) -> list[ImageInputs]:
        """Return those inputs for sampling. A tile is its lines from their start, and its width."""
        return []

    def take_projector(self) -> tuple[str, nn.Module]:
        """Make the projector a part of the model, so that it can train. Also gives its path."""
        raise InputError(
            "train_projector needs a vision model, and data with images. Leave it out."
        )

    def adapter_paths(self, paths: Sequence[str]) -> Sequence[str]:
        """Return those whole paths of adapted layers that its library needs to be told."""
        return []


def modality_of(model: nn.Module) -> Modality:
    """Return the model's own modality, or else that of a text model."""
    return getattr(model, "modality", None) or Modality(model)


def forward(
    model: nn.Module, tokens: np.ndarray, cache: Any, images: ImageInputs | None
) -> mx.array:
    """Call the model on a tile's tokens, or on its `images` if it has such inputs."""
    if images:
        return model(mx.array(images.tokens), cache=cache, images=images)
    return model(mx.array(tokens), cache=cache)
