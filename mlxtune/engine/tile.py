"""A tile: the positions that run through a block together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mlxtune.image_tokens import as_tokens, is_image

# Metal's attention has no backward for 8 queries or fewer, and one token is the decoding path.
MIN_WIDTH = 9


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
        ids = as_tokens(padded(tokens, length, np.int64))
        targets = np.where(is_image(ids), 0, ids).astype(np.int32)[:, 1:]
        wanted = padded(weights, length, bool)[:, 1:]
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
        """Whether the tile holds whole rows, so that no state goes in or out."""
        return not self.parent and not self.is_continued

    def lineage(self) -> Iterator["Tile"]:
        """Yield the tile, its parent, and so on."""
        tile: Tile | None = self
        while tile:
            yield tile
            tile = tile.parent

    def history(self) -> np.ndarray:
        """Return the inputs of each line, from the start of its row to the end of this tile."""
        parts = [np.broadcast_to(tile.inputs, (self.lines, tile.width)) for tile in self.lineage()]
        return np.concatenate(parts[::-1], axis=1)


def padded(lines: Sequence[np.ndarray], length: int, dtype: type) -> np.ndarray:
    """Stack the lines, with zeros on the right up to `length`."""
    table: np.ndarray = np.zeros((len(lines), length), dtype)
    for number, line in enumerate(lines):
        table[number, : len(line)] = line
    return table
