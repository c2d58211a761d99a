"""Show the result of `mlxtune eval`, in the terminal and in the report."""

from collections.abc import Iterator
from typing import Any

from mlxtune.output import classes, knowledge
from mlxtune.output.knowledge import WITH_CONTEXT
from mlxtune.text import count, one_line, table

FORMAT_VERSION = 1
LEGEND = (
    "Each difference has its 95% confidence interval, as ± or as a range. If that includes 0, these"
    " rows do not show which model is better."
)
_ANSWERS_SHOWN = 3
_LABEL_CHARACTERS = 30
_SHOWN_CHARACTERS = 300

Result = dict[str, Any]
"""The contents of `evaluation.json`. The first of its `results` is the base model's."""


def heading(result: Result) -> str:
    rows, available = result["rows"], result["rows_available"]
    how_many = count(rows, "row") if rows == available else f"{rows:,} of {available:,} rows"
    text = f"Scored {how_many} from {result['data']}."
    if swapped := result.get("rows_for_coverage"):
        text += f" {swapped:,} of them went to classes that the random draw had missed."
    if absent := result.get("classes_without_rows"):
        text += f" There is no row for {absent:,} of the classes."
    if rows < available:
        text += " --rows allows more."
    return text


def cells(result: Result) -> list[list[str]]:
    """Return a table with its header: a line for each model, and lines for its differences."""
    entries = result["results"]
    names = ["loss", *entries[0]["metrics"]]
    lines = [["", *names]]
    if majority := result.get("majority"):
        figures = majority["metrics"]
        scores = (number(figures[name]) if name in figures else "" for name in names)
        lines.append([f"majority: {classes.short(majority['label'], _LABEL_CHARACTERS)}", *scores])
    for entry in entries:
        figures = {"loss": entry["loss"], **entry["metrics"]}
        lines.append([entry["name"], *(number(figures[name]) for name in names)])
        for place, key in enumerate(("against_base", "against_first")):
            if key in entry:
                other = entries[place]
                changes = (_change(entry[key][name]) for name in names)
                lines.append([f"  minus {other['name']}", *changes])
        if entry is entries[0] and WITH_CONTEXT in result:
            lines += _with_context_lines(result[WITH_CONTEXT], names)
    return lines


def named_answers(row: dict[str, Any], result: Result) -> list[tuple[str, str]]:
    """Return each model's name with its answer to a row, in the order of the table."""
    names = [entry["name"] for entry in result["results"]]
    answers = list(zip(names, row["answers"], strict=True))
    if row.get(WITH_CONTEXT) is not None:
        answers.insert(1, (WITH_CONTEXT, row[WITH_CONTEXT]))
    return answers


def _with_context_lines(informed: dict[str, Any], names: list[str]) -> list[list[str]]:
    """Return the lines of the base model with the passages, which has metrics and no loss."""
    figures, changes = informed["metrics"], informed["against_base"]
    if not figures:
        return []
    return [
        [WITH_CONTEXT, *(number(figures[name]) if name in figures else "" for name in names)],
        ["  minus base", *(_change(changes[name]) if name in changes else "" for name in names)],
    ]


def as_text(result: Result) -> str:
    parts = [heading(result), table(cells(result)), LEGEND, *_episodes(result)]
    parts += knowledge.findings(result)
    if "majority" in result:
        for entry in result["results"][1:]:
            parts += classes.as_text(entry)
    else:
        parts += [*_answers(result), *_worst(result)]
    return "\n\n".join(parts)


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _change(change: dict[str, float | None]) -> str:
    """Format a difference between two models, with its confidence interval."""
    mean, margin = change["mean"], change["margin"]
    if mean is None:
        return "none"
    if "low" in change:
        return f"{mean:+.3f} ({change['low']:+.3f} to {change['high']:+.3f})"
    return f"{mean:+.3f} ± {'?' if margin is None else number(margin)}"


def _episodes(result: Result) -> Iterator[str]:
    lines = [["Per episode", "turns", "calls", "calls that failed"]]
    for entry in result["results"]:
        if figures := entry.get("episodes"):
            turns, calls = f"{figures['turns']:.1f}", f"{figures['calls']:.1f}"
            lines.append([entry["name"], turns, calls, f"{figures['failed_calls_share']:.0%}"])
    if len(lines) > 1:
        yield table(lines)


def _answers(result: Result) -> Iterator[str]:
    for row in result["answers"][:_ANSWERS_SHOWN]:
        lines = [["  prompt", one_line(row["prompt"], -_SHOWN_CHARACTERS)]]
        for name, text in [("expected", row["expected"]), *named_answers(row, result)]:
            if text is not None:
                lines.append([f"  {name}", one_line(text, _SHOWN_CHARACTERS)])
        yield f"{one_line(row['row'])}\n{table(lines)}"


def _worst(result: Result) -> Iterator[str]:
    for entry in result["results"][1:]:
        rows = [[f"  {row['row']}", number(row["loss"])] for row in entry["worst"]]
        yield f"The rows with the highest loss for {one_line(entry['name'])}:\n{table(rows)}"
