"""Measure the base model and each run in turn on the same rows, and tell the result."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import errors, notices
from mlxtune.agents.environment import Environments
from mlxtune.atomic import write_json
from mlxtune.config import Config
from mlxtune.config.named_code import passed_among
from mlxtune.config.sources import load_config_for_inference
from mlxtune.config.stored import run_folder, same_place
from mlxtune.data.cases import Case, cases_at
from mlxtune.data.read.python_rows import Rows, as_sequence
from mlxtune.data.splits import Splits
from mlxtune.errors import InputError, MlxtuneError, format_list
from mlxtune.evaluation.candidates import Candidate, load_candidates
from mlxtune.evaluation.knowledge import ask_for_questions, is_about_knowledge, measure_baselines
from mlxtune.evaluation.measure import SHOWN_ROWS, Measured, measure
from mlxtune.evaluation.uncertainty import difference, difference_of_shares
from mlxtune.evaluation.with_context import WithContext
from mlxtune.graders import Grader, find_graders, is_code
from mlxtune.graders.grader import environment_grader, has_only_environment_reward
from mlxtune.output import evaluation
from mlxtune.output import metrics as metrics_file
from mlxtune.output.knowledge import WITH_CONTEXT
from mlxtune.output.report.page import write_report
from mlxtune.output.terminal import only_new_warnings, printing_notices, silence
from mlxtune.places import EVALUATION_FILE
from mlxtune.session.inference import without_adapter
from mlxtune.training.reporter import Result
from mlxtune.user_code.files import UserFiles

Metric = str | Callable[..., Any]
"""A built-in metric's name, `FILE.py:FUNCTION`, or a function in the form of TRL's rewards."""


def evaluate(  # noqa: PLR0913 (a documented signature)
    *runs: str | os.PathLike[str] | Result,
    data: str | os.PathLike[str] | Rows | None = None,
    metrics: Metric | Sequence[Metric] | None = None,
    tools: str | Sequence[str] | Sequence[Callable[..., Any]] | None = None,
    environment_factory: Any = None,
    rows: int = 200,
    max_tokens: int = 256,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Compare runs with their base model, and return what `mlxtune eval --json` prints.

    The result also goes into each run's report.

    Args:
        runs: Each is a run's folder, an adapter in it, or what `train` has returned.
        data: What to score: a path, or rows such as a list, a DataFrame or a `datasets` set. By
            default, the first run's test set or the rows that it held out.
        metrics: Names as for `--metric`, or functions in the form of TRL's rewards.
        tools: Functions that the model may call, or their names as for `--tools`. A run that was
            trained with tools needs them again, or `[]` to go without.
        environment_factory: Makes each episode's environment, in place of `environment`.
        rows: The most rows to score, or -1 for all.
        max_tokens: The longest answer, or turn of an episode.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.
        settings: Any that replace the runs' own, such as `memory_budget`.

    Raises:
        InputError: A run, a setting, a row or a metric is wrong.
        OutOfMemoryError: A model does not fit.
    """
    if not runs:
        raise InputError('evaluate needs a run\'s folder, as in evaluate("adapters").')
    names = [_place_of(run) for run in runs]
    records = None
    if isinstance(data, str | os.PathLike):
        settings["data"] = os.fspath(data)
    elif data is not None:
        records = as_sequence(data, "data")
        if not len(records):
            raise InputError("data has no rows. Pass some, or leave it out.")
    if _are_names(tools):
        settings["tools"], tools = tools, None
    request = Request(_listed(metrics or ()), rows, max_tokens, records, tools, environment_factory)
    with silence() if quiet else printing_notices():
        given = load_config_for_inference(names[0], settings, {})
        result = compare(names, given, request)
        add_to_reports(result, names)
    return result


def _place_of(run: object) -> str:
    if isinstance(run, Result):
        return str(run.adapter_path)
    if isinstance(run, str | os.PathLike):
        return os.fspath(run)
    raise InputError(
        f"A run should be a folder or what train returns, not {type(run).__name__}. Pass each run"
        ' by itself and rows by name, as in evaluate("runs/a", "runs/b", data=rows).'
    )


def _are_names(tools: Any) -> bool:
    return isinstance(tools, Sequence) and all(isinstance(each, str) for each in tools)


