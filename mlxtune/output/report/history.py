"""A run's metrics, read into columns."""

import json
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import events
from mlxtune.config.objectives import METHODS
from mlxtune.errors import InputError, format_list
from mlxtune.output import metrics
from mlxtune.text import count

log = logging.getLogger(__name__)

Record = dict[str, Any]

_STEP_COLUMNS = (
    *("iter", "loss", "learning_rate", "grad_norm", "tokens", "seq_len", "seconds"),
    *("peak_bytes", "active_bytes", "cache_bytes", "process_bytes"),
)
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
        path, steps, others, damaged = folder / metrics.FILE, [], [], []
        series: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    if not (record := _parse(line, f"{path}:{number}")):
                        if line.strip() and line.endswith("\n"):  # A last one may be in progress.
                            damaged.append(f"{path}:{number}")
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
            log.warning("The report leaves out %s (%s).", lines, format_list(damaged))
        table = np.array(steps, float).reshape(-1, len(_STEP_COLUMNS))
        table[~np.isfinite(table)] = np.nan
        return cls(dict(zip(_STEP_COLUMNS, table.T, strict=True)), others, series, tuple(damaged))

    @property
    def done(self) -> int:
        return int(self.steps["iter"].max(initial=0))

    @property
    def is_of_rewards(self) -> bool:
        methods = (METHODS.get(str(start.get("objective"))) for start in self.of("start"))
        return any(method and method.has_rewards for method in methods)

    def of(self, kind: str) -> list[Record]:
        return [record for record in self.others if record["event"] == kind]

    def standing_alarms(self) -> list[Record]:
        """Those that were not withdrawn."""
        standing: list[Record] = []
        for record in self.others:
            if record["event"] == "alarm":
                standing.append(record)
            elif record["event"] == "all_clear":
                standing = [alarm for alarm in standing if _subject(alarm) != _subject(record)]
        return standing

    def column(self, kind: str, name: str) -> np.ndarray:
        return np.array([record[name] for record in self.of(kind)], float)


def _subject(record: Record) -> tuple[object, object]:
    return "arrays" if record["cause"] == "buffers" else record["cause"], record.get("rank") or 0


def _parse(line: str, place: str) -> Record | None:
    """None for a line that is no event."""
    try:
        record = defaultdict(lambda: None, json.loads(line))
        kind, iteration = str(record["event"]), int(record["iter"])
        newer = (record["format_version"] or 0) > events.FORMAT_VERSION
        found: Record = {name: _number(record[name]) for name in _NUMBERS.get(kind, ())}
        found |= {name: str(record[name] or "") for name in _TEXTS.get(kind, ())}
        own = {name: record[name] for name in events.METRICS_WITH_FIELDS} | (
            record["metrics"] or {}
        )
        found["metrics"] = {name: float(value) for name, value in own.items() if value is not None}
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    if newer:
        raise InputError(f"{place}: this run was written by a newer mlxtune. Upgrade to read it.")
    return {**record, **found, "event": kind, "iter": iteration}


def _number(value: Any) -> float:
    return np.nan if value is None else float(value)
