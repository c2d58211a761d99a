"""What a run's data will ask of memory and time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import TypeVar

import numpy as np

from mlxtune.config import Config
from mlxtune.data.order import Epochs, EvaluationBatches, TrainingBatches
from mlxtune.data.sets import RowSet
from mlxtune.data.splits import Splits
from mlxtune.data.stream import Stream
from mlxtune.data.workload import Share, Workload
from mlxtune.engine.layout import arrange
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.plan.extrapolation import Shape
from mlxtune.rows import Example, Row, sequences, shareable

_BATCHES_LAID_OUT = 64
_TYPICAL_ROWS = 128
_ROWS_LOOKED_AHEAD = 20_000
_PROMPTS_COMPARED = 64
_WORTH_JOINING = 0.9  # Of the positions that an update's batches have apart.
_UPDATES_SAMPLED = 4
_SCORING_COSTS = 0.4  # Of the time that training on the same tokens takes.


@dataclass(frozen=True)
class Demand:
    """The largest batches of a run's training and evaluation, and the amount of its work."""

    train: Shape | None
    score: Shape | None
    longest_rows: tuple[str, ...] = ()  # Where the rows of the longest batch come from.
    longest_batches: float = 0  # The whole run's work, as a multiple of training on `train`.
    sizes: Sequence[int] = ()  # The positions that its rows and batches have, in rising order.
    span: int = 1  # So many iterations run as one batch.
    positions: float = 0  # How many the whole run computes, in training and in evaluation.
    completions: int = 0  # How many an update samples.
    group_size: int = 1  # How many of them have the same prompt.
    prompt_length: int = 0  # The most tokens that such a prompt has.
    sampled_length: int = 0  # The most tokens that a completion has with its prompt.
    may_grow: bool = False  # Whether a stream may bring longer rows than it has so far.
    batches: Sequence[Sequence[Row]] = ()  # A few that are typical of its training.


@dataclass(frozen=True)
class _StoredRow:
    """A row's size and where it is, which are known without reading it."""

    size: int
    among: RowSet
    index: int


_AnyRow = TypeVar("_AnyRow", Row, _StoredRow)


def demand_of(workload: Workload, config: Config, tile_cost: int) -> Demand:
    """Find what a workload asks for. A run plans anew if a larger batch comes after all."""
    data = workload.data
    objective = data.encoder.objective
    if objective.completions_per_prompt:
        return _of_prompts(workload, config, tile_cost)
    score, scored_positions = _of_evaluation(workload, config, tile_cost)
    if not data.train.feeds:
        return Demand(None, score, positions=scored_positions)

    demand = _of_streams(workload) if _streams(data.train) else _of_stored(workload, tile_cost)
    assert demand.train
    work = demand.longest_batches + _SCORING_COSTS * scored_positions / demand.train.positions
    if objective.has_labels:  # Other answers are scored, twice, before each step.
        work += 2 * _SCORING_COSTS * demand.longest_batches
    return replace(
        demand,
        score=score,
        longest_batches=work,
        span=workload.span,
        positions=demand.longest_batches * demand.train.positions + scored_positions,
    )


def span_of(data: Splits, batches_in_an_update: int) -> int:
    """Decide how many iterations run as one batch: a whole update's, if its rows share enough.

    It goes by the run's first rows, so a resumed run decides alike.
    """
    train = data.train
    if batches_in_an_update == 1 or not train.feeds:
        return 1
    if data.encoder.objective.completions_per_prompt:
        return 1
    if streams := _streams(train):
        rows = streams[0].first_rows()
    else:
        batches = train.batches(range(_UPDATES_SAMPLED * batches_in_an_update), 1)
        rows = [among.stored(index) for places in batches for among, index in places]

    def positions(at_once: int) -> int:
        """Count them without padding, which a cost of 0 for a tile leaves out."""
        groups = (rows[start : start + at_once] for start in range(0, len(rows), at_once))
        return sum(shape_of(group, 0).positions for group in groups)

    if positions(batches_in_an_update * train.size) < _WORTH_JOINING * positions(train.size):
        return batches_in_an_update
    return 1


def rectangle(examples: int, length: int) -> Shape:
    """Return the shape of so many examples of one `length`, all of whose tokens train."""
    width = max(MIN_WIDTH, length - 1)
    return Shape(examples, width, examples * width)


def shape_of(rows: Sequence[Row], tile_cost: int) -> Shape:
    """Lay these rows out as one batch, and return its shape."""
    return Shape.of(arrange(*sequences(rows), tile_cost, shareable=shareable(rows)))


