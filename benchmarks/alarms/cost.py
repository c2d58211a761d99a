"""The share of the time that watching memory takes, in the function-calling example."""

import resource
import statistics
import time

import numpy as np

from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step, shipped_config, train_for_events
from mlxtune.config import load_config
from mlxtune.device import meter
from mlxtune.leaks.detector import AUDIT_EVERY
from mlxtune.plan.guard import Guard
from mlxtune.session.preview import preview
from tests.runs import of_kind

EXAMPLE = "function-calling.yaml"


class Stopwatch:
    """Adds up the time in the functions that it wraps. A call within another counts once."""

    def __init__(self):
        self.seconds = 0.0
        self._depth = 0

    def wrap(self, owner, name):
        function = getattr(owner, name)

        def timed(*arguments, **options):
            started = time.perf_counter()
            self._depth += 1
            result = function(*arguments, **options)
            self._depth -= 1
            if self._depth == 0:
                self.seconds += time.perf_counter() - started
            return result

        setattr(owner, name, timed)


def measure(scratch, budget):
    """Return two shares of the time, and the number of plans.

    The first is in the readings and the guard. The second is the kernel's, for faulting in the
    pages that audits give back.
    """
    stopwatch = Stopwatch()
    stopwatch.wrap(meter, "read")
    stopwatch.wrap(meter, "active_bytes")
    stopwatch.wrap(Guard, "observe")
    stopwatch.wrap(Guard, "make_room")
    totals = []

    def note_totals(_step):
        in_kernel = resource.getrusage(resource.RUSAGE_SELF).ru_stime
        totals.append((time.perf_counter(), stopwatch.seconds, in_kernel))

    config = shipped_config(EXAMPLE) | {
        "adapter_path": str(scratch),
        "iters": 1 + 4 * AUDIT_EVERY,
        "val_batches": 0,
        "memory_budget": budget,
    }
    events = train_for_events(config, [on_step(note_totals)])
    seconds, watching, kernel = np.diff(totals, axis=0).T  # From the second iteration on.
    # An audited iteration and its successor pay the kernel for the audit.
    unaudited = [spent for iteration, spent in enumerate(kernel, 2) if iteration % AUDIT_EVERY > 1]
    faulting = max(0, sum(kernel) - statistics.mean(unaudited) * len(kernel))
    return sum(watching) / sum(seconds), faulting / sum(seconds), len(of_kind(events, "plan"))


def tightest_budget(_scratch):
    """Return 2% more than the example's fastest plan needs with the least buffer cache."""
    config = load_config(shipped_config(EXAMPLE) | {"clear_cache_threshold": "8MiB"})
    return int(1.02 * preview(config).process_bytes)


def main(_scratch):
    budgets = {"with room to spare": None, "near the budget": in_own_process(tightest_budget)}
    for name, budget in budgets.items():
        watching, faulting, plans = in_own_process(measure, budget)
        targets.figure(f"{name}: share of the time in readings and the guard", watching)
        targets.figure(f"{name}: share of the time in extra page faults", faulting)
        targets.at_most(f"{name}: watching, as a share of the time", watching + faulting, 0.01)
        targets.at_most(f"{name}: plans", plans, 1)
