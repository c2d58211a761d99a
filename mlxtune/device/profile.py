"""The figures about a device's speed from which a plan is made."""

from dataclasses import dataclass, replace
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

from mlxtune.device import backend
from mlxtune.layers import embedding_table


@dataclass(frozen=True)
class Profile:
    """What work costs on a device, for one model. On a GPU, the first two can be measured."""

    tile_tokens: int  # The smallest tile that keeps the device busy.
    tile_cost: int  # What one more pass over the weights costs, in positions.
    # How many positions the head scores at once. The vocabulary is wide, so few keep a device
    # busy. Either back end's number makes about a kilobyte for each word of the vocabulary.
    piece_positions: int
    recomputing_costs: float = 1.4  # Times as long as a step that keeps its activations.
    disk_bytes_per_second: float = 2e9
    is_measured: bool = False

    def as_json(self) -> dict[str, Any]:
        """Return the fields that a measurement changes."""
        return {
            "tile_tokens": self.tile_tokens,
            "tile_cost": self.tile_cost,
            "is_measured": self.is_measured,
        }

    def with_json(self, stored: dict[str, Any]) -> Self:
        """Return this profile with the fields that `as_json` gave for another."""
        return replace(self, **stored)

    def as_text(self) -> str:
        origin = "measured" if self.is_measured else "not measured"
        return (
            f"Profile ({origin}): a tile is {self.tile_tokens:,} tokens, and each further tile"
            f" costs as much as {self.tile_cost:,} tokens."
        )


_CPU = Profile(tile_tokens=256, tile_cost=24, piece_positions=128)
_GPU = Profile(tile_tokens=512, tile_cost=256, piece_positions=256)


def back_end_profile() -> Profile:
    """Return the fixed values of the back end. Its tile is for a block of an 8B model."""
    return _CPU if backend.on_cpu() else _GPU


def fixed_profile(model: nn.Module) -> Profile:
    """Return the values that follow from the back end and the model's shapes alone."""
    return replace(back_end_profile(), tile_tokens=_fixed_tile_tokens(model))


def _fixed_tile_tokens(model: nn.Module) -> int:
    """Guess the smallest tile that keeps the device busy.

    A GPU needs more tokens for a smaller block, and more again for experts, which each see a
    fraction of the tokens.
    """
    if backend.on_cpu():
        # A scan there keeps its whole state for every token, and is no faster for a longer tile.
        return 64 if any("A_log" in module for module in model.modules()) else _CPU.tile_tokens
    if any(hasattr(module, "num_experts") for module in model.layers[-1].modules()):
        return 2048
    width = embedding_table(model)(mx.array([0])).shape[-1]
    if width >= 3072:
        return _GPU.tile_tokens
    if width >= 1536:
        return 1024
    return 2048
