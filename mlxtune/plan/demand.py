"""What a run's data will ask of memory and time."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlxtune.config import Config
from mlxtune.data.order import Epochs, Evaluation, Training
from mlxtune.data.sets import RowSet
from mlxtune.data.splits import Splits
from mlxtune.data.stream import Stream
from mlxtune.data.workload import Share, Workload
from mlxtune.device import backend
from mlxtune.engine.layout import arrange
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.plan.extrapolation import Shape
from mlxtune.rows import Example, Row, sequences

log = logging.getLogger(__name__)

_BATCHES_LAID_OUT = 64
_ROWS_LOOKED_AHEAD = 20_000
_PROMPTS_COMPARED = 64
_WORTH_JOINING = 0.9  # Of the positions that an update's batches have apart.
_UPDATES_SAMPLED = 4
_SCORING_COSTS = 0.4  # Of the time that training on the same tokens takes.


@dataclass(frozen=True)
class Demand:
    """The largest batches, and the whole run's work as a multiple of the largest training one.

    `sizes` are the positions that its rows and batches have, in rising order. `span` iterations run
    as one batch. `positions` is how many the whole run computes, in training and in evaluation.
    An update samples `completions`, which with their prompts have up to `sampled_length` tokens.
    """

    train: Shape | None
    score: Shape | None
    longest_rows: tuple[str, ...] = ()
    longest_batches: float = 0
    sizes: Sequence[int] = ()
    span: int = 1
    positions: float = 0
    completions: int = 0
    sampled_length: int = 0


def demand_of(workload: Workload, config: Config) -> Demand:
    """A run plans anew if a larger batch comes after all."""
    data, iterations, span, share = workload
    if data.encoder.objective.completions_per_prompt:
        return _of_prompts(workload, config)
    valid, test = _evaluation_shapes(data.valid, share), _evaluation_shapes(data.test, share)
    score, feeds = Shape.covering(valid + test) if valid or test else None, data.train.feeds
    validations = 2 + len(iterations) // config.steps_per_eval
    scored = validations * len(data.valid) * _mean_positions(valid)
    scored += len(data.test) * _mean_positions(test)
    if not feeds:
        return Demand(None, score, positions=scored)
    examples = data.encoder.objective.examples_in_a_row
    if streams := [feed for feed in feeds if isinstance(feed, Stream)]:
        rows = max(1, len(share([1] * data.train.size * span)))
        demand = _of_streams(streams, rows * examples, len(iterations) / span, data.encoder.limit)
    else:
        demand = _of_stored(data.train, iterations, span, share, examples)
    assert demand.train
    work = demand.longest_batches + _SCORING_COSTS * scored / demand.train.positions
    if data.encoder.objective.has_labels:  # Other answers are scored, twice, before each step.
        work += 2 * _SCORING_COSTS * demand.longest_batches
    positions = demand.longest_batches * demand.train.positions + scored
    return replace(demand, score=score, longest_batches=work, span=span, positions=positions)


def span_of(data: Splits, batches_in_an_update: int) -> int:
    """How many iterations run as one batch: a whole update's, if its rows share enough.

    It goes by the run's first rows, so a resumed run decides alike.
    """
    train, count, size = data.train, batches_in_an_update, data.train.size
    if count == 1 or not train.feeds or data.encoder.objective.completions_per_prompt:
        return 1
    if streams := [feed for feed in train.feeds if isinstance(feed, Stream)]:
        rows = streams[0].first_rows()
    else:
        places = itertools.chain(*train.batches(range(_UPDATES_SAMPLED * count), 1))
        rows = [among.stored(index) for among, index in places]

    def positions(at_once: int) -> int:
        """Without padding, which a cost of 0 for a tile leaves out."""
        batches = (rows[start : start + at_once] for start in range(0, len(rows), at_once))
        return sum(arrange(*sequences(batch), 0).positions for batch in batches)

    return count if positions(count * size) < _WORTH_JOINING * positions(size) else 1


def rectangle(examples: int, length: int) -> Shape:
    """For data that is not at hand: all examples have this length, and all their tokens train."""
    width = max(MIN_WIDTH, length - 1)
    return Shape(examples, width, examples * width)


def shape_of(rows: Sequence[Row]) -> Shape:
    return Shape.of(arrange(*sequences(rows), backend.tile_cost()))


def for_sampling(
    config: Config, each: int, prompts: int, prompt: int, length: int, shared: int = 0
) -> Demand:
    """So many `prompts` of a batch, whose `each` completions all run to the full `length`.

    The prompts begin with so many `shared` tokens, as those of a chat template.
    """
    rows, trained = [], np.arange(length) >= prompt
    own = max(0, min(shared, prompt - 2))
    for number in range(prompts * each):
        tokens = np.where(trained, 1 + number % each, 1)
        tokens[own : own + 2] = 1 + np.array(
            divmod(number // each, 16)
        )  # So that the prompts differ.
        rows.append(Row((Example(tokens, trained),), ""))
    shape, count = shape_of(rows), len(rows) * config.grad_accumulation_steps
    return Demand(shape if config.trains else None, shape, completions=count, sampled_length=length)


def _of_prompts(workload: Workload, config: Config) -> Demand:
    """Completions are not known beforehand, and so neither is the time."""
    data = workload.data
    summaries = (rows.store.summary for s in (data.train, data.valid, data.test) for rows in s.sets)
    lengths = [(summary.longest, summary.longest_origin) for summary in summaries]
    streams = (feed for feed in data.train.feeds if isinstance(feed, Stream))
    lengths += [(row.length, row.origin) for stream in streams for row in stream.first_rows()]
    longest, origin = max(lengths, default=(2, ""))
    length = min(data.encoder.limit, longest + config.max_completion_length)
    prompts = max(1, len(workload.share([1] * config.batch_size)))
    each = data.encoder.objective.completions_per_prompt
    found = for_sampling(config, each, prompts, longest, length, _shared_tokens(workload))
    return replace(found, longest_rows=(origin,) * bool(origin))


def _shared_tokens(workload: Workload) -> int:
    """How many tokens the first rows all begin with."""
    rows = itertools.islice(workload.sample(), _PROMPTS_COMPARED)
    columns = zip(*(row.examples[0].tokens.tolist() for row in rows), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _of_streams(streams: Sequence[Stream], examples: int, iters: float, limit: int) -> Demand:
    lengths = [(row.length, row.origin) for stream in streams for row in stream.first_rows()]
    longest, origin = max(lengths, default=(2, ""))
    if longest < limit:
        log.info("Memory is planned for the first rows, and again if a longer one arrives.")
    work = iters * sum(length for length, _ in lengths) / longest / max(1, len(lengths))
    return Demand(rectangle(examples, longest), None, (origin,), work)


def _of_stored(
    train: Training, iterations: range, span: int, share: Share, examples: int
) -> Demand:
    """Exact for a short run. A long one is sure to meet the longest row."""
    iterations = iterations or range(iterations.start, iterations.start + 1)
    batches, ahead = [], iterations[: _ROWS_LOOKED_AHEAD // train.size + span]
    for places in train.batches(ahead, span):
        rows = [(among.size(index), among, index) for among, index in places]
        batches.append([rows[k] for k in share([size for size, _, _ in rows]) or [0]])
    demand = _of_batches(batches, len(batches) * len(iterations) / len(ahead))
    summaries = (feed.rows.store.summary for feed in train.feeds if isinstance(feed, Epochs))
    summary, seen = max(summaries, key=lambda summary: summary.longest), demand.train
    assert seen
    if ahead == iterations or (width := summary.longest - 1) <= seen.width:
        return demand
    at_once = max(map(len, batches)) * examples
    positions = seen.positions + at_once * (width - seen.width)
    shape = Shape.holding(at_once, width, seen.targets, positions)
    work = demand.longest_batches * seen.positions / shape.positions
    return Demand(shape, None, (summary.longest_origin,), work, demand.sizes)


def _of_batches(batches: Sequence[Sequence[tuple[int, RowSet, int]]], iters: float) -> Demand:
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


def _mean_positions(shapes: Sequence[Shape]) -> float:
    return sum(shape.positions for shape in shapes) / max(1, len(shapes))