def _listed(metrics: Any) -> list[Metric]:
    listed = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
    for metric in listed:
        if not isinstance(metric, str) and not callable(metric):
            raise InputError(
                f'A metric should be a name such as "exact" or a function, not {metric!r}.'
            )
    return listed


@dataclass(frozen=True)
class Request:
    """What to measure: on how many `rows`, and on a program's `records` if not on a run's own.

    `tools` and `environment_factory` are those that a program has passed.
    """

    metrics: Sequence[Metric]
    rows: int
    max_tokens: int
    records: Sequence[Any] | None = None
    tools: Any = None
    environment_factory: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.rows, Integral) or (self.rows < 1 and self.rows != -1):
            name = "--rows" if errors.on_command_line else "rows"
            raise InputError(f"{name} is {self.rows!r}, but should be at least 1, or -1 for all.")


def compare(names: Sequence[str], given: Config, request: Request) -> evaluation.Result:
    """Measure the base model and the runs of these names, with the `given` settings."""
    wanted = list(dict.fromkeys(request.metrics))
    files = UserFiles()
    graders = find_graders([each for each in wanted if each != "macro_f1"], files=files)
    passed = passed_among(tools=request.tools, environment_factory=request.environment_factory)
    with only_new_warnings():
        runs = load_candidates(names, given, request.rows, request.records, passed)
        base = replace(runs[0], name="base", config=without_adapter(runs[0].config))
        if "macro_f1" in wanted and not base.config.classes:
            raise InputError(
                f"macro_f1 is for classifiers, and {names[0]} has no classes. Set classes to its"
                " labels, or choose another metric."
            )
        environments = Environments(base.config, request.tools, request.environment_factory, files)
        if environments and base.config.classes:
            raise InputError(
                f"{names[0]} is a classifier, which only chooses a label. Leave out the tools and"
                " the environment."
            )
        cases = cases_at(base.data.test.drawn)
        of_knowledge = is_about_knowledge(runs, cases)
        if not (environments.gives_reward and has_only_environment_reward(base.config)):
            graders = _completed(graders, base, cases, of_knowledge)
        if environments.gives_reward:
            graders.append(environment_grader(environments))
        measured = [measure(base, graders, request.max_tokens, environments)]
        with_context = everyday = None
        if of_knowledge:
            found = measure_baselines(measured[0], graders, request.max_tokens, environments, given)
            measured[0] = replace(measured[0], general_loss=found.general_loss)
            with_context, everyday = found.with_context, found.everyday
        for run in runs:
            own_everyday = everyday if same_place(run.files.name, base.files.name) else None
            measured.append(measure(run, graders, request.max_tokens, environments, own_everyday))
        if request.records is None:
            ask_for_questions(runs[0])
    return metrics_file.finite(_result(measured, with_context))


def _completed(
    graders: list[Grader], base: Candidate, cases: Sequence[Case], of_knowledge: bool
) -> list[Grader]:
    """Return the usual graders if none were asked for. A classifier always gets `exact`."""
    if not base.config.classes:
        return graders or find_graders(_usual_metrics(base, cases, of_knowledge))
    has_exact = any(grader.is_built_in and grader.name == "exact" for grader in graders)
    return graders if has_exact else [*find_graders(["exact"]), *graders]


def _usual_metrics(base: Candidate, cases: Sequence[Case], of_knowledge: bool) -> list[str]:
    """Choose metrics for the rows. Plain texts and preference pairs have no one right answer."""
    if base.config.method.has_rewards:
        rewards = base.config.rewards
        if not rewards or any(map(is_code, rewards)):
            naming = f"--metric {shlex.join(rewards or ['FILE.py:FUNCTION'])}"
            if not errors.on_command_line:
                naming = f"metrics={list(rewards)}" if rewards else "the functions as metrics"
            raise InputError(
                "The run's rewards are code, which runs only if you name it. If you trust it, pass"
                f" {naming}."
            )
        return list(dict.fromkeys(rewards))
    has_no_answers = all(case.is_halved or case.expected is None for case in cases)
    if has_no_answers or (base.data.encoder.objective.pairs and not of_knowledge):
        return []
    by_text = "f1" if of_knowledge or any(case.accepted for case in cases) else "exact"
    if any(case.calls for case in cases):
        return [by_text, "tool_call"]
    return [by_text]


