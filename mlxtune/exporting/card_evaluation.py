"""What `mlxtune eval` last found for an adapter, as a section of its model card."""

import json
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.config.stored import run_folder
from mlxtune.errors import first_line
from mlxtune.model.adapter_files import WEIGHTS_FILE
from mlxtune.output import evaluation, metrics
from mlxtune.places import EVALUATION_FILE
from mlxtune.text import count, one_line, printable


def evaluation_paragraphs(adapter_file: Path) -> list[str]:
    """Return a sentence and a table of figures, or nothing if this adapter has not been scored."""
    folder = run_folder(adapter_file)
    path = folder / EVALUATION_FILE
    if not path.exists():
        return []
    try:
        result = json.loads(path.read_bytes())
        if result["format_version"] > evaluation.FORMAT_VERSION:
            raise ValueError("it was written by a newer mlxtune")
        if result["iter"] != _last_iteration(folder):
            raise ValueError("the run has been trained further since")
        return _paragraphs(result, _entry_of(adapter_file, result))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        notices.inform(
            "evaluation-not-in-card",
            f"The card leaves out {path}: {first_line(error)}. To have the figures in it, run"
            " mlxtune eval on this adapter before you export.",
        )
        return []


def _last_iteration(folder: Path) -> int:
    events = metrics.read(folder / metrics.FILE)
    return max((event["iter"] for event in events if event.get("event") == "step"), default=0)


def _entry_of(adapter_file: Path, result: evaluation.Result) -> dict[str, Any]:
    """Return the adapter's own result. Its name is a path, from wherever `eval` was run."""
    own = adapter_file.resolve()
    by_file = {}
    for entry in result["results"][1:]:
        file = Path(entry["name"])
        by_file[file if file.suffix == ".safetensors" else file / WEIGHTS_FILE] = entry
    found = [entry for file, entry in by_file.items() if file.resolve() == own]
    if not found:
        found = [
            entry
            for file, entry in by_file.items()
            if len(file.parts) > 1 and own.parts[-len(file.parts) :] == file.parts
        ]
    if len(found) != 1:
        raise ValueError("it is about another adapter")
    return found[0]


def _paragraphs(result: evaluation.Result, entry: dict[str, Any]) -> list[str]:
    """Compare one entry with the base model. Names are replaced, as they are local paths."""
    base = result["results"][0] | {"name": "base model"}
    tuned = {key: value for key, value in entry.items() if key != "against_first"}
    header, *rows = evaluation.cells(result | {"results": [base, tuned | {"name": "tuned"}]})
    table = [header, ["---"] * len(header), *rows]
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in table]
    kind = "training row" if "the training rows in " in result["data"] else "row"
    return [
        f"Before the export, `mlxtune eval` scored {count(result['rows'], kind)}.",
        "\n".join(lines),
        evaluation.LEGEND,
    ]


def _cell(text: str) -> str:
    """Format a cell. A metric of the user's own may be named by its file's path."""
    name = text.strip().rpartition("/")[2]
    return printable(one_line(name)).replace("|", "\\|").replace("<", "&lt;")
