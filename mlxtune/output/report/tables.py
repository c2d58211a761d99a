"""The report's tables, as lines of text. The first cell of a line is its name."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import notices
from mlxtune.output import evaluation, knowledge
from mlxtune.output.report import classes
from mlxtune.output.report.history import History, Record
from mlxtune.output.report.verdict import judge
from mlxtune.places import EVALUATION_FILE, SETTINGS_FILE
from mlxtune.text import duration, size

Lines = list[list[str]]

_MOST_BETWEEN = 12  # Of the samples or completions between the first and the last.
_MOST_ANSWERS = 50
_LONGEST_TEXT = 2000
OF_A_DAMAGED_FILE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
# These settings tell how a run was started, and not what it does.
_OF_THE_COMMAND = {"adapter_path", "resume", "overwrite", "train", "mlxtune_working_directory"}


def samples(history: History) -> Iterator[tuple[Lines, Lines]]:
    """Yield two tables for each prompt: its first and last answer, and some of those between."""
    for first, *later in _samples_by_prompt(history).values():
        lines = [["Prompt", _tail(first["prompt"])], _answer(first)]
        if later:
            lines.append(_answer(later[-1]))
        if first["expected"]:
            lines.append(["Expected", _head(first["expected"])])
        stride = 1 + len(later) // _MOST_BETWEEN
        yield lines, [_answer(sample) for sample in later[:-1:stride]]


def completions(history: History) -> list[Lines]:
    """Return the best and the worst completion at some iterations, the latest first."""
    latest_first = history.of("completions")[::-1]
    stride = 1 + len(latest_first) // _MOST_BETWEEN
    return [
        [
            [f"Iteration {record['iter']:,}", record["row"]],
            ["Prompt", _tail(record["prompt"])],
            [f"Best, reward {record['best_reward']:.3g}", _head(record["best"])],
            [f"Worst, reward {record['worst_reward']:.3g}", _head(record["worst"])],
        ]
        for record in latest_first[::stride]
    ]


def last_samples(runs: Mapping[str, History]) -> list[Lines]:
    """Return a table for each prompt, with every run's last answer to it."""
    by_prompt = defaultdict[str, Lines](list)
    for name, history in runs.items():
        for (_, prompt), answers in _samples_by_prompt(history).items():
            by_prompt[prompt].append([name, _head(answers[-1]["answer"])])
    return [[["Prompt", _tail(prompt)], *lines] for prompt, lines in by_prompt.items()]


def evaluated(folder: Path, history: History) -> dict[str, Any] | None:
    """Return what `mlxtune eval` last found, or None if there is nothing that can be read."""
    path = folder / EVALUATION_FILE
    try:
        result = json.loads(path.read_bytes())
        if result["format_version"] > evaluation.FORMAT_VERSION:
            raise ValueError("it was written by a newer mlxtune")
        heading = evaluation.heading(result)
        if result["iter"] != history.done:
            heading += f" That was after iteration {result['iter']:,}."
        if len(result["answers"]) > _MOST_ANSWERS:
            heading += f" All answers are in {EVALUATION_FILE}."
        return {
            "heading": heading,
            "figures": evaluation.cells(result),
            "legend": evaluation.LEGEND,
            "findings": list(knowledge.findings(result)),
            "answers": [_answers(row, result) for row in result["answers"][:_MOST_ANSWERS]],
            "worst": [
                [entry["name"], row["row"], evaluation.number(row["loss"])]
                for entry in result["results"][1:]
                for row in entry["worst"]
            ],
            "classifiers": [
                classes.section(entry) for entry in result["results"][1:] if "classes" in entry
            ],
        }
    except FileNotFoundError:
        return None
    except OF_A_DAMAGED_FILE as error:
        notices.warn(
            "damaged-evaluation", f"The report leaves out {path} ({error}). Run mlxtune eval again."
        )
        return None


def settings(folder: Path) -> dict[str, str]:
    """Return a run's settings as texts, or none if they cannot be read."""
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        stored.pop("run_record", None)
        for key, value in stored.pop("lora_parameters", {}).items():
            stored[f"lora_parameters.{key}"] = value
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in sorted(stored.items())
            if value is not None
        }
    return {}


def differences(runs: Mapping[str, Mapping[str, str]]) -> Lines:
    """Return a table of the settings in which the runs differ."""
    keys = sorted({key for own in runs.values() for key in own} - _OF_THE_COMMAND)
    differing = [key for key in keys if len({own.get(key) for own in runs.values()}) > 1]
    lines = [["Run", *differing]]
    for name, own in runs.items():
        lines.append([name, *(own.get(key, "") for key in differing)])
    return lines


def outcomes(runs: Mapping[str, History]) -> Lines:
    """Return a table of how each run went."""
    lines = [["Run", "Verdict", "Iterations", "Validation loss", "Lowest", "MLX's peak", "Time"]]
    for name, history in runs.items():
        losses = history.column("validation", "loss")
        last = lowest = ""
        if len(losses):
            last, lowest = f"{losses[-1]:.3f}", f"{np.fmin.reduce(losses):.3f}"
        peak = size(np.fmax.reduce(history.steps["peak_bytes"], initial=0))
        time = duration(history.seconds)
        lines.append([name, judge(history).headline, f"{history.done:,}", last, lowest, peak, time])
    return lines


def _samples_by_prompt(history: History) -> dict[tuple[str, str], list[Record]]:
    """Group the samples by their prompt's number and text."""
    found = defaultdict[tuple[str, str], list[Record]](list)
    for sample in history.of("sample"):
        found[str(sample.get("number")), sample["prompt"]].append(sample)
    return found


def _answer(sample: Record) -> list[str]:
    when = f"Iteration {sample['iter']:,}" if sample["iter"] else "Before training"
    return [when, _head(sample["answer"])]


def _answers(row: dict[str, Any], result: evaluation.Result) -> Lines:
    lines = [[row["row"], _tail(row["prompt"])]]
    for name, text in [("Expected", row["expected"]), *evaluation.named_answers(row, result)]:
        lines.append([name, _head(text or "")])
    return lines


def _head(text: str) -> str:
    return text[:_LONGEST_TEXT] + "..." if len(text) > _LONGEST_TEXT else text


def _tail(text: str) -> str:
    return "..." + text[-_LONGEST_TEXT:] if len(text) > _LONGEST_TEXT else text
