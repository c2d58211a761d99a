"""Turn growth into an alarm: its cause, its phase, its holder, the time left, and what to do."""

from collections.abc import Mapping
from dataclasses import replace

from mlxtune.device import limits
from mlxtune.events import Alarm, AllClear
from mlxtune.leaks.trend import Growth
from mlxtune.text import size

_SMALL_BYTES = 1024  # Growth below this is a count of buffers more than it is memory.
_SCALAR_BYTES = 4

_WHAT = {
    "arrays": "Live MLX memory",
    "buffers": "The number of live MLX buffers",
    "host": "The process, apart from MLX's memory,",
}
_SUSPECTS = {
    "arrays": "Something keeps arrays: a list of them, a slice that pins its parent, or a graph"
    " that is never evaluated.",
    "buffers": "Something keeps small arrays: a list of losses, a running sum that is never"
    " evaluated, or a compiled function that sees ever new shapes.",
    "host": "Something keeps Python or NumPy objects: a loader, a tokenizer or a logger.",
}
_REMEDIES = {
    "arrays": "Keep Python numbers (`.item()`), or `mx.contiguous` of a slice.",
    "buffers": "Use `.item()` or `mx.eval`, and pad to a few shapes.",
    "host": "Keep less of it, or write it to a file.",
}
_WHERE = {
    "data": " while rows are loaded",
    "sampling": " in sampling or in a reward function",
    "step": " in the forward and backward pass",
    "optimizer": " in the optimizer",
    "validation": " during validation",
    "save": " while saving",
    "callback": " in a callback",
}


def diagnose(
    iteration: int, growth: Growth, on_host: bool, spare_bytes: int, holder: str | None
) -> Alarm:
    rate = growth.bytes_per_iter
    cause = "host" if on_host else "buffers" if rate < _SMALL_BYTES else "arrays"
    left, end = int(max(0, spare_bytes) / rate), "the budget"
    if cause == "buffers" and (buffers := limits.buffer_limit()):
        soonest = int(buffers * _SCALAR_BYTES / rate) - (iteration - growth.since_iter)
        if soonest < left:
            left, end = max(0, soonest), f"Metal's limit of {buffers:,} buffers"
    phase = _phase(growth.by_phase, rate)
    alarm = Alarm(iteration, cause, rate, left, growth.since_iter, phase, "", holder=holder)
    return replace(alarm, message=explain(alarm, f" That leaves {left:,} iterations before {end}."))


def explain(alarm: Alarm, outlook: str = "") -> str:
    why = f"It is held by {alarm.holder}." if alarm.holder else _SUSPECTS[alarm.cause]
    return (
        f"{_WHAT[alarm.cause]} grows by {size(alarm.bytes_per_iter)} an iteration"
        f"{_where(alarm.phase)}, since about iteration {alarm.since_iter:,}.{outlook} {why}"
        f" {_REMEDIES[alarm.cause]}"
    )


def explain_rise(
    on_host: bool, risen_bytes: int, by_phase: Mapping[str, float], holder: str | None
) -> str:
    """For memory that was taken in too few steps to have a rate."""
    return (
        f"{_WHAT['host' if on_host else 'arrays']} has risen by {size(risen_bytes)}"
        f"{_where(_phase(by_phase, risen_bytes))}." + f" It is held by {holder}." * bool(holder)
    )


def withdraw(iteration: int, alarm: Alarm) -> AllClear:
    message = f"{_WHAT[alarm.cause]} has stopped growing, so the alarm of iteration {alarm.iter:,}"
    return AllClear(iteration, alarm.cause, f"{message} no longer applies.")


def _where(phase: str | None) -> str:
    return _WHERE.get(phase, f" in {phase}") if phase else ""


def _phase(by_phase: Mapping[str, float], growth: float) -> str | None:
    """The phase that explains at least half of the growth, and not far more than all of it."""
    shares = dict(by_phase)
    if "step" in shares and "optimizer" in shares:
        # The step makes gradients and the optimizer frees them, so only their sum is growth.
        lower, higher = sorted(("step", "optimizer"), key=shares.__getitem__)
        shares[higher] += shares.pop(lower)
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and growth / 2 <= shares[best] <= 4 * growth else None
