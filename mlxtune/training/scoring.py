"""Score held-out rows, as leanly as training runs."""

import time
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxtune import events
from mlxtune.data.order import Evaluation
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.rl.rollouts import batch_source_for
from mlxtune.session.batch_source import BatchSource
from mlxtune.session.loss_runner import Metrics, means
from mlxtune.session.progress import Progress
from mlxtune.session.session import Session


@dataclass(frozen=True)
class RowLosses:
    """For each row: its share of the objective's `sums`, by name, and of their denominator."""

    origins: list[str]
    sums: dict[str, np.ndarray]
    counts: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.sums["loss"].sum() / self.counts.sum())


def mean_loss(
    kind: type[events.Validation], done: int, rows: Evaluation, source: BatchSource
) -> events.Validation:
    """Score a set. Each rank takes a share of every batch, and all get the means of all rows."""
    session, started = source.session, time.perf_counter()
    sums: list[Metrics] = []
    figures: dict[str, float] = {}
    count, tokens, peak_bytes = 0.0, 0, 0
    for batch in source.held_out(rows):
        if own := [batch.rows[index] for index in source.share(batch.rows)]:
            sums = [means(sums + session.evaluate(own), 1)]
            peak_bytes = max(peak_bytes, mx.get_peak_memory())
        count += sum(map(session.objective.count, batch.rows))
        tokens += batch.tokens
        figures |= batch.figures
        peak_bytes = max(peak_bytes, batch.peak_bytes)
    all_sums, seconds = zip(*session.gather([sums, time.perf_counter() - started]), strict=True)
    figures = means([total for own in all_sums for total in own], count or 1) | figures
    return kind(done, figures.pop("loss"), tokens, max(seconds), peak_bytes, metrics=figures)


def row_losses(session: Session, title: str) -> RowLosses:
    """Score each of the session's test rows. They come in the order in which they were drawn."""
    test, source = session.data.test, batch_source_for(session, Progress(), rewards=None)
    origins, counts, metrics = list[str](), list[float](), list[Metrics]()
    with ProgressBar(title, "rows", len(test.places)) as bar:
        for batch in source.held_out(test):
            metrics += session.evaluate(batch.rows)
            origins += (row.origin for row in batch.rows)
            counts += map(session.objective.count, batch.rows)
            bar.update(len(origins))
    position = {(id(rows), index): n for n, (rows, index) in enumerate(test.places)}
    order = [position[id(rows), index] for rows, index in test.drawn]
    sums = {name: np.array([metrics[n][name] for n in order]) for name in metrics[0]}
    return RowLosses([origins[n] for n in order], sums, np.array(counts)[order])
