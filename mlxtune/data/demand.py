"""What the data will ask of memory and time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlxtune import device
from mlxtune.config import Config
from mlxtune.data.rows import Row, sequences
from mlxtune.data.sets import RowSet
from mlxtune.engine.batch import MIN_WIDTH
from mlxtune.engine.layout import arrange
from mlxtune.memory.climb import Shape

BATCHES_LAID_OUT = 64

Share = Callable[[Sequence[int]], Sequence[int]]
"""Which rows of a batch this process computes, given their sizes."""


def everything(sizes: Sequence[int]) -> range:
    return range(len(sizes))


@dataclass(frozen=True)
class Demand:
    """The largest batches, and the whole run's work as a multiple of the largest training one.

    `sizes` are the positions that its rows and batches have, in rising order.
    """

    train: Shape | None
    score: Shape | None
    longest_rows: tuple[str, ...] = ()
    longest_batches: float = 0
    sizes: Sequence[int] = ()

    @classmethod
    def at_most(cls, config: Config, length: int, share: Share = everything) -> "Demand":
        """For data that is not at hand: every row is as long as it may be."""
        rows, width = max(1, len(share([1] * config.batch_size))), max(MIN_WIDTH, length - 1)
        rows *= config.sides
        shape = Shape(rows, width, rows * width)
        return cls(shape if config.trains else None, shape, (), config.iters)


def measure(batches: Sequence[Sequence[tuple[int, RowSet, int]]], iters: int) -> Demand:
    """From the batches ahead, which list each row's size and where it is.

    Only the largest are read and laid out. A run plans anew if another turns out larger.
    """
    totals = [sum(size for size, _, _ in batch) for batch in batches]
    by_tokens = sorted(range(len(batches)), key=lambda n: -totals[n])
    widest = max(by_tokens, key=lambda n: max(size for size, _, _ in batches[n]))
    shapes = {
        n: shape_of([among.stored(index) for _, among, index in batches[n]])
        for n in [widest, *by_tokens[:BATCHES_LAID_OUT]]
    }
    shape = Shape.covering(list(shapes.values()))
    rows = sorted(batches[widest], key=lambda row: -row[0])
    computed = sum(s.positions for s in shapes.values()) / sum(totals[n] for n in shapes)
    work = iters * computed * sum(totals) / len(totals) / shape.positions
    sizes = {size - 1 for batch in batches for size, _, _ in batch}
    sizes |= {s.positions for s in shapes.values()} | {round(computed * n) for n in totals}
    return Demand(shape, None, tuple(among.origin(n) for _, among, n in rows), work, sorted(sizes))


def shape_of(rows: Sequence[Row]) -> Shape:
    return Shape.of(arrange(*sequences(rows), device.tile_cost()))
