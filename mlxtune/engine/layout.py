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
    tokens: Sequence[np.ndarray], weights: Sequence[np.ndarray], tile_cost: int, share: bool = True
) -> Batch:
    """Without `share`, every tile holds whole rows."""
    order = sorted(range(len(tokens)), key=lambda row: tokens[row].tobytes())
    common = np.array([share * in_common(tokens[a], tokens[b]) for a, b in pairwise(order)])
    tiles: list[Tile] = []

    def add(rows: list[int], parent: Tile | None, end: int | None = None) -> Tile:
        """The rest of `rows`, or with an `end`, the one line that they share up to there."""
        start = parent.end if parent else 0
        span = slice(start, end and end + 1)
        lines = [tokens[row][span] for row in (rows[:1] if end else rows)]
        tile = Tile.of(lines, [weights[row][span] for row in rows], rows)
        tile = replace(tile, parent=parent, offset=start, is_continued=bool(end))
        tiles.append(replace(tile, number=len(tiles), segment=len(tiles)))
        return tiles[-1]

    waiting: list[tuple[range, Tile | None, int | None]] = [(range(len(order)), None, None)]
    while waiting:  # Depth first, so that a shared line's state is soon done with.
        span, parent, end = waiting.pop()
        parent = add([order[i] for i in span], parent, end) if end else parent
        start = parent.end if parent else 0
        families = list(_families(common, span, start, tile_cost))
        waiting += [(family, parent, end) for family, end in families if end]
        loose = [order[family.start] for family, end in families if not end]
        loose.sort(key=lambda row: (-len(tokens[row]), row))
        widths = np.array([max(MIN_WIDTH, len(tokens[row]) - 1 - start) for row in loose])
        # Side by side, indivisible images would make a tile of any size.
        are_apart = any(is_tied_to_previous(tokens[row][start:]).any() for row in loose)
        for a, b in pairwise(range(len(loose) + 1) if are_apart else _groups(widths, tile_cost)):
            add(loose[a:b], parent)
    return Batch(tiles, len(order))


def in_common(a: np.ndarray, b: np.ndarray) -> int:
    """The positions that read and predict the same in both, leaving each enough for a tile."""
    length = max(0, min(len(a), len(b)) - MIN_WIDTH)
    differences = np.flatnonzero(a[:length] != b[:length])
    end = max(0, int(differences[0] if len(differences) else length) - 1)
    return end - int(is_tied_to_previous(a[: end + 1])[::-1].argmin()) if end else 0


def _families(
    common: np.ndarray, span: range, start: int, tile_cost: int, tiles: int = 1
) -> Iterator[tuple[range, int | None]]:
    """Runs of rows with where their shared line ends, and single rows that share nothing more.

    `common[i]` is what the sorted rows i and i + 1 have in common.
    """
    links = common[span.start : span.stop - 1]
    if not len(links):
        yield span, None
    elif (end := int(links.min())) - start >= max(MIN_WIDTH, tiles * tile_cost / len(links)):
        yield span, end
    else:
        cuts = (span.start + 1 + np.flatnonzero(links == end)).tolist()
        for a, b in pairwise([span.start, *cuts, span.stop]):
            # Apart from the others, a family needs a tile for its rests too.
            yield from _families(common, range(a, b), start, tile_cost, tiles=2)


def _groups(widths: np.ndarray, tile_cost: int) -> list[int]:
    """The cheapest edges at which to divide lines of falling `widths` into rectangles."""
    count = len(widths)
    cheapest, starts = np.zeros(count + 1, int), np.zeros(count + 1, int)
    for stop in range(1, count + 1):
        costs = cheapest[:stop] + widths[:stop] * np.arange(stop, 0, -1) + tile_cost
        cheapest[stop], starts[stop] = costs.min(), costs.argmin()
    edges = [count]
    while edges[-1]:
        edges.append(int(starts[edges[-1]]))
    return edges[::-1]