def _result(measured: Sequence[Measured], with_context: WithContext | None) -> dict[str, Any]:
    """Gather what `--json` prints, which docs/formats.md describes. The base model comes first."""
    base = measured[0]
    test = base.candidate.data.test
    result: dict[str, Any] = {
        "format_version": evaluation.FORMAT_VERSION,
        "data": _describe_rows(base.candidate.data),
        "rows": len(test.drawn),
        "rows_available": sum(map(len, test.sets)),
    }
    if base.classified:
        absent = {*(base.candidate.config.classes or ())} - {*base.classified.labels}
        result["rows_for_coverage"] = base.candidate.rows_for_coverage
        result["classes_without_rows"] = len(absent)
        result["majority"] = base.classified.majority()
    result["results"] = [_entry(each, measured[:number]) for number, each in enumerate(measured)]
    result["answers"] = [_answers_to(number, measured) for number in range(len(base.cases))]
    if with_context:
        _add_with_context(result, with_context, measured)
    if base.general_loss:
        for entry, own in zip(result["results"], measured, strict=True):
            entry["general_loss"] = own.general_loss.mean if own.general_loss else None
    return result


def _add_with_context(
    result: dict[str, Any], with_context: WithContext, measured: Sequence[Measured]
) -> None:
    """Add the base model with the passages. It stays out of `results`, which programs unpack."""
    base, *runs = measured
    result[WITH_CONTEXT] = with_context.entry(base)
    for entry, run in zip(result["results"][1:], runs, strict=True):
        entry["gap_closed"] = with_context.gap_closed(run, base)
    for number, row in enumerate(result["answers"]):
        row[WITH_CONTEXT] = with_context.answers.get(number)


def _answers_to(number: int, measured: Sequence[Measured]) -> dict[str, Any]:
    """Describe the row with this number, and what each model answered."""
    case = measured[0].cases[number]
    row: dict[str, Any] = {
        "row": case.origin,
        "prompt": case.shown,
        "expected": case.expected,
        "answers": [each.answers[number] for each in measured],
    }
    if classifiers := [each.classified for each in measured if each.classified]:
        row["probabilities"] = [each.choices[number].probability for each in classifiers]
    return row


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
        if own.classified and other.classified:
            after, before = own.classified.macro_f1, other.classified.macro_f1
            entry[key]["macro_f1"] = difference_of_shares(after, before, len(after.expected))
    by_row = own.losses.sums["loss"] / own.losses.counts
    worst = np.argsort(-np.nan_to_num(by_row, nan=np.inf), kind="stable")[:SHOWN_ROWS]
    entry["worst"] = [{"row": own.losses.origins[row], "loss": float(by_row[row])} for row in worst]
    if own.episodes:
        entry["episodes"] = own.episodes
    if own.classified:
        means["macro_f1"] = own.classified.macro_f1.mean
        entry["classes"] = own.classified.macro_f1.by_class()
        entry["confusion"] = own.classified.confusion()
        entry["wrong"] = own.classified.wrong()
    return entry


def add_to_reports(result: evaluation.Result, names: Sequence[str]) -> None:
    """Store the result with each of these runs, and show it in their reports."""
    for folder in dict.fromkeys(run_folder(Path(name).expanduser()) for name in names):
        _add_to_report(result, folder)


def _add_to_report(result: dict[str, Any], folder: Path) -> None:
    """Store the result with a run, unless its folder is not mlxtune's own and has no report."""
    if not (folder / metrics_file.FILE).exists():
        return
    events = metrics_file.read(folder / metrics_file.FILE)
    steps = (event["iter"] for event in events if event.get("event") == "step")
    try:
        if not os.access(folder, os.W_OK):
            raise MlxtuneError(f"{folder} cannot be written to.")
        write_json(folder / EVALUATION_FILE, result | {"iter": max(steps, default=0)})
        notices.inform("report-written", f"This is now in {write_report(folder)} too.")
    except MlxtuneError as error:
        notices.warn("report-not-written", f"The result is not in the run's report. {error}")
