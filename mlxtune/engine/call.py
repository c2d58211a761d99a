"""One block on one tile, as a function of arrays."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlxtune.engine.activations import Activations
from mlxtune.engine.last_block import only_at
from mlxtune.engine.modality import ImageInputs
from mlxtune.engine.state import Carrier, for_lines, visible
from mlxtune.engine.tile import Tile
from mlxtune.engine.trees import Arrays

HIDDEN = object()  # Marks the place of the hidden state among a block's arguments.


@dataclass(frozen=True)
class Link:
    """A stand-in for a further output of one block that later ones take, such as shared keys.

    It is stored as one piece for each tile. If it `is_history`, the block returned its cache's
    keys or values, so a tile's value is made of the earlier pieces within `window` too.
    """

    block: int
    leaf: int
    is_history: bool
    window: int | None

    def name(self, tile: int) -> str:
        return f"shared.{self.block}.{self.leaf}.{tile}"


@dataclass(frozen=True)
class Call:
    """A function from (hidden, state, shared) to (hidden, state, what it gives to `shared`)."""

    block: nn.Module
    index: int
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    takes: tuple[Link, ...]
    gives: tuple[Link, ...]
    tile: Tile
    seed: int
    activations: Activations
    images: ImageInputs | None
    is_last: bool = False  # Then only the tile's needed positions get an output.

    def __call__(
        self, hidden: mx.array, state: Arrays, shared: Arrays
    ) -> tuple[mx.array, Arrays, Arrays]:
        carriers: list[Carrier] = []
        state = {name: for_lines(value, self.tile.lines) for name, value in state.items()}

        def fill(leaf: Any) -> Any:
            if leaf is HIDDEN:
                return mx.array(hidden)  # A second handle: some blocks assign in place.
            if isinstance(leaf, Carrier):
                carriers.append(leaf.resume(state, len(carriers)))
                return carriers[-1]
            if isinstance(leaf, Link):
                return self._join(leaf, shared)
            return leaf() if isinstance(leaf, partial) else leaf

        args, kwargs = tree_map(fill, self.arguments)
        mx.random.seed(self.seed)  # A recomputation draws the same dropout masks.
        with only_at(self.block, self.tile.needed) if self.is_last else nullcontext():
            outputs = [leaf for _, leaf in tree_flatten([self.block(*args, **kwargs)])]
        if self.images:
            outputs[0] = self.images.add(self.index, outputs[0])
        if self.is_last and not self.tile.needed.any():
            outputs[0] = mx.zeros(hidden.shape, hidden.dtype)  # Laziness leaves only the state.
        carried: Arrays = {}
        for slot, carrier in enumerate(carriers):
            carried |= carrier.carried(slot)
        given = {link.name(self.tile.number): self._piece(link, outputs) for link in self.gives}
        return outputs[0], carried, given

    @property
    def reads_stem(self) -> bool:
        """Whether the block may take more of the embedding than the hidden state, as in gemma4."""
        if self.images:  # Then its other arguments follow from the positions.
            return False
        arrays = (leaf for _, leaf in tree_flatten(self.arguments) if isinstance(leaf, mx.array))
        return any(mx.issubdtype(array.dtype, mx.floating) for array in arrays)

    def taken(self) -> list[str]:
        """Return the names of the pieces of `shared` that the call reads."""
        return [link.name(tile) for link in self.takes for tile in self._tiles(link)]

    def given(self) -> list[str]:
        """Return the names of the pieces that the call adds to `shared`."""
        return [link.name(self.tile.number) for link in self.gives]

    def _tiles(self, link: Link) -> list[int]:
        """Return the numbers of the tiles whose pieces make up the link's value, in order."""
        start = self.tile.offset
        if link.is_history:
            start -= visible(self.tile.offset, link.window)
        latest_first = takewhile(lambda tile: tile.end > start, self.tile.lineage())
        return [tile.number for tile in latest_first][::-1]

    def _join(self, link: Link, shared: Arrays) -> mx.array:
        pieces = [shared[link.name(tile)] for tile in self._tiles(link)]
        if not link.is_history:
            return pieces[0]
        length = visible(self.tile.offset, link.window) + self.tile.width
        pieces = [for_lines(piece, self.tile.lines) for piece in pieces]
        return mx.concatenate(pieces, axis=-2)[..., -length:, :]

    def _piece(self, link: Link, outputs: list[mx.array]) -> mx.array:
        value = outputs[link.leaf]
        return mx.contiguous(value[..., -self.tile.width :, :]) if link.is_history else value
