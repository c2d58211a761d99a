"""Score a validation or test set, as leanly as training runs."""

import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxtune import events
from mlxtune.data.order import Evaluation
from mlxtune.plan.guard import Guard
from mlxtune.session.batch_source import Batches
from mlxtune.session.loss_runner import LossRunner, Metrics, means


def evaluate(
    kind: type[events.Validation],
    done: int,
    rows: Evaluation,
    batches: Batches,
    policy: LossRunner,
    guard: Guard,
    gather: Callable[[Any], list[Any]],
) -> events.Validation:
    """Each rank scores its share of every batch, and all get the means over all rows."""
    started, sums, figures = time.perf_counter(), list[Metrics](), dict[str, float]()
    count, tokens, peak_bytes = 0.0, 0, 0
    for batch in batches.held_out(rows):
        if own := [batch.rows[index] for index in batches.share(batch.rows)]:
            for attempt in guard.attempts():
                with attempt as plan:
                    found = policy.evaluate(own, plan)
            sums = [means(sums + found, 1)]
            peak_bytes = max(peak_bytes, mx.get_peak_memory())
        count += sum(map(policy.objective.count, batch.rows))
        tokens += batch.tokens
        figures, peak_bytes = figures | batch.figures, max(peak_bytes, batch.peak_bytes)
    all_sums, seconds = zip(*gather([sums, time.perf_counter() - started]), strict=True)
    figures = means([total for own in all_sums for total in own], count or 1) | figures
    return kind(done, figures.pop("loss"), tokens, max(seconds), peak_bytes, metrics=figures)
