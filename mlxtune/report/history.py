"""A run's metrics, read into columns."""

import json
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import events, metrics
from mlxtune.errors import InputError, some
from mlxtune.text import count

log = logging.getLogger(__name__)

Record = dict[str, Any]

_STEP_COLUMNS = (
    *("iter", "loss", "learning_rate", "tokens", "seq_len", "seconds"),
    *("peak_bytes", "active_bytes", "cache_bytes", "process_bytes"),
    *("reward_margin", "reward_accuracy"),
)
_TEXTS = {
    "start": ("model",),
    "alarm": ("cause", "message"),
    "all_clear": ("cause", "message"),
    "stop": ("reason",),
}
_NUMBERS = {
    "start": ("iters", "trainable_parameters"),
    "plan": ("budget_bytes", "peak_bytes"),
    "validation": ("loss", "reward_margin", "reward_accuracy"),
    "test": ("loss",),
}


@dataclass(frozen=True)
class History:
    """`steps` has a column for each field. A number that is missing or not finite is NaN.

    `damaged` has the place of each line that is no event, and so was left out.
    """

    steps: dict[str, np.ndarray]
    others: list[Record]
    damaged: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> "History":
        path, steps, others, damaged = folder / metrics.FILE, [], [], []
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    match _parse(line, f"{path}:{number}"):
                        case list() as step:
                            steps.append(step)
                        case dict() as other:
                            others.append(other)
                        case None if line.strip() and line.endswith("\n"):
                            damaged.append(f"{path}:{number}")  # A last line may be in progress.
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
            log.warning("The report leaves out %s (%s).", lines, some(damaged))
        table = np.array(steps, float).reshape(-1, len(_STEP_COLUMNS))
        table[~np.isfinite(table)] = np.nan
        return cls(dict(zip(_STEP_COLUMNS, table.T, strict=True)), others, tuple(damaged))

    @property
    def done(self) -> int:
        return int(self.steps["iter"].max(initial=0))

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


def _parse(line: str, place: str) -> list[float] | Record | None:
    """A step's columns or another event. None for a line that is neither."""
    try:
        record = defaultdict(lambda: None, json.loads(line))
        kind, iteration = str(record["event"]), int(record["iter"])
        newer = (record["format_version"] or 0) > events.FORMAT_VERSION
        if kind == "step":
            return [_number(record[name]) for name in _STEP_COLUMNS]
        found: Record = {name: _number(record[name]) for name in _NUMBERS.get(kind, ())}
        found |= {name: record[name] or "" for name in _TEXTS.get(kind, ())}
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    if newer:
        raise InputError(f"{place}: this run was written by a newer mlxtune. Upgrade to read it.")
    return {**record, **found, "event": kind, "iter": iteration}


def _number(value: Any) -> float:
    return np.nan if value is None else float(value)
