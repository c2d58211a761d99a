"""Write the page."""

import json
from contextlib import suppress
from pathlib import Path

import jinja2

from mlxtune.atomic import replacing
from mlxtune.output.report.history import History
from mlxtune.output.report.plots import plots
from mlxtune.output.report.verdict import judge
from mlxtune.places import REPORT_FILE, SETTINGS_FILE
from mlxtune.text import printable


def write_report(folder: Path) -> Path:
    history = History.read(folder)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlxtune.output", "report"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template("page.html").render(
        name=folder.resolve().name,
        start=next(reversed(history.of("start")), None),
        verdict=judge(history),
        plots=plots(history),
        settings=_settings(folder),
    )
    with replacing(folder / REPORT_FILE) as partial:
        partial.write_text(page, encoding="utf-8")
    return folder / REPORT_FILE


def _settings(folder: Path) -> dict[str, str]:
    """The page is of use without them too."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        return {
            k: v if isinstance(v, str) else json.dumps(v)
            for k, v in stored.items()
            if v is not None
        }
    return {}
