"""The report's tables, as lines of text. The first cell of a line is its name."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune.output import evaluation
from mlxtune.output.report.history import History, Record
from mlxtune.output.report.verdict import judge
from mlxtune.places import EVALUATION_FILE, SETTINGS_FILE
from mlxtune.text import duration, size

log = logging.getLogger(__name__)

Lines = list[list[str]]

_MOST_BETWEEN, _MOST_ANSWERS, _LONGEST_TEXT = 12, 50, 2000
_OF_THE_COMMAND = {"adapter_path", "resume", "overwrite", "train", "mlxtune_working_directory"}


def samples(history: History) -> Iterator[tuple[Lines, Lines]]:
    """For each prompt: the first and the last answer, and a selection of those between."""
    for first, *later in _by_prompt(history).values():
        lines = [["Prompt", _tail(first["prompt"])], *map(_answer, [first, *later[-1:]])]
        lines += [["Expected", _head(first["expected"])]] * bool(first["expected"])
        yield lines, [*map(_answer, later[: -1 : 1 + len(later) // _MOST_BETWEEN])]


def completions(history: History) -> list[Lines]:
    """The best and the worst at some iterations, the latest first."""
    records = history.of("completions")
    return [
        [
            [f"Iteration {each['iter']:,}", each["row"]],
            ["Prompt", _tail(each["prompt"])],
            *(
                [f"{name.capitalize()}, reward {each[f'{name}_reward']:.3g}", _head(each[name])]
                for name in ("best", "worst")
            ),
        ]
        for each in records[:: -1 - len(records) // _MOST_BETWEEN]
    ]


def last_samples(runs: Mapping[str, History]) -> list[Lines]:
    by_prompt = defaultdict[str, Lines](list)
    for name, history in runs.items():
        for prompt, answers in _by_prompt(history).items():
            by_prompt[prompt[1]].append([name, _head(answers[-1]["answer"])])
    return [[["Prompt", _tail(prompt)], *lines] for prompt, lines in by_prompt.items()]


def evaluated(folder: Path, history: History) -> dict[str, Any] | None:
    """What `mlxtune eval` last found."""
    path = folder / EVALUATION_FILE
    try:
        result = json.loads(path.read_bytes())
        if result["format_version"] > evaluation.FORMAT_VERSION:
            raise ValueError("it was written by a newer mlxtune")
        age = f" That was after iteration {result['iter']:,}." * (result["iter"] != history.done)
        rest = f" All answers are in {EVALUATION_FILE}." * (len(result["answers"]) > _MOST_ANSWERS)
        return {
            "heading": evaluation.heading(result) + age + rest,
            "figures": evaluation.cells(result),
            "legend": evaluation.LEGEND,
            "answers": [_answers(row, result) for row in result["answers"][:_MOST_ANSWERS]],
            "worst": [
                [entry["name"], row["row"], evaluation.number(row["loss"])]
                for entry in result["results"][1:]
                for row in entry["worst"]
            ],
        }
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        log.warning("The report leaves out %s (%s). Run mlxtune eval again.", path, error)
        return None


def settings(folder: Path) -> dict[str, str]:
    """The page is of use without them too."""
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        stored.pop("run_record", None)
        stored |= {f"lora_parameters.{k}": v for k, v in stored.pop("lora_parameters", {}).items()}
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in sorted(stored.items())
            if value is not None
        }
    return {}


def differences(runs: Mapping[str, Mapping[str, str]]) -> Lines:
    keys = sorted({key for own in runs.values() for key in own} - _OF_THE_COMMAND)
    keys = [key for key in keys if len({own.get(key) for own in runs.values()}) > 1]
    return [
        ["Run", *keys],
        *([name, *(own.get(k, "") for k in keys)] for name, own in runs.items()),
    ]


def outcomes(runs: Mapping[str, History]) -> Lines:
    lines = [["Run", "Verdict", "Iterations", "Validation loss", "Lowest", "MLX's peak", "Time"]]
    for name, history in runs.items():
        losses, steps = history.column("validation", "loss"), history.steps
        figures = (
            [f"{x:.3f}" for x in (losses[-1], np.fmin.reduce(losses))] if len(losses) else ["", ""]
        )
        peak = size(np.fmax.reduce(steps["peak_bytes"], initial=0))
        time = duration(float(np.nansum(steps["seconds"])))
        lines.append([name, judge(history).headline, f"{history.done:,}", *figures, peak, time])
    return lines


def _by_prompt(history: History) -> dict[tuple[str, str], list[Record]]:
    found = defaultdict[tuple[str, str], list[Record]](list)
    for sample in history.of("sample"):
        found[str(sample.get("number")), sample["prompt"]].append(sample)
    return found


def _answer(sample: Record) -> list[str]:
    when = f"Iteration {sample['iter']:,}" if sample["iter"] else "Before training"
    return [when, _head(sample["answer"])]


def _answers(row: dict[str, Any], result: evaluation.Result) -> Lines:
    names = ["Expected", *(entry["name"] for entry in result["results"])]
    texts = zip(names, [row["expected"], *row["answers"]], strict=True)
    return [[row["row"], _tail(row["prompt"])], *([name, _head(t or "")] for name, t in texts)]


def _head(text: str) -> str:
    return text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)


def _tail(text: str) -> str:
    return "..." * (len(text) > _LONGEST_TEXT) + text[-_LONGEST_TEXT:]
