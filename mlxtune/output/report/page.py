"""Write the page of one run, or the page that compares several."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from mlxtune.atomic import replacing
from mlxtune.output.report import plots, tables
from mlxtune.output.report.history import History
from mlxtune.output.report.verdict import judge
from mlxtune.places import COMPARISON_FILE, REPORT_FILE
from mlxtune.text import printable


def write_report(folder: Path, path: Path | None = None) -> Path:
    history = History.read(folder)
    return _write(
        path or folder / REPORT_FILE,
        "page.html",
        name=folder.resolve().name,
        start=next(reversed(history.of("start")), None),
        verdict=judge(history),
        samples=list(tables.samples(history)),
        completions=tables.completions(history),
        evaluation=tables.evaluated(folder, history),
        learning=list(plots.of_learning(history)),
        memory=list(plots.of_memory(history)),
        settings=tables.settings(folder),
    )


def write_comparison(folders: Sequence[Path], path: Path | None = None) -> Path:
    shared = os.path.commonpath([folder.resolve().parent for folder in folders])
    named = {str(folder.resolve().relative_to(shared)): folder for folder in folders}
    runs = {name: History.read(folder) for name, folder in named.items()}
    starts = [history.of("start")[-1] for history in runs.values() if history.of("start")]
    yardsticks = {repr([s.get("validation_set"), s.get("objective_settings")]) for s in starts}
    return _write(
        path or folders[0] / COMPARISON_FILE,
        "comparison.html",
        name=f"{len(runs)} runs",
        outcomes=tables.outcomes(runs),
        losses_compare=len(yardsticks) < 2,
        differences=tables.differences({name: tables.settings(f) for name, f in named.items()}),
        samples=tables.last_samples(runs),
        plots=list(plots.of_runs(runs)),
    )


def _write(path: Path, template: str, **values: Any) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlxtune.output", "report"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template(template).render(values)
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8")
    return path