def for_sampling(
    config: Config, completions: int, prompt_length: int, length: int, tile_cost: int
) -> Demand:
    """Return the demand of a batch of prompts, with so many `completions` for each.

    Every completion is taken to reach the full `length`, which includes its prompt.
    """
    rows = _made_up_rollouts(completions, config.batch_size, prompt_length, length, shared=0)
    return _of_rollouts(rows, length, config, tile_cost)


def _made_up_rollouts(
    completions: int, prompts: int, prompt_length: int, length: int, shared: int
) -> list[Row]:
    """Make rows that share what sampled ones would.

    The completions of one prompt share it, and all prompts begin with so many `shared` tokens, as
    those of a chat template do.
    """
    is_trained = np.arange(length) >= prompt_length
    fork = max(0, min(shared, prompt_length - 2))
    rows = []
    for prompt in range(prompts):
        two_digits = 1 + np.array(divmod(prompt, 16))  # These make the prompts differ.
        for completion in range(completions):
            tokens = np.where(is_trained, 1 + completion, 1)
            tokens[fork : fork + 2] = two_digits
            rows.append(Row((Example(tokens, is_trained),), ""))
    return rows


def _of_rollouts(rows: Sequence[Row], length: int, config: Config, tile_cost: int) -> Demand:
    shape = shape_of(rows, tile_cost)
    examples = [row.examples[0] for row in rows]
    prompt_length = int(np.count_nonzero(examples[0].weights == 0))
    prompts = {example.tokens[:prompt_length].tobytes() for example in examples}
    return Demand(
        train=shape if config.trains else None,
        score=shape,
        group_size=len(rows) // len(prompts),
        prompt_length=prompt_length,
        completions=len(rows) * config.grad_accumulation_steps,
        sampled_length=length,
        batches=[rows],
    )


def _of_prompts(workload: Workload, config: Config, tile_cost: int) -> Demand:
    """Plan for full-length completions of the longest prompt. The time is not known beforehand."""
    data = workload.data
    sets = [*data.train.sets, *data.valid.sets, *data.test.sets]
    lengths = [(rows.store.summary.longest, rows.store.summary.longest_origin) for rows in sets]
    lengths += _first_lengths(data.train)
    prompt_length, origin = max(lengths, default=(2, ""))
    length = data.encoder.limit  # Nothing else bounds what tools and environments add.
    if not data.encoder.objective.has_turns:
        length = min(length, prompt_length + config.max_completion_length)
    rows = _made_up_rollouts(
        completions=data.encoder.objective.completions_per_prompt,
        prompts=_own_count(workload.share, config.batch_size),
        prompt_length=prompt_length,
        length=length,
        shared=_shared_tokens(workload),
    )
    return replace(
        _of_rollouts(rows, length, config, tile_cost), longest_rows=(origin,) if origin else ()
    )


def _shared_tokens(workload: Workload) -> int:
    """Count the tokens with which all of the first rows begin."""
    rows = itertools.islice(workload.sample(), _PROMPTS_COMPARED)
    shared = 0
    for column in zip(*(row.examples[0].tokens.tolist() for row in rows), strict=False):
        if len(set(column)) > 1:
            break
        shared += 1
    return shared


def _of_streams(workload: Workload) -> Demand:
    """Plan for batches of the longest row that the streams have brought so far."""
    train, encoder = workload.data.train, workload.data.encoder
    lengths = _first_lengths(train)
    longest, origin = max(lengths, default=(2, ""))
    rows = _own_count(workload.share, train.size * workload.span)
    batches = len(workload.iterations) / workload.span
    work = batches * sum(length for length, _ in lengths) / longest / max(1, len(lengths))
    shape = rectangle(rows * encoder.objective.examples_in_a_row, longest)
    first = _streams(train)[0].first_rows()[: max(rows, _TYPICAL_ROWS)]
    typical = [first[start : start + rows] for start in range(0, len(first), rows)]
    return Demand(
        shape,
        None,
        longest_rows=(origin,),
        longest_batches=work,
        batches=typical,
        may_grow=longest < encoder.limit,
    )


