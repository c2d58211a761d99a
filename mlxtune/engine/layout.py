"""Lay rows out so that little is computed: what they share runs once, and little is padding.

Every tile is one more pass over the weights, so it has to save `tile_cost` positions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mlxtune.engine.batch import Batch
from mlxtune.engine.tile import MIN_WIDTH, Tile
from mlxtune.image_tokens import is_tied_to_previous


def arrange(
    tokens: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    tile_cost: int,
    share: bool = True,
    shareable: Sequence[int] = (),
) -> Batch:
    """Lay the rows out as a forest of tiles. Without `share`, every tile holds whole rows.

    `shareable` may give the most positions that each row shares with others.
    """
    order = sorted(range(len(tokens)), key=lambda row: tokens[row].tobytes())
    common = np.array([in_common(tokens[a], tokens[b]) if share else 0 for a, b in pairwise(order)])
    if shareable:
        common = np.minimum(common, [min(shareable[a], shareable[b]) for a, b in pairwise(order)])
    tiles: list[Tile] = []

    def add(rows: list[int], parent: Tile | None, end: int | None = None) -> Tile:
        """Add a tile for the rest of `rows`, or for the one line that they share up to `end`."""
        start = parent.end if parent else 0
        if end:
            span = slice(start, end + 1)
            lines = [tokens[rows[0]][span]]
        else:
            span = slice(start, None)
            lines = [tokens[row][span] for row in rows]
        tile = replace(
            Tile.of(lines, [weights[row][span] for row in rows], rows),
            number=len(tiles),
            segment=len(tiles),
            parent=parent,
            offset=start,
            is_continued=bool(end),
        )
        tiles.append(tile)
        return tile

    waiting: list[tuple[range, Tile | None, int | None]] = [(range(len(order)), None, None)]
    while waiting:  # Depth first, so that a shared line's state is soon done with.
        span, parent, end = waiting.pop()
        if end:
            parent = add([order[place] for place in span], parent, end)
        start = parent.end if parent else 0
        families = list(_families(common, span, start, tile_cost))
        waiting += [(family, parent, end) for family, end in families if end]
        loose = [order[family.start] for family, end in families if not end]
        for rows in _rectangles(loose, tokens, start, tile_cost):
            add(rows, parent)
    return Batch(tiles, len(order))


def in_common(a: np.ndarray, b: np.ndarray) -> int:
    """Count the first positions that read and predict the same in both rows.

    Each row is left enough for a tile, and no indivisible image is divided.
    """
    length = max(0, min(len(a), len(b)) - MIN_WIDTH)
    differences = np.flatnonzero(a[:length] != b[:length])
    equal_tokens = int(differences[0]) if len(differences) else length
    if equal_tokens <= 1:
        return 0
    inside_an_image = int(is_tied_to_previous(a[:equal_tokens])[::-1].argmin())
    return equal_tokens - 1 - inside_an_image


def _families(
    common: np.ndarray, span: range, start: int, tile_cost: int, tiles: int = 1
) -> Iterator[tuple[range, int | None]]:
    """Yield each run of rows that share a line with its end, and each other row with None.

    `common[i]` is what the sorted rows i and i + 1 have in common. Sharing has to pay for so many
    further `tiles`.
    """
    links = common[span.start : span.stop - 1]
    if not len(links):
        yield span, None
        return
    end = int(links.min())
    if end - start >= max(MIN_WIDTH, tiles * tile_cost / len(links)):
        yield span, end
    else:
        cuts = (span.start + 1 + np.flatnonzero(links == end)).tolist()
        for first, stop in pairwise([span.start, *cuts, span.stop]):
            # Apart from the others, a family needs a tile for its rests too.
            yield from _families(common, range(first, stop), start, tile_cost, tiles=2)


def _rectangles(
    rows: list[int], tokens: Sequence[np.ndarray], start: int, tile_cost: int
) -> list[list[int]]:
    """Group rows that share nothing after `start` by their length, with a tile for each group."""
    rows = sorted(rows, key=lambda row: (-len(tokens[row]), row))
    # Side by side, indivisible images would make a tile of any size.
    if any(is_tied_to_previous(tokens[row][start:]).any() for row in rows):
        return [[row] for row in rows]
    widths = np.array([max(MIN_WIDTH, len(tokens[row]) - 1 - start) for row in rows])
    return [rows[first:stop] for first, stop in pairwise(_cheapest_edges(widths, tile_cost))]


def _cheapest_edges(widths: np.ndarray, tile_cost: int) -> list[int]:
    """Find the cheapest edges at which to divide lines of falling `widths` into rectangles."""
    count = len(widths)
    cheapest = np.zeros(count + 1, int)  # The cost of so many first lines,
    starts = np.zeros(count + 1, int)  # and where the last of their rectangles starts.
    for stop in range(1, count + 1):
        costs = cheapest[:stop] + widths[:stop] * np.arange(stop, 0, -1) + tile_cost
        cheapest[stop] = costs.min()
        starts[stop] = costs.argmin()
    edges = [count]
    while edges[-1]:
        edges.append(int(starts[edges[-1]]))
    return edges[::-1]
