"""Choose the rows, measure each model on them in turn, and tell the result."""

import argparse
import json
import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune.atomic import write_json
from mlxtune.commands.eval.measure import SHOWN_ROWS, Candidate, Measured, measure
from mlxtune.commands.eval.uncertainty import difference
from mlxtune.config import Config, DataSettings
from mlxtune.config.objectives import OBJECTIVE_SETTINGS
from mlxtune.config.stored import run_folder, same_place
from mlxtune.data.cases import cases_at
from mlxtune.data.splits import Splits, load_held_out
from mlxtune.errors import InputError, MlxtuneError, format_list
from mlxtune.graders import find_graders, is_code
from mlxtune.model.adapter_files import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.output import evaluation, metrics
from mlxtune.output.report.page import write_report
from mlxtune.output.terminal import only_new_warnings
from mlxtune.places import EVALUATION_FILE
from mlxtune.session.inference import settings_for_use, without_adapter
from mlxtune.text import printable

log = logging.getLogger(__name__)

# Losses compare only if all runs are scored as the first one is. Each keeps its own template.
_OF_THE_FIRST_RUN = {*DataSettings.model_fields, "objective", "beta", "seed", "batch_size"}
_OF_THE_FIRST_RUN |= OBJECTIVE_SETTINGS
_OF_THE_FIRST_RUN -= {"chat_template", "chat_template_kwargs", "system_prompt"}


def run(arguments: argparse.Namespace, given: Config) -> None:
    if arguments.rows < 1 and arguments.rows != -1:
        raise InputError(f"--rows is {arguments.rows}, but should be at least 1, or -1 for all.")
    graders = find_graders(list(dict.fromkeys(arguments.metric)))
    with only_new_warnings():
        candidates = list(_candidates(arguments.runs, given, arguments.rows))
        graders = graders or find_graders(_usual_metrics(candidates[0]))
        measured = [measure(each, graders, arguments.max_tokens) for each in candidates]
    result = metrics.finite(_result(measured))
    print(json.dumps(result, indent=2) if arguments.json else printable(evaluation.as_text(result)))
    for folder in dict.fromkeys(run_folder(Path(c.config.adapter_path)) for c in candidates[1:]):
        _store(result, folder)


def _candidates(runs: Sequence[str], given: Config, rows: int) -> Iterator[Candidate]:
    """The base model, and then the runs."""
    configs = [settings_for_use(run, given) for run in runs]
    trained = [read_config(Path(config.adapter_path)) for config in configs]
    if not (first := configs[0]).names_data:
        raise InputError(f"{runs[0]} does not name its data. Name rows to score in --data.")
    by_place = dict(zip(runs, trained, strict=True))
    for name, config, own in zip(runs, configs, trained, strict=True):
        config = config.model_copy(update={k: getattr(first, k) for k in _OF_THE_FIRST_RUN})
        files = ModelFiles.of(config)
        data = load_held_out(config, files, by_place, rows)
        if own is trained[0]:
            yield (base := Candidate("base", without_adapter(config), files, data))
        elif _origins(data) != _origins(base.data):
            raise InputError(
                f"{name} cannot score the same rows as {runs[0]}, because its tokenizer or template"
                " leaves out others. Raise --max-seq-length, or evaluate the two separately."
            )
        elif not same_place(files.name, base.files.name):
            log.warning(
                "%s has another base model, %s. Losses compare only under the same tokenizer.",
                name,
                files.name,
            )
        yield replace(base, name=name, config=config, files=files, data=data)


def _origins(data: Splits) -> list[str]:
    return [among.origin(index) for among, index in data.test.drawn]


def _usual_metrics(base: Candidate) -> list[str]:
    """Plain texts and preference pairs have no one right answer."""
    if base.config.method.has_rewards:
        if not (rewards := base.config.rewards) or any(map(is_code, rewards)):
            raise InputError(
                "The run's rewards are code, which runs only if you name it. If you trust it, pass"
                f" --metric {shlex.join(rewards or ['FILE.py:FUNCTION'])}."
            )
        return list(dict.fromkeys(rewards))
    cases = cases_at(base.data.test.drawn)
    if base.data.encoder.objective.pairs or all(c.is_halved or c.expected is None for c in cases):
        return []
    return ["exact", *["tool_call"] * any(case.calls for case in cases)]


def _result(measured: Sequence[Measured]) -> dict[str, Any]:
    """docs/formats.md describes it."""
    base, test = measured[0], measured[0].candidate.data.test
    answers = [
        {"row": case.origin, "prompt": case.shown, "expected": case.expected}
        | {"answers": [each.samples[number].text for each in measured]}
        for number, case in enumerate(base.cases)
    ]
    return {
        "format_version": evaluation.FORMAT_VERSION,
        "data": _described(base.candidate.data),
        "rows": len(test.drawn),
        "rows_available": sum(map(len, test.sets)),
        "results": [_entry(each, measured[:number]) for number, each in enumerate(measured)],
        "answers": answers,
    }


def _described(data: Splits) -> str:
    """Where the scored rows come from."""
    names = []
    for rows in data.test.sets:
        kind = "" if rows.chosen is None else "the rows held out of "
        kind = "the training rows in " if data.was_trained else kind
        names += [kind + part.name for part in rows.store.parts]
    return format_list(names)


def _entry(own: Measured, earlier: Sequence[Measured]) -> dict[str, Any]:
    means = {name: column.mean for name, column in own.columns.items()}
    by_row = own.losses.sums["loss"] / own.losses.counts
    worst = np.argsort(-np.nan_to_num(by_row, nan=np.inf), kind="stable")[:SHOWN_ROWS]
    entry = {"name": own.candidate.name, "model": own.candidate.files.name}
    return entry | {
        "loss": means.pop("loss"),
        "metrics": means,
        **{
            key: {name: difference(own.columns[name], other.columns[name]) for name in own.columns}
            for key, other in zip(("against_base", "against_first"), earlier, strict=False)
        },
        "worst": [{"row": own.losses.origins[n], "loss": float(by_row[n])} for n in worst],
    }


def _store(result: dict[str, Any], folder: Path) -> None:
    """Only a folder of mlxtune's own has a report to put it in."""
    if not (folder / metrics.FILE).exists():
        return
    steps = (e["iter"] for e in metrics.read(folder / metrics.FILE) if e.get("event") == "step")
    try:
        if not os.access(folder, os.W_OK):
            raise MlxtuneError(f"{folder} cannot be written to.")
        write_json(folder / EVALUATION_FILE, result | {"iter": max(steps, default=0)})
        log.info("This is now in %s too.", write_report(folder))
    except MlxtuneError as error:
        log.warning("The result is not in the run's report. %s", error)
