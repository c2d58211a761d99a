"""What a run's owner wants to know first, in plain words."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from mlxtune.errors import format_list
from mlxtune.output.divergence import Divergence
from mlxtune.output.report.history import History, Record
from mlxtune.text import duration, size

_GROWTH = {
    "arrays": "MLX's live memory grew",
    "buffers": "The number of MLX's buffers grew",
    "host": "The process grew, apart from MLX's memory",
}
_ALARMS_SHOWN = 5
_WORSE = 0.1  # A last validation loss that is higher than the first by this share is not healthy.
_RECENT_STEPS = 20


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
    divergence, validations, recovery = replay(history)
    losses = [each["loss"] for each in validations] or [0]
    is_worse = losses[-1] > losses[0] + _WORSE * abs(losses[0])
    if divergence.findings:
        headline = "The run diverged."
    elif leaks:
        headline = f"{_GROWTH.get(str(leaks[-1]['cause']), 'Memory grew')}."
    elif failed:
        headline = "The run stopped with an error."
    elif skips:
        headline = "Some updates had no finite gradient."
    elif divergence.overfitting:
        headline = "The model is overfitting."
    elif is_worse:
        change = "reward is lower" if history.is_of_rewards else "loss is higher"
        headline = f"The validation {change} than at the start."
    elif not history.done:
        headline = "No iteration has finished yet."
    else:
        headline = "Healthy." if last.get("event") == "end" else "Healthy so far."
    findings = [
        *(divergence.findings or filter(None, [divergence.overfitting or recovery])),
        *_learning(history, validations, divergence),
        *_rewards(history),
        *_skips(skips),
        *_progress(history, last),
        *_alarms(leaks),
        *_alarms([alarm for alarm in alarms if alarm["cause"] == "system"]),
        *_memory(history, bool(leaks)),
        *(f"Iteration {e['iter']:,}: {e['message']}" for e in history.of("all_clear")[-1:]),
        *[f"Damaged lines are left out: {format_list(history.damaged)}."] * bool(history.damaged),
    ]
    is_healthy = not any(
        [divergence.findings, divergence.overfitting, leaks, failed, skips, is_worse]
    )
    return Verdict(is_healthy, headline, findings)


def replay(history: History) -> tuple[Divergence, list[Record], str]:
    """Follow the losses as the run did.

    Returns the outcome, the validations that compare with the last one, and the last thing
    that the run said of its losses.
    """
    divergence, validations, said = Divergence(), list[Record](), ""
    columns = (history.steps[name] for name in ("iter", "loss", "tokens"))
    steps = (
        {"event": "step", "iter": int(i), "loss": x, "tokens": n}
        for i, x, n in zip(*columns, strict=True)
    )
    start: Record = {}
    for record in heapq.merge(steps, history.others, key=itemgetter("iter")):
        news = None
        if record["event"] == "step":
            news = divergence.note_step(record["iter"], record["loss"], record["tokens"])
        elif record["event"] == "validation":
            news = divergence.note_validation(record["iter"], record["loss"])
            validations.append(record)
        elif record["event"] == "start":
            if start.get("objective_settings") not in (None, record.get("objective_settings")):
                divergence, validations, said = Divergence(), [], ""
            elif start.get("validation_set") not in (None, record.get("validation_set")):
                divergence.forget_validations()
                validations, said = [], ""
            start, divergence.is_of_rewards = record, history.is_of_rewards
        if news and news != divergence.overfitting:
            said = news
    return divergence, validations, said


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


def _learning(history: History, validations: list[Record], judged: Divergence) -> Iterator[str]:
    name, shown = judged.measure, judged.shown
    losses, iters = (np.array([v[key] for v in validations], float) for key in ("loss", "iter"))
    if len(losses) > 1 and np.isfinite(losses).any():
        best = np.nanargmin(losses)
        if len(validations) < len(history.of("validation")):
            yield (
                f"The validation set or the objective changed at iteration {iters[0]:,.0f}, so"
                " earlier losses are left out of what follows."
            )
        yield f"The validation {name} went from {shown(losses[0]):.3f} to {shown(losses[-1]):.3f}."
        if not best:
            yield "It never improved. Look at mlxtune data, and try another learning_rate."
        elif losses[best] < losses[-1] - 0.01 * abs(losses[-1]):
            yield (
                f"It was {'highest' if judged.is_of_rewards else 'lowest'} at iteration"
                f" {iters[best]:,.0f}, at {shown(losses[best]):.3f}. That adapter is in the folder"
                " best."
            )
    for test in history.of("test")[-1:]:
        yield f"The test {name} is {shown(test['loss']):.3f}."


def _rewards(history: History) -> Iterator[str]:
    def series(name: str) -> list[float]:
        return [value for _, value in history.metrics.get(name, {}).get("step", [])]

    if history.is_of_rewards and len(rewards := series("reward")) > 1:
        some = min(_RECENT_STEPS, -(-len(rewards) // 10))
        first, last = np.mean(rewards[:some]), np.mean(rewards[-some:])
        yield f"The reward of sampled completions went from {first:.3f} to {last:.3f}."
        if (equal := np.mean(series("equal_share")[-_RECENT_STEPS:] or 0)) > 0.5:
            yield (
                f"Lately, all completions got equal rewards for {equal:.0%} of the prompts. Those"
                " teach nothing, because they are learned already or too hard."
            )
