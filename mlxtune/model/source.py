"""Where a run's model comes from: its files, or a program that has loaded it already."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import mlx.nn as nn

from mlxtune.config import ModelSettings
from mlxtune.config.record import BaseRecord
from mlxtune.errors import InputError

if TYPE_CHECKING:
    from mlxtune.vision.image_registry import ImageRegistry

_LONGEST_CONTEXT = 2**20


class ModelSource(ABC):
    """A model and its tokenizer. `config` has the entries of the model's `config.json`.

    With an `image_registry`, it loads as a vision model that takes the images in it.
    """

    name: str
    config: dict[str, Any]
    image_registry: "ImageRegistry | None" = None

    @property
    def has_tower(self) -> bool:
        """Whether it could take images."""
        return False

    def for_images(
        self, settings: ModelSettings, image_registry: "ImageRegistry | None" = None
    ) -> Self:
        """Return the same model as one that takes the images in this registry, or in a new one."""
        raise InputError("vision: true needs a model in files. Name it in the config.")

    @abstractmethod
    def load(self) -> tuple[nn.Module, Path | None]:
        """Return the frozen model without adapters, and the folder that its weights come from."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Return what a checkpoint stores in order to notice another model."""

    def record(self) -> BaseRecord:
        """Return what a run stores in order to find its base again, and to notice a change."""
        return BaseRecord()

    @abstractmethod
    def tokenizer(self) -> Any:
        """Return the tokenizer, in mlx-lm's wrapper."""

    @abstractmethod
    def tokenizer_fingerprint(self) -> str:
        """Return a hash that changes with whatever changes the tokens of a text."""

    def max_tokens(self, wanted: int) -> int:
        """Lower `wanted` to where learned position embeddings end, as MLX checks no index."""
        return min(wanted, self.setting("n_positions") or wanted)

    @property
    def context(self) -> int:
        """The most tokens that the model was made for."""
        return self.max_tokens(self.setting("max_position_embeddings") or _LONGEST_CONTEXT)

    def setting(self, key: str) -> Any:
        """Read an entry of the text model's config, which vision models keep one level down."""
        return (self.config.get("text_config") or {}).get(key, self.config.get(key))
