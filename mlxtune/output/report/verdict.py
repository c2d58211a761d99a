"""What a run's owner wants to know first, in plain words."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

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
    """The top of a run's page."""

    is_healthy: bool
    headline: str
    findings: list[str]


class Replay(NamedTuple):
    """A run's losses, judged as the run judged them.

    `validations` are those that compare with the last one. `last_notice` is the last thing that
    the run said of diverging or recovering.
    """

    divergence: Divergence
    validations: list[Record]
    last_notice: str


def judge(history: History) -> Verdict:
    """Sum up a run: its gravest problem as the headline, and all findings."""
    replayed = replay(history)
    alarms = history.standing_alarms()
    leaks = [alarm for alarm in alarms if alarm["cause"] != "system"]
    status = _status(history)

    findings = [
        *_divergence(replayed),
        *_learning(history, replayed),
        *_rewards(history),
        *_skips(history.of("skip")),
        *_progress(history, status),
        *_alarms(leaks),
        *_alarms([alarm for alarm in alarms if alarm["cause"] == "system"]),
        *_memory(history, has_leaked=bool(leaks)),
    ]
    if all_clears := history.of("all_clear"):
        findings.append(_at_its_iteration(all_clears[-1]))
    if history.damaged:
        findings.append(f"Damaged lines are left out: {format_list(history.damaged)}.")

    problems = list(_problems(history, replayed, leaks, status))
    if problems:
        headline = problems[0]
    elif not history.done:
        headline = "No iteration has finished yet."
    elif status.get("event") == "end":
        headline = "Healthy."
    else:
        headline = "Healthy so far."
    return Verdict(is_healthy=not problems, headline=headline, findings=findings)


def replay(history: History) -> Replay:
    """Follow the losses as the run did."""
    divergence = Divergence()
    validations: list[Record] = []
    last_notice = ""
    start: Record = {}
    for record in heapq.merge(_step_records(history), history.others, key=itemgetter("iter")):
        notice = None
        if record["event"] == "step":
            notice = divergence.note_step(record["iter"], record["loss"], record["tokens"])
        elif record["event"] == "validation":
            notice = divergence.note_validation(record["iter"], record["loss"])
            validations.append(record)
        elif record["event"] == "start":
            if _has_changed("objective_settings", start, record):
                divergence = Divergence()
                validations, last_notice = [], ""
            elif _has_changed("validation_set", start, record):
                divergence.forget_validations()
                validations, last_notice = [], ""
            divergence.is_of_rewards = history.is_of_rewards
            start = record
        if notice and notice != divergence.overfitting:
            last_notice = notice
    if history.uses_last_adapter:
        divergence.overfitting = None
    return Replay(divergence, validations, last_notice)


def _step_records(history: History) -> Iterator[Record]:
    steps = history.steps
    for iteration, loss, tokens in zip(steps["iter"], steps["loss"], steps["tokens"], strict=True):
        yield {"event": "step", "iter": int(iteration), "loss": loss, "tokens": tokens}


def _has_changed(field: str, earlier: Record, later: Record) -> bool:
    return earlier.get(field) is not None and earlier[field] != later.get(field)


def _status(history: History) -> Record:
    """Return the last event that started, stopped or ended the run, or an empty record."""
    for record in reversed(history.others):
        if record["event"] in ("start", "stop", "end"):
            return record
    return {}


def _problems(
    history: History, replayed: Replay, leaks: list[Record], status: Record
) -> Iterator[str]:
    """Yield a headline for each thing that is wrong, the gravest first."""
    if replayed.divergence.findings:
        yield "The run diverged."
    if leaks:
        yield f"{_GROWTH.get(str(leaks[-1]['cause']), 'Memory grew')}."
    if status.get("event") == "stop" and not status.get("interrupted"):
        yield "The run stopped with an error."
    if history.of("skip"):
        yield "Some updates had no finite gradient."
    if replayed.divergence.overfitting:
        yield "The model is overfitting."
    losses = [validation["loss"] for validation in replayed.validations]
    if losses and losses[-1] > losses[0] + _WORSE * abs(losses[0]):
        change = "reward is lower" if history.is_of_rewards else "loss is higher"
        yield f"The validation {change} than at the start."


