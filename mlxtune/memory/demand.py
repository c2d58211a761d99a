"""What a run's data will ask of memory and time."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlxtune import device
from mlxtune.data.order import Epochs, Evaluation, Training
from mlxtune.data.sets import RowSet
from mlxtune.data.splits import Splits
from mlxtune.data.stream import Stream
from mlxtune.data.summary import Summary
from mlxtune.engine.batch import MIN_WIDTH
from mlxtune.engine.layout import arrange
from mlxtune.memory.climb import Shape
from mlxtune.rows import Row, sequences

log = logging.getLogger(__name__)

_BATCHES_LAID_OUT = 64
_ROWS_LOOKED_AHEAD = 20_000
_ROWS_SAMPLED_OF_A_STREAM = 256
_SCORING_COSTS = 0.4  # Of the time that training on the same tokens takes.

Share = Callable[[Sequence[int]], Sequence[int]]
"""Which rows of a batch this process computes, given their sizes."""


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


def demand_of(data: Splits, iterations: range, steps_per_eval: int, share: Share) -> Demand:
    """For the `iterations` that are left. A run plans anew if a larger batch comes after all."""
    shapes = [*_evaluation_shapes(data.valid, share), *_evaluation_shapes(data.test, share)]
    score, feeds = Shape.covering(shapes) if shapes else None, data.train.feeds
    if not feeds:
        return Demand(None, score)
    examples = 1 + data.encoder.objective.pairs
    if streams := [feed for feed in feeds if isinstance(feed, Stream)]:
        rows = max(1, len(share([1] * data.train.size)))
        demand = _of_streams(streams, rows * examples, len(iterations), data.encoder.limit)
    else:
        demand = _of_stored(data.train, iterations, share, examples)
    assert demand.train
    scored = (2 + len(iterations) // steps_per_eval) * data.valid.tokens + data.test.tokens
    work = demand.longest_batches + _SCORING_COSTS * scored / demand.train.positions
    return replace(demand, score=score, longest_batches=work)


def rectangle(examples: int, length: int) -> Shape:
    """For data that is not at hand: all examples have this length, and all their tokens train."""
    width = max(MIN_WIDTH, length - 1)
    return Shape(examples, width, examples * width)


def shape_of(rows: Sequence[Row]) -> Shape:
    return Shape.of(arrange(*sequences(rows), device.tile_cost()))


def _of_streams(streams: Sequence[Stream], examples: int, iters: int, limit: int) -> Demand:
    lengths: list[tuple[int, str]] = []
    for stream in streams:
        count = min(stream.buffer_rows, _ROWS_SAMPLED_OF_A_STREAM)
        first = itertools.islice(stream.in_file_order(Summary()), count)
        lengths += ((row.length, row.origin) for _, row in first)
    longest, origin = max(lengths, default=(2, ""))
    if longest < limit:
        log.info("The plan goes by the stream's first rows. A longer row gets a new plan.")
    work = iters * sum(length for length, _ in lengths) / longest / max(1, len(lengths))
    return Demand(rectangle(examples, longest), None, (origin,), work)


def _of_stored(train: Training, iterations: range, share: Share, examples: int) -> Demand:
    """Exact for a short run. A long one is sure to meet the longest row."""
    iterations = iterations or range(iterations.start, iterations.start + 1)
    batches = []
    for done in iterations[: _ROWS_LOOKED_AHEAD // train.size + 1]:
        rows = [(among.size(index), among, index) for among, index in train.upcoming(done)]
        batches.append([rows[k] for k in share([size for size, _, _ in rows]) or [0]])
    demand = _of_batches(batches, len(iterations))
    summaries = (feed.rows.store.summary for feed in train.feeds if isinstance(feed, Epochs))
    summary, seen = max(summaries, key=lambda summary: summary.longest), demand.train
    assert seen
    if len(batches) == len(iterations) or (width := summary.longest - 1) <= seen.width:
        return demand
    at_once = max(map(len, batches)) * examples
    positions = seen.positions + at_once * (width - seen.width)
    shape = Shape.holding(at_once, width, seen.targets, positions)
    work = demand.longest_batches * seen.positions / shape.positions
    return Demand(shape, None, (summary.longest_origin,), work, demand.sizes)


def _of_batches(batches: Sequence[Sequence[tuple[int, RowSet, int]]], iters: int) -> Demand:
    """Each lists its rows' sizes and where they are. Only the largest are read and laid out."""
    totals = [sum(size for size, _, _ in batch) for batch in batches]
    by_tokens = sorted(range(len(batches)), key=lambda n: -totals[n])
    widest = max(by_tokens, key=lambda n: max(size for size, _, _ in batches[n]))
    shapes = {
        n: shape_of([among.stored(index) for _, among, index in batches[n]])
        for n in [widest, *by_tokens[:_BATCHES_LAID_OUT]]
    }
    shape = Shape.covering(list(shapes.values()))
    rows = sorted(batches[widest], key=lambda row: -row[0])
    computed = sum(s.positions for s in shapes.values()) / sum(totals[n] for n in shapes)
    work = iters * computed * sum(totals) / len(totals) / shape.positions
    sizes = {size - 1 for batch in batches for size, _, _ in batch}
    sizes |= {s.positions for s in shapes.values()} | {round(computed * n) for n in totals}
    return Demand(shape, None, tuple(among.origin(n) for _, among, n in rows), work, sorted(sizes))


def _evaluation_shapes(batches: Evaluation, share: Share) -> list[Shape]:
    """These cover every batch: the longest as they will be laid out, the rest as rectangles."""
    first = itertools.islice(batches.stored(), _BATCHES_LAID_OUT + 1)
    shapes = [shape_of([b[k] for k in share([row.size for row in b]) or [0]]) for b in first]
    return shapes + [shape.unshared() for shape in shapes[_BATCHES_LAID_OUT:]]
