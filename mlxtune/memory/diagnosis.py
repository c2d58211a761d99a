"""Turn growth into an alarm: its cause, its phase, the time that is left, and what to do."""

from dataclasses import replace

from mlxtune.events import Alarm
from mlxtune.memory import limits
from mlxtune.memory.growth import Growth
from mlxtune.text import size

_SMALL_BYTES = 1024  # Growth below this is a count of buffers more than it is memory.
_SCALAR_BYTES = 4

_WHAT = {
    "arrays": "Live MLX memory",
    "buffers": "The number of live MLX buffers",
    "host": "The process, apart from MLX's memory,",
}
_WHY = {
    "arrays": "Something keeps arrays: a list of them, a slice that pins its parent, or a graph"
    " that is never evaluated. Keep Python numbers (`.item()`), or `mx.contiguous` of a slice.",
    "buffers": "Something keeps small arrays: a list of losses, a running sum that is never"
    " evaluated, or a compiled function that sees ever new shapes. Use `.item()` or `mx.eval`,"
    " and pad to a few shapes.",
    "host": "Something keeps Python or NumPy objects: a loader, a tokenizer or a logger."
    " `tracemalloc` shows which.",
}
_WHERE = {
    "data": " while rows are loaded",
    "step": " in the forward and backward pass",
    "optimizer": " in the optimizer",
    "validation": " during validation",
    "save": " while saving",
    "callback": " in a callback",
}


def diagnose(iteration: int, growth: Growth, on_host: bool, spare_bytes: int) -> Alarm:
    rate = growth.bytes_per_iter
    cause = "host" if on_host else "buffers" if rate < _SMALL_BYTES else "arrays"
    left, end = int(max(0, spare_bytes) / rate), "the budget"
    if cause == "buffers" and (buffers := limits.buffer_limit()):
        soonest = int(buffers * _SCALAR_BYTES / rate) - (iteration - growth.since_iter)
        if soonest < left:
            left, end = max(0, soonest), f"Metal's limit of {buffers:,} buffers"
    alarm = Alarm(iteration, cause, rate, left, growth.since_iter, _phase(growth), "")
    return replace(alarm, message=explain(alarm, f" That leaves {left:,} iterations before {end}."))


def explain(alarm: Alarm, outlook: str = "") -> str:
    where = _WHERE.get(alarm.phase, f" in {alarm.phase}") if alarm.phase else ""
    return (
        f"{_WHAT[alarm.cause]} grows by {size(alarm.bytes_per_iter)} an iteration{where}, since"
        f" about iteration {alarm.since_iter:,}.{outlook} {_WHY[alarm.cause]}"
    )


def _phase(growth: Growth) -> str | None:
    """The phase that explains at least half of the growth."""
    rates = dict(growth.by_phase)
    if "step" in rates and "optimizer" in rates:
        # The step makes gradients and the optimizer frees them, so only their sum is growth.
        lower, higher = sorted(("step", "optimizer"), key=rates.__getitem__)
        rates[higher] += rates.pop(lower)
    best = max(rates, key=rates.__getitem__, default=None)
    return best if best and rates[best] >= growth.bytes_per_iter / 2 else None
