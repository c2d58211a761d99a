"""Divide a batch by rows into parts that run one after another, and say what that costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from mlxtune.engine import Batch
from mlxtune.rows import Row

LayOut = Callable[[Sequence[Row]], Batch]


def divide(
    lay_out: LayOut, rows: Sequence[Row], indices: list[int], part_tokens: int | None
) -> Iterator[tuple[list[int], Batch]]:
    """Divide the rows at these `indices` into parts of at most `part_tokens` positions.

    Yields each part's indices with its layout. A row is never divided, however long it is.
    """
    if not indices:
        return
    batch = lay_out([rows[index] for index in indices])
    if len(indices) == 1 or not part_tokens or batch.positions <= part_tokens:
        yield indices, batch
        return
    for side in _two_sides(batch, len(indices), ceil(batch.positions / part_tokens)):
        yield from divide(lay_out, rows, [indices[row] for row in side], part_tokens)


def _two_sides(batch: Batch, rows: int, parts: int) -> tuple[list[int], list[int]]:
    """Cut a batch's `rows` in two, on the way to so many equal `parts`.

    The cut moves away from the even place if that keeps together rows that share a prefix.
    """
    examples_in_a_row = batch.rows // rows
    # The layout has put rows side by side that start alike, or are alike in length.
    last_tiles = (tile for tile in batch.tiles if not tile.is_continued)
    examples = (example for tile in last_tiles for example in tile.owners[: tile.lines])
    order = list(dict.fromkeys(int(example) // examples_in_a_row for example in examples))
    place_of_row = np.argsort(order)

    positions = np.zeros(rows)  # By place. Those of a shared line count in equal shares.
    repeated = np.zeros(rows - 1)  # The positions that would run twice with a cut after each place.
    for tile in batch.tiles:
        places = place_of_row[tile.owners // examples_in_a_row]
        np.add.at(positions, places, tile.inputs.size / len(places))
        if tile.is_continued:
            repeated[places.min() : places.max()] += tile.width
    even = batch.positions * (parts // 2) / parts
    cut = 1 + int(np.argmin(repeated + abs(positions.cumsum()[:-1] - even)))
    return order[:cut], order[cut:]


@dataclass(frozen=True)
class PartCosts:
    """What dividing costs a run, judged by some of its `batches`.

    Rows lose no time by running apart while they fill a tile. But each part runs a shared prefix
    again, and it takes `tile_cost` positions to run a further tile.
    """

    lay_out: LayOut
    tile_cost: int
    batches: Sequence[Sequence[Row]] = ()
    _known: dict[int | None, int] = field(default_factory=dict, init=False, repr=False)

    def slowdown(self, part_tokens: int | None) -> float:
        """Return the time that parts of this size take, over the time of whole batches."""
        if not self.batches:
            return 1
        return self._positions(part_tokens) / self._positions(None)

    def _positions(self, part_tokens: int | None) -> int:
        if part_tokens not in self._known:
            self._known[part_tokens] = sum(
                part.positions + self.tile_cost * (len(part.tiles) - 1)
                for rows in self.batches
                for _, part in divide(self.lay_out, rows, list(range(len(rows))), part_tokens)
            )
        return self._known[part_tokens]
