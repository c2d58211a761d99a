"""Score a set of rows, as leanly as training runs."""

import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

import mlx.core as mx

from mlxtune.data.rows import Row
from mlxtune.engine import Plan
from mlxtune.events import Validation
from mlxtune.memory import meter
from mlxtune.run.ranks import Ranks
from mlxtune.run.worker import Worker

Score = TypeVar("Score", bound=Validation)


def score_share(
    worker: Worker, ranks: Ranks, batches: Iterable[list[Row]], plan: Plan
) -> list[float]:
    """This rank's part of the work, with dropout off, for `conclude`."""
    started = time.perf_counter()
    mx.reset_peak_memory()
    total, weight, tokens = 0.0, 0.0, 0
    worker.engine.model.eval()
    try:
        for batch in batches:
            rows = [batch[index] for index in ranks.share([len(row.tokens) for row in batch])]
            total += worker.score(rows, plan)
            weight += sum(row.weight for row in rows)
            tokens += sum(row.targets for row in rows)
    finally:
        worker.engine.model.train()
    return [total, weight, tokens, time.perf_counter() - started]


def conclude(kind: type[Score], done: int, shares: Sequence[list[float]]) -> Score:
    """The mean over all ranks' rows."""
    totals, weights, tokens, seconds = zip(*shares, strict=True)
    return kind(
        done, sum(totals) / sum(weights), sum(tokens), max(seconds), meter.read().peak_bytes
    )
