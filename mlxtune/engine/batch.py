"""A batch as the engine runs it: a forest of tiles, each of which continues its parent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import mlx.core as mx
import numpy as np

from mlxtune.engine.scorer import Scorer
from mlxtune.engine.tile import MIN_WIDTH, Tile
from mlxtune.image_tokens import is_tied_to_previous


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of tokens, laid out as tiles.

    A tile's `number` is its place in `tiles`, where it comes after its parent. `noise` has a bound
    for each row, if its embeddings are to get NEFTune's noise. For an engine that starts above the
    first block, `hidden` gives the input there, for the tiles that the batch is finally cut into.
    Under another `scorer`, its scores take the place of log-probabilities everywhere. A batch that
    is only measured `has_blank_images`, for which no vision tower runs.
    """

    tiles: Sequence[Tile]
    rows: int
    noise: np.ndarray | None = None
    hidden: Callable[[Sequence[Tile]], list[mx.array]] | None = None
    scorer: Scorer = field(default_factory=Scorer)
    has_blank_images: bool = False

    @classmethod
    def pad(cls, tokens: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> Self:
        """Lay the rows out as one padded rectangle. `layout.arrange` finds cheaper ways."""
        return cls([Tile.of(tokens, weights, range(len(tokens)))], len(tokens))

    def by_row(self, by_tile: Sequence[mx.array]) -> mx.array:
        """Gather a value for each position of each tile into (rows, width), with 0 if unwanted."""
        # Unwanted places read a 0 of their own. Under `mx.where`, a NaN in their gradient spreads.
        flat = mx.concatenate([mx.zeros(1), *(values.flatten() for values in by_tile)])
        return flat[mx.array(self._places)]

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.zeros((self.rows, self.width), np.int32)
        start = 1
        for tile in self.tiles:
            own = start + np.arange(tile.inputs.size).reshape(tile.inputs.shape)
            places[tile.owners, tile.offset : tile.end] = np.where(tile.wanted, own, 0)
            start += tile.inputs.size
        return places

    @property
    def width(self) -> int:
        return max(tile.end for tile in self.tiles)

    @property
    def positions(self) -> int:
        """The number of positions that run through the blocks."""
        return sum(tile.inputs.size for tile in self.tiles)

    @property
    def targets(self) -> int:
        """The number of positions that run through the head."""
        return sum(int(tile.needed.sum()) for tile in self.tiles)

    def cut(self, tile_tokens: int) -> Self:
        """Cut along time, into tiles of about `tile_tokens` positions."""
        pieces: list[Tile] = []
        last_pieces: list[Tile] = []
        for tile in self.tiles:
            parent = last_pieces[tile.parent.number] if tile.parent else None
            for start, stop in pairwise(tile_edges(tile.inputs, tile_tokens)):
                parent = replace(
                    tile,
                    inputs=tile.inputs[:, start:stop],
                    targets=tile.targets[:, start:stop],
                    wanted=tile.wanted[:, start:stop],
                    needed=tile.needed[:, start:stop],
                    number=len(pieces),
                    parent=parent,
                    offset=tile.offset + start,
                    is_continued=tile.is_continued or stop < tile.width,
                )
                pieces.append(parent)
            last_pieces.append(pieces[-1])
        return replace(self, tiles=pieces)


def tile_edges(inputs: np.ndarray, tile_tokens: int) -> list[int]:
    """Return the columns at which to cut `inputs` into tiles, with both ends.

    A tile spans all lines, and a remainder too short to run joins the last. An edge that would
    divide an indivisible image goes before it, or failing that after it.
    """
    lines, width = inputs.shape
    edges = [0]
    stride = max(MIN_WIDTH, tile_tokens // lines)
    allowed = np.flatnonzero(~is_tied_to_previous(inputs).any(axis=0))
    while edges[-1] + stride <= width - MIN_WIDTH:
        nearest, furthest = allowed.searchsorted([edges[-1] + MIN_WIDTH, edges[-1] + stride + 1])
        choice = max(nearest, furthest - 1)
        if choice == len(allowed) or allowed[choice] > width - MIN_WIDTH:
            break
        edges.append(int(allowed[choice]))
    return [*edges, width]
