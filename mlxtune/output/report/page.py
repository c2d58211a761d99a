"""Write the page of one run, or the page that compares several."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from mlxtune.atomic import replacing
from mlxtune.output.report import episodes, plots, tables
from mlxtune.output.report.history import History
from mlxtune.output.report.verdict import judge
from mlxtune.places import COMPARISON_FILE, REPORT_FILE
from mlxtune.text import printable


def write_report(folder: Path, path: Path | None = None) -> Path:
    """Write a run's page, by default into its folder. Return the page's path."""
    history = History.read(folder)
    starts = history.of("start")
    return _write(
        path or folder / REPORT_FILE,
        "page.html",
        name=folder.resolve().name,
        start=starts[-1] if starts else None,
        verdict=judge(history),
        samples=list(tables.samples(history)),
        groups=episodes.groups(folder),
        completions=tables.completions(history),
        evaluation=tables.evaluated(folder, history),
        learning=list(plots.of_learning(history)),
        memory=list(plots.of_memory(history)),
        settings=tables.settings(folder),
    )


def write_comparison(folders: Sequence[Path], path: Path | None = None) -> Path:
    """Write the page that compares runs, by default into the first one's folder."""
    shared = os.path.commonpath([folder.resolve().parent for folder in folders])
    named = {str(folder.resolve().relative_to(shared)): folder for folder in folders}
    runs = {name: History.read(folder) for name, folder in named.items()}
    settings = {name: tables.settings(folder) for name, folder in named.items()}
    return _write(
        path or folders[0] / COMPARISON_FILE,
        "comparison.html",
        name=f"{len(runs)} runs",
        outcomes=tables.outcomes(runs),
        losses_compare=_losses_compare(runs.values()),
        differences=tables.differences(settings),
        samples=tables.last_samples(runs),
        plots=list(plots.of_runs(runs)),
    )


def _losses_compare(histories: Iterable[History]) -> bool:
    """Tell whether all runs were last validated on the same rows, with the same objective."""
    ways = set()
    for history in histories:
        if starts := history.of("start"):
            ways.add(repr([starts[-1].get("validation_set"), starts[-1].get("objective_settings")]))
    return len(ways) < 2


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
