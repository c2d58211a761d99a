"""Score a set of rows, as leanly as training runs."""

import time
from collections.abc import Sequence
from typing import TypeVar

import mlx.core as mx

from mlxtune.data.rows import Row
from mlxtune.engine import Batch, Engine
from mlxtune.events import Validation
from mlxtune.memory import meter

Score = TypeVar("Score", bound=Validation)


def pad(rows: Sequence[Row]) -> Batch:
    return Batch.pad([row.tokens for row in rows], [row.weights for row in rows])


def evaluate(
    kind: type[Score], done: int, engine: Engine, batches: list[list[Row]], tile_tokens: int
) -> Score:
    """The mean loss over all trained tokens of `batches`, with dropout off."""
    started = time.perf_counter()
    mx.reset_peak_memory()
    engine.model.eval()
    try:
        total = sum(float(engine.score(pad(rows), tile_tokens).sum()) for rows in batches)
    finally:
        engine.model.train()
    rows = [row for batch in batches for row in batch]
    return kind(
        iter=done,
        loss=-total / sum(row.weight for row in rows),
        tokens=sum(row.targets for row in rows),
        seconds=time.perf_counter() - started,
        peak_bytes=meter.read().peak_bytes,
    )
