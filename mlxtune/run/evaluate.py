"""Pad rows into batches, and score a set of them as leanly as training runs."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import mlx.core as mx

from mlxtune.data.rows import Row
from mlxtune.engine import Batch, Engine, Plan
from mlxtune.events import Validation
from mlxtune.memory import meter

Score = TypeVar("Score", bound=Validation)


def pad(rows: Sequence[Row]) -> Batch:
    return Batch.pad([row.tokens for row in rows], [row.weights for row in rows])


def in_parts(rows: Sequence[Row], plan: Plan) -> Iterator[list[Row]]:
    """As many rows at once as the plan allows, the longest together."""
    rest = sorted(rows, key=lambda row: -len(row.tokens))
    while rest:
        count = plan.rows_at_once(len(rest[0].tokens) - 1)
        yield rest[:count]
        rest = rest[count:]


def evaluate(
    kind: type[Score], done: int, engine: Engine, batches: Iterable[list[Row]], plan: Plan
) -> Score:
    """The mean loss over all trained tokens of `batches`, with dropout off."""
    started = time.perf_counter()
    mx.reset_peak_memory()
    total, weight, tokens = 0.0, 0.0, 0
    engine.model.eval()
    try:
        for rows in (part for batch in batches for part in in_parts(batch, plan)):
            total += float(engine.score(pad(rows), plan.tile_tokens).sum())
            weight += sum(row.weight for row in rows)
            tokens += sum(row.targets for row in rows)
    finally:
        engine.model.train()
    seconds = time.perf_counter() - started
    return kind(done, -total / weight, tokens, seconds, meter.read().peak_bytes)
