"""Choose the rows, measure each model on them in turn, and tell the result."""

import argparse
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import notices
from mlxtune.atomic import write_json
from mlxtune.config import Config, DataSettings
from mlxtune.config.objectives import OBJECTIVE_SETTINGS
from mlxtune.config.stored import run_folder, same_place
from mlxtune.data.cases import cases_at
from mlxtune.data.splits import Splits, load_held_out
from mlxtune.errors import InputError, MlxtuneError, format_list
from mlxtune.evaluation.measure import SHOWN_ROWS, Candidate, Measured, measure
from mlxtune.evaluation.uncertainty import difference
from mlxtune.graders import find_graders, is_code
from mlxtune.model.adapter_files import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.output import evaluation, metrics
from mlxtune.output.report.page import write_report
from mlxtune.output.terminal import only_new_warnings
from mlxtune.places import EVALUATION_FILE
from mlxtune.session.inference import settings_for_use, without_adapter
from mlxtune.text import printable

# Losses compare only if all runs are scored as the first one is. Each keeps its own template.
_OF_THE_FIRST_RUN = {*DataSettings.model_fields, "objective", "beta", "seed", "batch_size"}
_OF_THE_FIRST_RUN |= OBJECTIVE_SETTINGS
_OF_THE_FIRST_RUN -= {"chat_template", "chat_template_kwargs", "system_prompt"}


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Measure the base model and each run, print the result, and add it to the runs' reports."""
    if arguments.rows < 1 and arguments.rows != -1:
        raise InputError(f"--rows is {arguments.rows}, but should be at least 1, or -1 for all.")
    graders = find_graders(list(dict.fromkeys(arguments.metric)))
    with only_new_warnings():
        runs = _load_runs(arguments.runs, given, arguments.rows)
        base = replace(runs[0], name="base", config=without_adapter(runs[0].config))
        if not graders:
            graders = find_graders(_usual_metrics(base))
        measured = [measure(each, graders, arguments.max_tokens) for each in [base, *runs]]
    result = metrics.finite(_result(measured))
    print(json.dumps(result, indent=2) if arguments.json else printable(evaluation.as_text(result)))
    folders = [run_folder(Path(each.config.adapter_path)) for each in runs]
    for folder in dict.fromkeys(folders):
        _add_to_report(result, folder)


def _load_runs(names: Sequence[str], given: Config, rows: int) -> list[Candidate]:
    """Read each run's settings, and encode the first run's held-out rows for it."""
    configs = [settings_for_use(name, given) for name in names]
    as_trained = {
        name: read_config(Path(config.adapter_path))
        for name, config in zip(names, configs, strict=True)
    }
    if not configs[0].names_data:
        raise InputError(f"{names[0]} does not name its data. Name rows to score in --data.")
    shared = {key: getattr(configs[0], key) for key in _OF_THE_FIRST_RUN}
    runs: list[Candidate] = []
    for name, config in zip(names, configs, strict=True):
        config = config.model_copy(update=shared)
        files = ModelFiles.of(config)
        candidate = Candidate(name, config, files, load_held_out(config, files, as_trained, rows))
        if runs:
            _check_is_comparable(candidate, runs[0])
        runs.append(candidate)
    return runs


def _check_is_comparable(later: Candidate, first: Candidate) -> None:
    if _origins(later.data) != _origins(first.data):
        raise InputError(
            f"{later.name} cannot score the same rows as {first.name}, because its tokenizer or"
            " template leaves out others. Raise --max-seq-length, or evaluate the two separately."
        )
    if not same_place(later.files.name, first.files.name):
        notices.warn(
            "base-differs",
            f"{later.name} has another base model, {later.files.name}. Losses compare only under"
            " the same tokenizer.",
        )


def _origins(data: Splits) -> list[str]:
    return [rows.origin(index) for rows, index in data.test.drawn]


def _usual_metrics(base: Candidate) -> list[str]:
    """Choose metrics for the rows. Plain texts and preference pairs have no one right answer."""
    if base.config.method.has_rewards:
        rewards = base.config.rewards
        if not rewards or any(map(is_code, rewards)):
            raise InputError(
                "The run's rewards are code, which runs only if you name it. If you trust it, pass"
                f" --metric {shlex.join(rewards or ['FILE.py:FUNCTION'])}."
            )
        return list(dict.fromkeys(rewards))
    cases = cases_at(base.data.test.drawn)
    has_no_answers = all(case.is_halved or case.expected is None for case in cases)
    if base.data.encoder.objective.pairs or has_no_answers:
        return []
    if any(case.calls for case in cases):
        return ["exact", "tool_call"]
    return ["exact"]


def _result(measured: Sequence[Measured]) -> dict[str, Any]:
    """Gather what `--json` prints, which docs/formats.md describes. The base model comes first."""
    base = measured[0]
    test = base.candidate.data.test
    answers = [
        {
            "row": case.origin,
            "prompt": case.shown,
            "expected": case.expected,
            "answers": [each.samples[number].text for each in measured],
        }
        for number, case in enumerate(base.cases)
    ]
    return {
        "format_version": evaluation.FORMAT_VERSION,
        "data": _describe_rows(base.candidate.data),
        "rows": len(test.drawn),
        "rows_available": sum(map(len, test.sets)),
        "results": [_entry(each, measured[:number]) for number, each in enumerate(measured)],
        "answers": answers,
    }


def _describe_rows(data: Splits) -> str:
    """Say where the scored rows come from."""
    names = []
    for rows in data.test.sets:
        if data.was_trained:
            kind = "the training rows in "
        elif rows.chosen is not None:
            kind = "the rows held out of "
        else:
            kind = ""
        names += [kind + part.name for part in rows.store.parts]
    return format_list(names)


def _entry(own: Measured, earlier: Sequence[Measured]) -> dict[str, Any]:
    """Describe one model, and compare it with the base and the first run if they came `earlier`."""
    means = {name: column.mean for name, column in own.columns.items()}
    loss = means.pop("loss")
    entry: dict[str, Any] = {
        "name": own.candidate.name,
        "model": own.candidate.files.name,
        "loss": loss,
        "metrics": means,
    }
    for key, other in zip(("against_base", "against_first"), earlier, strict=False):
        entry[key] = {
            name: difference(column, other.columns[name]) for name, column in own.columns.items()
        }
    by_row = own.losses.sums["loss"] / own.losses.counts
    worst = np.argsort(-np.nan_to_num(by_row, nan=np.inf), kind="stable")[:SHOWN_ROWS]
    entry["worst"] = [{"row": own.losses.origins[row], "loss": float(by_row[row])} for row in worst]
    return entry


def _add_to_report(result: dict[str, Any], folder: Path) -> None:
    """Store the result with a run, unless its folder is not mlxtune's own and has no report."""
    if not (folder / metrics.FILE).exists():
        return
    events = metrics.read(folder / metrics.FILE)
    steps = (event["iter"] for event in events if event.get("event") == "step")
    try:
        if not os.access(folder, os.W_OK):
            raise MlxtuneError(f"{folder} cannot be written to.")
        write_json(folder / EVALUATION_FILE, result | {"iter": max(steps, default=0)})
        notices.inform("report-written", f"This is now in {write_report(folder)} too.")
    except MlxtuneError as error:
        notices.warn("report-not-written", f"The result is not in the run's report. {error}")
