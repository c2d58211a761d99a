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
    """Make the alarm for growth in MLX's memory or `on_host`, with `spare_bytes` left to use up."""
    rate = growth.bytes_per_iter
    if on_host:
        cause = "host"
    elif rate < _SMALL_BYTES:
        cause = "buffers"
    else:
        cause = "arrays"

    iters_left = int(max(0, spare_bytes) / rate)
    end = "the budget"
    if cause == "buffers" and (buffers := limits.buffer_limit()):
        iters_to_limit = int(buffers * _SCALAR_BYTES / rate) - (iteration - growth.since_iter)
        if iters_to_limit < iters_left:
            iters_left = max(0, iters_to_limit)
            end = f"Metal's limit of {buffers:,} buffers"

    alarm = Alarm(
        iteration,
        cause=cause,
        bytes_per_iter=rate,
        iters_left=iters_left,
        since_iter=growth.since_iter,
        phase=_phase(growth.by_phase, rate),
        message="",
        holder=holder,
    )
    outlook = f" That leaves {iters_left:,} iterations before {end}."
    return replace(alarm, message=explain(alarm, outlook))


def explain(alarm: Alarm, outlook: str = "") -> str:
    """Say what grows, where and how fast, what holds it, and what to do about it."""
    why = f"It is held by {alarm.holder}." if alarm.holder else _SUSPECTS[alarm.cause]
    return (
        f"{_WHAT[alarm.cause]} grows by {size(alarm.bytes_per_iter)} an iteration"
        f"{_where(alarm.phase)}, since about iteration {alarm.since_iter:,}.{outlook} {why}"
        f" {_REMEDIES[alarm.cause]}"
    )


def explain_rise(
    on_host: bool, risen_bytes: int, by_phase: Mapping[str, float], holder: str | None
) -> str:
    """Describe memory that was taken in too few steps to have a rate."""
    what = _WHAT["host" if on_host else "arrays"]
    message = f"{what} has risen by {size(risen_bytes)}{_where(_phase(by_phase, risen_bytes))}."
    if holder:
        message += f" It is held by {holder}."
    return message


def withdraw(iteration: int, alarm: Alarm) -> AllClear:
    """Make the event which says that an alarm's growth has stopped."""
    return AllClear(
        iteration,
        alarm.cause,
        f"{_WHAT[alarm.cause]} has stopped growing, so the alarm of iteration {alarm.iter:,}"
        " no longer applies.",
    )


def _where(phase: str | None) -> str:
    return _WHERE.get(phase, f" in {phase}") if phase else ""


def _phase(by_phase: Mapping[str, float], growth: float) -> str | None:
    """Find the phase that explains at least half of the growth, and not far more than all."""
    shares = dict(by_phase)
    if "step" in shares and "optimizer" in shares:
        # The step makes gradients and the optimizer frees them, so only their sum is growth.
        lower, higher = sorted(("step", "optimizer"), key=lambda name: shares[name])
        shares[higher] += shares.pop(lower)
    largest = max(shares, key=lambda name: shares[name], default=None)
    if largest and growth / 2 <= shares[largest] <= 4 * growth:
        return largest
    return None
