"""A run's metrics, read into columns."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import events, notices
from mlxtune.config.objectives import METHODS
from mlxtune.errors import InputError, format_list
from mlxtune.output import metrics
from mlxtune.text import count

Record = dict[str, Any]

_STEP_COLUMNS = (
    "iter",
    "loss",
    "learning_rate",
    "grad_norm",
    "tokens",
    "seq_len",
    "seconds",
    "peak_bytes",
    "active_bytes",
    "cache_bytes",
    "process_bytes",
)
# The fields that the report reads, by the kind of event.
_TEXTS = {
    "start": ("model",),
    "alarm": ("cause", "message"),
    "all_clear": ("cause", "message"),
    "stop": ("reason",),
    "sample": ("prompt", "answer", "expected"),
    "completions": ("row", "prompt", "best", "worst"),
}
_NUMBERS = {
    "step": _STEP_COLUMNS,
    "start": ("iters", "trainable_parameters"),
    "plan": ("budget_bytes", "peak_bytes"),
    "validation": ("loss",),
    "test": ("loss",),
    "completions": ("best_reward", "worst_reward"),
}


@dataclass(frozen=True)
class History:
    """A run's events. `steps` has a column for each field, with NaN for a missing number.

    `metrics` has the iterations and values of each metric, by its name and the kind of event.
    `damaged` has the place of each line that is no event, and so was left out.
    """

    steps: dict[str, np.ndarray]
    others: list[Record]
    metrics: dict[str, dict[str, list[tuple[int, float]]]]
    damaged: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> "History":
        """Read the `metrics.jsonl` of a run's folder."""
        path = folder / metrics.FILE
        steps, others, damaged = [], [], []
        series: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        try:
            for place, record in _records(path):
                if record is None:
                    damaged.append(place)
                    continue
                for name, value in record["metrics"].items():
                    series[name][record["event"]].append((record["iter"], value))
                if record["event"] == "step":
                    steps.append([record[name] for name in _STEP_COLUMNS])
                else:
                    others.append(record)
        except OSError as error:
            raise InputError(
                f"{path}: {error.strerror}. Name the folder of a run, which is its adapter_path."
            ) from None
        if damaged and not steps and not others:
            raise InputError(
                f"{damaged[0]}: neither this line nor any other is an event of a run. Name the"
                " folder of a run, which is its adapter_path."
            )
        if damaged:
            lines = count(len(damaged), "damaged line")
            notices.warn(
                "damaged-metrics", f"The report leaves out {lines} ({format_list(damaged)})."
            )
        table = np.array(steps, float).reshape(-1, len(_STEP_COLUMNS))
        table[~np.isfinite(table)] = np.nan
        columns = dict(zip(_STEP_COLUMNS, table.T, strict=True))
        return cls(columns, others, series, tuple(damaged))

    @property
    def done(self) -> int:
        """How many iterations are done."""
        return int(self.steps["iter"].max(initial=0))

    @property
    def seconds(self) -> float:
        """The time that all steps took."""
        return float(np.nansum(self.steps["seconds"]))

    @property
    def is_of_rewards(self) -> bool:
        """Whether the run is judged by a reward, and not by its loss."""
        methods = (METHODS.get(str(start.get("objective"))) for start in self.of("start"))
        return any(method and method.has_rewards for method in methods)

    @property
    def uses_last_adapter(self) -> bool:
        """Whether the run is meant to go on past its lowest validation loss."""
        starts = self.of("start")
        return bool(starts) and starts[-1].get("preferred_adapter") == "last"

    def of(self, kind: str) -> list[Record]:
        """Return the events of one kind, which cannot be `step`."""
        return [record for record in self.others if record["event"] == kind]

    def standing_alarms(self) -> list[Record]:
        """Return the alarms that were not withdrawn."""
        standing: list[Record] = []
        for record in self.others:
            if record["event"] == "alarm":
                standing.append(record)
            elif record["event"] == "all_clear":
                standing = [alarm for alarm in standing if _subject(alarm) != _subject(record)]
        return standing

    def column(self, kind: str, name: str) -> np.ndarray:
        """Return one field of all events of a kind."""
        return np.array([record[name] for record in self.of(kind)], float)


def _subject(record: Record) -> tuple[object, object]:
    """Return the cause and the rank that an alarm shares with the event that withdraws it."""
    cause = "arrays" if record["cause"] == "buffers" else record["cause"]
    return cause, record.get("rank") or 0


def _records(path: Path) -> Iterator[tuple[str, Record | None]]:
    """Yield the place of each line and its event, or None if the line is damaged."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            place = f"{path}:{number}"
            record = _parse(line, place)
            is_whole = line.strip() and line.endswith("\n")  # The last one may be in progress.
            if record or is_whole:
                yield place, record


def _parse(line: str, place: str) -> Record | None:
    """Return a line's event, with the types that the report needs, or None if it is no event."""
    try:
        record = defaultdict(lambda: None, json.loads(line))
        kind = str(record["event"])
        iteration = int(record["iter"])
        is_newer = (record["format_version"] or 0) > events.FORMAT_VERSION
        typed: Record = {name: _number(record[name]) for name in _NUMBERS.get(kind, ())}
        typed |= {name: str(record[name] or "") for name in _TEXTS.get(kind, ())}
        figures = {name: record[name] for name in events.METRICS_WITH_FIELDS}
        figures = figures | (record["metrics"] or {})
        typed["metrics"] = {
            name: float(value) for name, value in figures.items() if value is not None
        }
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    if is_newer:
        raise InputError(f"{place}: this run was written by a newer mlxtune. Upgrade to read it.")
    return {**record, **typed, "event": kind, "iter": iteration}


def _number(value: Any) -> float:
    return np.nan if value is None else float(value)
