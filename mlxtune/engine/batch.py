"""A batch as the engine runs it: a forest of tiles, each of which continues its parent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import mlx.core as mx
import numpy as np

from mlxtune.engine.scorer import Scorer
from mlxtune.image_tokens import as_tokens, is_image, is_tied_to_previous

# Metal's attention has no backward for 8 queries or fewer, and one token is the decoding path.
MIN_WIDTH = 9
_BY_POSITION = ("inputs", "targets", "wanted", "needed")


@dataclass(frozen=True, eq=False)
class Tile:
    """A rectangle of positions that run through a block together.

    Each position reads `inputs` and predicts `targets`, both of shape (lines, width). The tile has
    a line for each of the rows that are its `owners`, or one line that all of them share. `wanted`
    has a line for each owner, and marks the log-probabilities that the loss reads. `needed` marks
    the positions whose output is used. Tiles that were cut from one piece have the same `segment`.
    """

    inputs: np.ndarray
    targets: np.ndarray
    wanted: np.ndarray
    needed: np.ndarray
    owners: np.ndarray
    number: int = 0
    segment: int = 0
    parent: "Tile | None" = None
    offset: int = 0
    is_continued: bool = False

    @classmethod
    def of(
        cls, tokens: Sequence[np.ndarray], weights: Sequence[np.ndarray], owners: Sequence[int]
    ) -> Self:
        """Join lines of any lengths. Padding is on the right, so a causal model needs no mask."""
        length = max(MIN_WIDTH + 1, *map(len, tokens))
        ids, wanted = as_tokens(padded(tokens, length, np.int64)), padded(weights, length, bool)
        targets, wanted = np.where(is_image(ids), 0, ids).astype(np.int32)[:, 1:], wanted[:, 1:]
        needed = wanted.reshape(-1, len(ids), length - 1).max(axis=0)
        return cls(ids[:, :-1], targets, wanted, needed, np.array(owners))

    @property
    def lines(self) -> int:
        return self.inputs.shape[0]

    @property
    def width(self) -> int:
        return self.inputs.shape[1]

    @property
    def end(self) -> int:
        return self.offset + self.width

    @property
    def is_alone(self) -> bool:
        return not self.parent and not self.is_continued

    def lineage(self) -> Iterator["Tile"]:
        """Itself, its parent, and so on."""
        tile: Tile | None = self
        while tile:
            yield tile
            tile = tile.parent

    def history(self) -> np.ndarray:
        """The inputs of each line, from the start of its row to the end of this tile."""
        parts = [np.broadcast_to(t.inputs, (self.lines, t.width)) for t in self.lineage()]
        return np.concatenate(parts[::-1], axis=1)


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
        """One rectangle. `layout.arrange` finds cheaper ways."""
        return cls([Tile.of(tokens, weights, range(len(tokens)))], len(tokens))

    def by_row(self, by_tile: Sequence[mx.array]) -> mx.array:
        """Gather a value for each position of each tile into (rows, width), with 0 if unwanted."""
        # Unwanted places read a 0 of their own. Under `mx.where`, a NaN in their gradient spreads.
        flat = mx.concatenate([mx.zeros(1), *(values.flatten() for values in by_tile)])
        return flat[mx.array(self._places)]

    @cached_property
    def _places(self) -> np.ndarray:
        places, start = np.zeros((self.rows, self.width), np.int32), 1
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
        """How many run through the blocks."""
        return sum(tile.inputs.size for tile in self.tiles)

    @property
    def targets(self) -> int:
        """How many run through the head."""
        return sum(int(tile.needed.sum()) for tile in self.tiles)

    def cut(self, tile_tokens: int) -> Self:
        """Cut along time, into tiles of about `tile_tokens` positions."""
        pieces: list[Tile] = []
        last_pieces: list[Tile] = []
        for tile in self.tiles:
            parent = last_pieces[tile.parent.number] if tile.parent else None
            for a, b in pairwise(tile_edges(tile.inputs, tile_tokens)):
                parent = replace(
                    tile,
                    **{name: getattr(tile, name)[:, a:b] for name in _BY_POSITION},
                    number=len(pieces),
                    parent=parent,
                    offset=tile.offset + a,
                    is_continued=tile.is_continued or b < tile.width,
                )
                pieces.append(parent)
            last_pieces.append(pieces[-1])
        return replace(self, tiles=pieces)


def tile_edges(inputs: np.ndarray, tile_tokens: int) -> list[int]:
    """A tile spans all lines, and a remainder too short to run joins the last.

    An edge that would divide an indivisible image goes before it, or failing that after it.
    """
    (lines, width), edges = inputs.shape, [0]
    stride = max(MIN_WIDTH, tile_tokens // lines)
    allowed = np.flatnonzero(~is_tied_to_previous(inputs).any(axis=0))
    while edges[-1] + stride <= width - MIN_WIDTH:
        nearest, furthest = allowed.searchsorted([edges[-1] + MIN_WIDTH, edges[-1] + stride + 1])
        choice = max(nearest, furthest - 1)
        if choice == len(allowed) or allowed[choice] > width - MIN_WIDTH:
            break
        edges.append(int(allowed[choice]))
    return [*edges, width]


def padded(lines: Sequence[np.ndarray], length: int, dtype: type) -> np.ndarray:
    table: np.ndarray = np.zeros((len(lines), length), dtype)
    for number, line in enumerate(lines):
        table[number, : len(line)] = line
    return table
