"""Score a set of rows, as leanly as training runs."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlxtune.data.rows import Row
from mlxtune.engine import Plan
from mlxtune.events import Validation
from mlxtune.memory import meter
from mlxtune.run.ranks import Ranks
from mlxtune.run.worker import Figures, Worker, means

Score = TypeVar("Score", bound=Validation)


def score_share(
    worker: Worker, ranks: Ranks, batches: Iterable[list[Row]], plan: Plan
) -> list[Any]:
    """This rank's part of the work, for `conclude`."""
    started = time.perf_counter()
    mx.reset_peak_memory()
    totals: Figures = []
    weight, tokens = 0.0, 0
    for batch in batches:
        if mine := ranks.share([row.size for row in batch]):
            rows = [batch[index] for index in mine]
            figures = worker.figures(rows, worker.objective.constants(batch)[mine], plan)
            totals = [np.sum(totals + figures, axis=0).tolist()]
            weight += sum(map(worker.objective.weight, rows))
            tokens += sum(row.targets for row in rows)
    return [totals, weight, tokens, time.perf_counter() - started]


def conclude(kind: type[Score], done: int, shares: Sequence[list[Any]]) -> Score:
    """The means over all ranks' rows."""
    totals, weights, tokens, seconds = zip(*shares, strict=True)
    found = means([line for lines in totals for line in lines], sum(weights))
    peak_bytes = meter.read().peak_bytes
    return kind(done, tokens=sum(tokens), seconds=max(seconds), peak_bytes=peak_bytes, **found)
