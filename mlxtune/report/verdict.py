"""What a run's owner wants to know first, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlxtune.report.history import History, Record
from mlxtune.text import duration, size

_GROWTH = {
    "arrays": "MLX's live memory grew",
    "buffers": "The number of MLX's buffers grew",
    "host": "The process grew, apart from MLX's memory",
}
_ALARMS_SHOWN = 5


@dataclass(frozen=True)
class Verdict:
    is_healthy: bool
    headline: str
    findings: list[str]


def judge(history: History) -> Verdict:
    alarms, skips = history.standing_alarms(), history.of("skip")
    leaks = [alarm for alarm in alarms if alarm["cause"] != "system"]
    turns = (e for e in reversed(history.others) if e["event"] in ("start", "stop", "end"))
    last: Record = next(turns, {})
    failed = last.get("event") == "stop" and not last.get("interrupted")
    if leaks:
        headline = f"{_GROWTH.get(str(leaks[-1]['cause']), 'Memory grew')}."
    elif failed:
        headline = "The run stopped with an error."
    elif skips:
        headline = "Some updates had no finite gradient."
    elif not history.done:
        headline = "No iteration has finished yet."
    else:
        headline = "Healthy." if last.get("event") == "end" else "Healthy so far."
    findings = [
        *_alarms(leaks),
        *_progress(history, last),
        *_skips(skips),
        *_alarms([alarm for alarm in alarms if alarm["cause"] == "system"]),
        *_memory(history, bool(leaks)),
        *(f"Iteration {e['iter']:,}: {e['message']}" for e in history.of("all_clear")[-1:]),
        *_learning(history),
    ]
    return Verdict(not (leaks or failed or skips), headline, findings)


def _alarms(alarms: list[Record]) -> Iterator[str]:
    for alarm in alarms[:_ALARMS_SHOWN]:
        yield f"Iteration {alarm['iter']:,}: {alarm['message']}"
    if more := alarms[_ALARMS_SHOWN:]:
        yield f"{len(more):,} more such alarms are in metrics.jsonl."


def _progress(history: History, last: Record) -> Iterator[str]:
    starts, done = history.of("start"), history.done
    total = f" of {starts[-1]['iters']:,.0f}" if starts else ""
    time = f", which took {duration(float(np.nansum(history.steps['seconds'])))}" * bool(done)
    if last.get("event") == "end":
        yield f"It finished after {done:,}{total} iterations{time}."
    elif last.get("event") == "stop":
        yield f"It stopped after {done:,}{total} iterations. {last['reason']}"
        yield "--resume continues it."
    else:
        yield f"It has done {done:,}{total} iterations{time}."
        yield "If it is no longer running, --resume continues it."


def _skips(skips: list[Record]) -> Iterator[str]:
    if skips:
        yield (
            f"Skipped updates: {len(skips):,}, the first at iteration {skips[0]['iter']:,}. None"
            " reached the weights. Look at the rows that metrics.jsonl names, lower learning_rate,"
            " or set max_grad_norm."
        )


def _memory(history: History, grew: bool) -> Iterator[str]:
    steps, plans = history.steps, history.of("plan")
    if np.isfinite(steps["peak_bytes"]).any():
        at = np.nanargmax(steps["peak_bytes"])
        budget = f" The budget was {size(plans[-1]['budget_bytes'])}." if plans else ""
        yield "No memory leak was found. " * (not grew) + (
            f"MLX peaked at {size(steps['peak_bytes'][at])} in iteration {steps['iter'][at]:,.0f},"
            f" whose longest row had {steps['seq_len'][at]:,.0f} tokens.{budget}"
        )


def _learning(history: History) -> Iterator[str]:
    losses, iters = history.column("validation", "loss"), history.column("validation", "iter")
    if len(losses) > 1 and np.isfinite(losses).any():
        best = np.nanargmin(losses)
        yield f"The validation loss went from {losses[0]:.3f} to {losses[-1]:.3f}."
        if not best:
            yield "It never improved. Look at mlxtune data, and try another learning_rate."
        elif losses[best] < 0.99 * losses[-1]:
            yield (
                f"It was lowest at iteration {iters[best]:,.0f}, at {losses[best]:.3f}. That"
                " adapter is in the folder best."
            )
    for test in history.of("test")[-1:]:
        yield f"The test loss is {test['loss']:.3f}."
