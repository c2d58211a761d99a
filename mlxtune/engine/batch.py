"""A batch as the engine runs it: a forest of tiles, each of which continues its parent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import mlx.core as mx
import numpy as np

from mlxtune.engine.scorer import Scorer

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
        ids, wanted = padded(tokens, length, np.int32), padded(weights, length, bool)[:, 1:]
        needed = wanted.reshape(-1, len(ids), length - 1).max(axis=0)
        return cls(ids[:, :-1], ids[:, 1:], wanted, needed, np.array(owners))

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


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of tokens, laid out as tiles.

    A tile's `number` is its place in `tiles`, where it comes after its parent. `noise` has a bound
    for each row, if its embeddings are to get NEFTune's noise. For an engine that starts above the
    first block, `hidden` gives the input there, for the tiles that the batch is finally cut into.
    Under another `scorer`, its scores take the place of log-probabilities everywhere.
    """

    tiles: Sequence[Tile]
    rows: int
    noise: np.ndarray | None = None
    hidden: Callable[[Sequence[Tile]], list[mx.array]] | None = None
    scorer: Scorer = field(default_factory=Scorer)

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
            for a, b in pairwise(tile_edges(tile.lines, tile.width, tile_tokens)):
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


def tile_edges(lines: int, width: int, tile_tokens: int) -> list[int]:
    """A tile spans all lines, and a remainder too short to run joins the last."""
    stride = max(MIN_WIDTH, tile_tokens // lines)
    return [*range(0, width - MIN_WIDTH + 1, stride), width]


def padded(lines: Sequence[np.ndarray], length: int, dtype: type) -> np.ndarray:
    table: np.ndarray = np.zeros((len(lines), length), dtype)
    for number, line in enumerate(lines):
        table[number, : len(line)] = line
    return table
