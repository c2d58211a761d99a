"""Score held-out rows, as leanly as training runs."""

import time
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxtune import events
from mlxtune.data.order import EvaluationBatches
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.rl.rollouts import batch_source_for
from mlxtune.session.batch_source import BatchSource
from mlxtune.session.loss_runner import Metrics, means
from mlxtune.session.progress import Progress
from mlxtune.session.session import Session


@dataclass(frozen=True)
class RowLosses:
    """Each row's loss and metrics, by name in `sums`, and what it adds to their denominator."""

    origins: list[str]
    sums: dict[str, np.ndarray]
    counts: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.sums["loss"].sum() / self.counts.sum())


def mean_loss(
    kind: type[events.Validation], done: int, rows: EvaluationBatches, source: BatchSource
) -> events.Validation:
    """Score a set. Each rank takes a share of every batch, and all get the means of all rows."""
    session = source.session
    started = time.perf_counter()
    own_sums: list[Metrics] = []  # It has one entry once this rank has scored a row.
    figures: dict[str, float] = {}
    count = 0.0
    tokens = 0
    peak_bytes = 0
    for batch in source.held_out(rows):
        own_rows = [batch.rows[index] for index in source.share(batch.rows)]
        if own_rows:
            own_sums = [means(own_sums + session.evaluate(own_rows), count=1)]
            peak_bytes = max(peak_bytes, mx.get_peak_memory())
        count += sum(map(session.objective.count, batch.rows))
        tokens += batch.tokens
        figures |= batch.figures
        peak_bytes = max(peak_bytes, batch.peak_bytes)

    by_rank = session.gather({"sums": own_sums, "seconds": time.perf_counter() - started})
    all_sums = [sums for rank in by_rank for sums in rank["sums"]]
    seconds = max(rank["seconds"] for rank in by_rank)
    figures = means(all_sums, count or 1) | figures
    loss = figures.pop("loss")
    return kind(done, loss, tokens, seconds, peak_bytes, metrics=figures)


def row_losses(session: Session, title: str) -> RowLosses:
    """Score each of the session's test rows. They come in the order in which they were drawn."""
    test = session.data.test
    source = batch_source_for(session, Progress())
    origins: list[str] = []
    counts: list[float] = []
    metrics: list[Metrics] = []
    with ProgressBar(title, "rows", len(test.places)) as bar:
        for batch in source.held_out(test):
            metrics += session.evaluate(batch.rows)
            origins += (row.origin for row in batch.rows)
            counts += map(session.objective.count, batch.rows)
            bar.update(len(origins))

    # The rows ran in the order of `places`.
    position = {(id(rows), index): n for n, (rows, index) in enumerate(test.places)}
    order = [position[id(rows), index] for rows, index in test.drawn]
    sums = {name: np.array([metrics[n][name] for n in order]) for name in metrics[0]}
    return RowLosses([origins[n] for n in order], sums, np.array(counts)[order])
