"""What the data will ask of memory and time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlxtune.config import Config
from mlxtune.data.rows import Row
from mlxtune.engine.batch import MIN_WIDTH
from mlxtune.memory.climb import Shape


@dataclass(frozen=True)
class Demand:
    """The largest batches, and the whole run's work as a multiple of the largest training one."""

    train: Shape | None
    score: Shape | None
    longest_rows: tuple[str, ...] = ()
    longest_batches: float = 0

    @classmethod
    def at_most(cls, config: Config, length: int) -> "Demand":
        """For data that is not at hand: every row is as long as it may be."""
        rows, width = config.batch_size, max(MIN_WIDTH, length - 1)
        shape = Shape(rows, width, rows * width)
        return cls(shape if config.trains else None, shape, (), config.iters)


def shape_of(rows: Sequence[Row]) -> Shape:
    return largest([[len(row.tokens) for row in rows]], [[row.targets for row in rows]])


def largest(lengths: object, targets: object) -> Shape:
    """A shape that covers all batches, given their rows' figures as (batches, rows)."""
    table = np.asarray(lengths)
    width = max(MIN_WIDTH, int(table.max()) - 1)
    return Shape(table.shape[1], width, int(np.asarray(targets).sum(axis=1).max()))