def _of_stored(workload: Workload, tile_cost: int) -> Demand:
    """Plan for a short run's own batches. A long run is also sure to meet the longest row."""
    train = workload.data.train
    start = workload.iterations.start
    iterations = workload.iterations or range(start, start + 1)
    ahead = iterations[: _ROWS_LOOKED_AHEAD // train.size + workload.span]
    batches = []
    for places in train.batches(ahead, workload.span):
        rows = [_StoredRow(among.size(index), among, index) for among, index in places]
        batches.append(_own_rows(workload.share, rows))
    demand = _of_batches(batches, len(batches) * len(iterations) / len(ahead), tile_cost)

    summaries = (feed.rows.store.summary for feed in train.feeds if isinstance(feed, Epochs))
    summary = max(summaries, key=lambda each: each.longest)
    width = summary.longest - 1
    seen = demand.train
    assert seen
    if ahead == iterations or width <= seen.width:
        return demand
    examples = max(map(len, batches)) * workload.data.encoder.objective.examples_in_a_row
    positions = seen.positions + examples * (width - seen.width)
    shape = Shape.holding(examples, width, seen.targets, positions)
    return replace(
        demand,
        train=shape,
        longest_rows=(summary.longest_origin,),
        longest_batches=demand.longest_batches * seen.positions / shape.positions,
    )


def _of_batches(
    batches: Sequence[Sequence[_StoredRow]], batches_in_the_run: float, tile_cost: int
) -> Demand:
    """Plan for batches like these, of which only the largest are read and laid out."""
    totals = [sum(row.size for row in batch) for batch in batches]
    heaviest_first = sorted(range(len(batches)), key=lambda number: -totals[number])
    widest = max(heaviest_first, key=lambda number: max(row.size for row in batches[number]))
    shapes = {
        number: shape_of([row.among.stored(row.index) for row in batches[number]], tile_cost)
        for number in [widest, *heaviest_first[:_BATCHES_LAID_OUT]]
    }
    largest = Shape.covering(list(shapes.values()))
    positions = [shape.positions for shape in shapes.values()]
    # Padding raises this, and shared prefixes lower it.
    positions_per_token = sum(positions) / sum(totals[number] for number in shapes)
    work = batches_in_the_run * positions_per_token * sum(totals) / len(totals) / largest.positions

    sizes = {row.size - 1 for batch in batches for row in batch}
    sizes.update(positions)
    sizes.update(round(positions_per_token * total) for total in totals)
    typical = batches[: ceil(_TYPICAL_ROWS / len(batches[0]))]
    longest_first = sorted(batches[widest], key=lambda row: -row.size)
    return Demand(
        train=largest,
        score=None,
        longest_rows=tuple(row.among.origin(row.index) for row in longest_first),
        longest_batches=work,
        sizes=sorted(sizes),
        batches=[[row.among.stored(row.index) for row in batch] for batch in typical],
    )


def _of_evaluation(
    workload: Workload, config: Config, tile_cost: int
) -> tuple[Shape | None, float]:
    """Return a shape that covers validation and the test, and the positions that they compute."""
    data = workload.data
    valid = _evaluation_shapes(data.valid, workload.share, tile_cost)
    test = _evaluation_shapes(data.test, workload.share, tile_cost)
    validations = 2 + len(workload.iterations) // config.steps_per_eval
    positions = validations * len(data.valid) * _mean_positions(valid)
    positions += len(data.test) * _mean_positions(test)
    return (Shape.covering(valid + test) if valid or test else None), positions


def _evaluation_shapes(batches: EvaluationBatches, share: Share, tile_cost: int) -> list[Shape]:
    """List shapes that cover every batch: the longest as laid out, and a rectangle for the rest."""
    longest = itertools.islice(batches.stored(), _BATCHES_LAID_OUT + 1)
    shapes = [shape_of(_own_rows(share, batch), tile_cost) for batch in longest]
    return shapes + [shape.unshared() for shape in shapes[_BATCHES_LAID_OUT:]]


def _mean_positions(shapes: Sequence[Shape]) -> float:
    return sum(shape.positions for shape in shapes) / max(1, len(shapes))


def _streams(train: TrainingBatches) -> list[Stream]:
    return [feed for feed in train.feeds if isinstance(feed, Stream)]


def _first_lengths(train: TrainingBatches) -> list[tuple[int, str]]:
    """List the length and the origin of each row that the streams have brought so far."""
    return [(row.length, row.origin) for stream in _streams(train) for row in stream.first_rows()]


def _own_rows(share: Share, batch: Sequence[_AnyRow]) -> list[_AnyRow]:
    """Pick this rank's rows of a batch. One that gets none still plans for a row."""
    indices = share([row.size for row in batch]) or [0]
    return [batch[index] for index in indices]


def _own_count(share: Share, rows: int) -> int:
    """Count this rank's share of so many equal rows, which is planned to be one at least."""
    return max(1, len(share([1] * rows)))