def _divergence(replayed: Replay) -> Iterator[str]:
    if replayed.divergence.findings:
        yield from replayed.divergence.findings
    elif replayed.divergence.overfitting:
        yield replayed.divergence.overfitting
    elif replayed.last_notice:
        yield replayed.last_notice


def _at_its_iteration(record: Record) -> str:
    return f"Iteration {record['iter']:,}: {record['message']}"


def _alarms(alarms: list[Record]) -> Iterator[str]:
    for alarm in alarms[:_ALARMS_SHOWN]:
        yield _at_its_iteration(alarm)
    if more := alarms[_ALARMS_SHOWN:]:
        yield f"{len(more):,} more such alarms are in metrics.jsonl."


def _progress(history: History, status: Record) -> Iterator[str]:
    starts = history.of("start")
    done = history.done
    total = f" of {starts[-1]['iters']:,.0f}" if starts else ""
    time = f", which took {duration(history.seconds)}" if done else ""
    if status.get("event") == "end":
        yield f"It finished after {done:,}{total} iterations{time}."
    elif status.get("event") == "stop":
        yield f"It stopped after {done:,}{total} iterations. {status['reason']}"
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


def _memory(history: History, has_leaked: bool) -> Iterator[str]:
    steps = history.steps
    if not np.isfinite(steps["peak_bytes"]).any():
        return
    at = np.nanargmax(steps["peak_bytes"])
    sentences = [] if has_leaked else ["No memory leak was found."]
    sentences.append(
        f"MLX peaked at {size(steps['peak_bytes'][at])} in iteration {steps['iter'][at]:,.0f},"
        f" whose longest row had {steps['seq_len'][at]:,.0f} tokens."
    )
    if plans := history.of("plan"):
        sentences.append(f"The budget was {size(plans[-1]['budget_bytes'])}.")
    yield " ".join(sentences)


def _learning(history: History, replayed: Replay) -> Iterator[str]:
    """Yield how validation went, and the test's result."""
    validations = replayed.validations
    measure, shown = replayed.divergence.measure, replayed.divergence.shown
    losses = np.array([validation["loss"] for validation in validations], float)
    if len(losses) > 1 and np.isfinite(losses).any():
        if len(validations) < len(history.of("validation")):
            yield (
                "The validation set or the objective changed at iteration"
                f" {validations[0]['iter']:,}, so earlier losses are left out of what follows."
            )
        first, last = losses[0], losses[-1]
        yield f"The validation {measure} went from {shown(first):.3f} to {shown(last):.3f}."
        best = int(np.nanargmin(losses))
        if best == 0:
            yield "It never improved. Look at mlxtune data, and try another learning_rate."
        elif losses[best] < last - 0.01 * abs(last) and not history.uses_last_adapter:
            extreme = "highest" if replayed.divergence.is_of_rewards else "lowest"
            yield (
                f"It was {extreme} at iteration {validations[best]['iter']:,}, at"
                f" {shown(losses[best]):.3f}. The run's folder has the last adapter, so use the"
                " one in its folder best."
            )
    if tests := history.of("test"):
        yield f"The test {measure} is {shown(tests[-1]['loss']):.3f}."


def _rewards(history: History) -> Iterator[str]:
    """Yield how the reward of the sampled completions went."""
    rewards = _by_step(history, "reward")
    if not history.is_of_rewards or len(rewards) < 2:
        return
    steps = min(_RECENT_STEPS, math.ceil(len(rewards) / 10))
    first, last = np.mean(rewards[:steps]), np.mean(rewards[-steps:])
    yield f"The reward of sampled completions went from {first:.3f} to {last:.3f}."
    shares = _by_step(history, "equal_share")[-_RECENT_STEPS:]
    equal_share = np.mean(shares) if shares else 0
    if equal_share > 0.5:
        yield (
            f"Lately, all completions got equal rewards for {equal_share:.0%} of the prompts. Those"
            " teach nothing, because they are learned already or too hard."
        )


def _by_step(history: History, metric: str) -> list[float]:
    return [value for _, value in history.metrics.get(metric, {}).get("step", [])]
