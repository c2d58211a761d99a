"""A batch as the engine runs it: a forest of tiles, each of which continues its parent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import mlx.core as mx
import numpy as np

# Metal's attention has no backward for 8 queries or fewer, and one token is the decoding path.
MIN_WIDTH = 9
_BY_POSITION = ("inputs", "targets", "weights", "needed")


@dataclass(frozen=True, eq=False)
class Tile:
    """Position t reads `inputs` and predicts `targets`, both of shape (lines, width).

    It has a line for each row that it serves, or one that all of them share. The log-probabilities
    go into the batch's sums `owners`, by a line of `weights` for each; those take the tile's
    lines in turn. `needed` marks the positions whose output is used.
    Tiles that were cut from one piece have the same `segment`.
    """

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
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
        ids, scales = _padded(tokens, length, np.int32), _padded(weights, length, np.float32)[:, 1:]
        needed = (scales != 0).reshape(-1, len(ids), length - 1).any(axis=0)
        return cls(ids[:, :-1], ids[:, 1:], scales, needed, np.array(owners))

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
    """A tile's `number` is its place in `tiles`, where it comes after its parent.

    Each row has so many `readings`: sums, under weights of their own. Sum k of row r is number
    k * rows + r. `noise` has a bound for each row, if its embeddings are to get NEFTune's noise.
    """

    tiles: Sequence[Tile]
    rows: int
    readings: int = 1
    noise: np.ndarray | None = None

    @classmethod
    def pad(cls, tokens: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> Self:
        """One rectangle. `layout.arrange` finds cheaper ways."""
        lines, owners = readings_of(weights, range(len(tokens)))
        return cls([Tile.of(tokens, lines, owners)], len(tokens), len(owners) // len(tokens))

    def no_sums(self) -> mx.array:
        return mx.zeros(self.readings * self.rows)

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


def readings_of(
    weights: Sequence[np.ndarray], rows: Sequence[int]
) -> tuple[list[np.ndarray], list[int]]:
    """A tile's weights and their owners. A row's weights are (length,) or (readings, length)."""
    tables = [np.atleast_2d(weights[row]) for row in rows]
    readings = range(len(tables[0]))
    lines = [table[reading] for reading in readings for table in tables]
    return lines, [reading * len(weights) + row for reading in readings for row in rows]


def tile_edges(lines: int, width: int, tile_tokens: int) -> list[int]:
    """A tile spans all lines, and a remainder too short to run joins the last."""
    stride = max(MIN_WIDTH, tile_tokens // lines)
    return [*range(0, width - MIN_WIDTH + 1, stride), width]


def _padded(lines: Sequence[np.ndarray], length: int, dtype: type) -> np.ndarray:
    table: np.ndarray = np.zeros((len(lines), length), dtype)
    for number, line in enumerate(lines):
        table[number, : len(line)] = line
    return table
