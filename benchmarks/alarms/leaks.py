"""How soon real leaks are named, and whether their cause, holder and rate are right."""

import re

from benchmarks.alarms.tiny_runs import train_for_alarms
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step
from tests import faults


def run_with_fault(scratch, name):
    """Return the alarms, and MLX's live bytes after each iteration."""
    fault = faults.FAULTS[name]
    live_bytes = {}

    def note(step):
        live_bytes[step.iter] = step.active_bytes

    settings = {"iters": fault.start + 250, "steps_per_eval": faults.STEPS_PER_EVAL}
    data = fault.arguments()
    callbacks = [on_step(note), *data.pop("callbacks")]
    return train_for_alarms(scratch, settings, callbacks, **data), live_bytes


def check(name, fault):
    alarms, live_bytes = in_own_process(run_with_fault, name)
    for alarm in alarms:
        targets.note(f"{name}, in {alarm.phase}: {alarm.holder}")
    named = f"{name}: named as {fault.cause}, with its holder"
    if not alarms or alarms[0].cause != fault.cause:
        targets.at_least(named, 0, 1)
        return
    alarm = alarms[0]
    has_holder = bool(re.search(fault.holder, alarm.holder or ""))
    rate = fault.rate or (live_bytes[alarm.iter + 1] - live_bytes[1]) / alarm.iter
    targets.at_least(named, has_holder, 1)
    targets.at_most(f"{name}: delay", alarm.iter - fault.start, fault.within)
    targets.at_most(f"{name}: error of the rate", abs(alarm.bytes_per_iter / rate - 1), 0.2)


def main(_scratch):
    for name, fault in faults.FAULTS.items():
        check(name, fault)
