"""Score a validation or test set, as leanly as training runs."""

import time

from mlxtune import events
from mlxtune.data.order import Evaluation
from mlxtune.memory import meter
from mlxtune.memory.guard import Guard
from mlxtune.training.distributed import Ranks
from mlxtune.training.policy import Metrics, Policy, means
from mlxtune.training.signals import Signals


def evaluate(
    kind: type[events.Validation],
    done: int,
    batches: Evaluation,
    policy: Policy,
    guard: Guard,
    ranks: Ranks,
    signals: Signals,
) -> events.Validation:
    """Each rank scores its share of every batch, and all get the means over all rows."""
    objective = policy.objective
    for attempt in guard.attempts():
        with attempt as plan:
            started, sums, count, tokens = time.perf_counter(), list[Metrics](), 0.0, 0
            for batch in map(objective.prepare, batches):
                if rows := [batch[index] for index in ranks.share([row.size for row in batch])]:
                    sums = [means(sums + policy.evaluate(rows, plan), 1)]
                    count += sum(map(objective.count, rows))
                    tokens += sum(row.targets for row in rows)
    with signals.held():
        shares = ranks.gather([sums, count, tokens, time.perf_counter() - started])
    all_sums, counts, all_tokens, seconds = zip(*shares, strict=True)
    found = means([total for own in all_sums for total in own], sum(counts))
    loss, peak_bytes = found.pop("loss"), meter.read().peak_bytes
    return kind(done, loss, sum(all_tokens), max(seconds), peak_bytes, metrics=found)
