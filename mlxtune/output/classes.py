"""Show a classifier's evaluation: its classes, its confusions and its wrong rows.

However many classes there are, only the weakest and the most confused are shown.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from mlxtune.text import count, one_line, printable, table

Entry = dict[str, Any]
"""One model's part of an evaluation's `results`."""

_MOST_IN_TERMINAL = 10
_LABEL_CHARACTERS = 60
_TEXT_CHARACTERS = 200


def as_text(entry: Entry) -> Iterator[str]:
    """Yield the paragraphs about one model for the terminal."""
    name = one_line(entry["name"])
    total = len(entry["classes"])
    has_few = total <= _MOST_IN_TERMINAL
    which = "The classes" if has_few else f"The {_MOST_IN_TERMINAL} weakest of {total:,} classes"
    yield f"{which} for {name}:\n{_indented(class_lines(entry, _MOST_IN_TERMINAL))}"
    if not entry["wrong"]:
        yield f"{name} got no row wrong."
        return
    if has_few:
        yield f"The confusion matrix of {name}:\n{_indented(_matrix_lines(entry))}"
    else:
        lines = confusion_lines(entry, _MOST_IN_TERMINAL)
        yield f"The commonest confusions of {name}:\n{_indented(lines)}"
    lines = []
    for row in entry["wrong"][:_MOST_IN_TERMINAL]:
        lines.append([row["row"], mistake(row)])
        lines.append(["", one_line(row["prompt"], _TEXT_CHARACTERS)])
    yield f"{wrong_heading(entry, _MOST_IN_TERMINAL)}\n{_indented(lines)}"


def short(label: str, most: int = _LABEL_CHARACTERS) -> str:
    """Return a label as one line of limited length."""
    return one_line(printable(label), most)


def class_lines(entry: Entry, most: int) -> list[list[str]]:
    """Return a table of the classes with the lowest F1. Among equals, the largest come first."""
    weakest = sorted(
        entry["classes"].items(), key=lambda item: (item[1]["f1"], -item[1]["support"])
    )
    lines = [["class", "precision", "recall", "F1", "rows"]]
    for label, figures in weakest[:most]:
        shares = (f"{figures[key]:.3f}" for key in ("precision", "recall", "f1"))
        lines.append([short(label), *shares, f"{figures['support']:,}"])
    return lines


def confusions(entry: Entry) -> Counter[tuple[str, str]]:
    """Count the wrong rows by their expected and their predicted label."""
    return Counter(
        {
            (expected, predicted): rows
            for expected, line in entry["confusion"].items()
            for predicted, rows in line.items()
            if predicted != expected
        }
    )


def confusion_lines(entry: Entry, most: int) -> list[list[str]]:
    """Return a table of the commonest confusions."""
    lines = [["expected", "predicted", "rows"]]
    for (expected, predicted), rows in confusions(entry).most_common(most):
        lines.append([short(expected), short(predicted), f"{rows:,}"])
    return lines


def wrong_heading(entry: Entry, most: int) -> str:
    """Introduce the first `most` of the wrong rows."""
    wrong = len(entry["wrong"])
    heading = f"{one_line(entry['name'])} got {count(wrong, 'row')} wrong"
    return f"{heading}:" if wrong <= most else f"{heading}. It was surest of these {most}:"


def mistake(row: dict[str, Any], separator: str = ", ") -> str:
    """Say what a wrong row expects, and what the model chose."""
    text = f"expected {short(row['expected'])}{separator}predicted {short(row['predicted'])}"
    return text if row["probability"] is None else f"{text} ({row['probability']:.0%})"


def _matrix_lines(entry: Entry) -> list[list[str]]:
    """Return the confusion matrix. Its columns go by the numbers that its lines give the labels."""
    labels = list(entry["classes"])
    lines = [["expected \\ predicted", *(f"({n})" for n in range(1, len(labels) + 1))]]
    for number, expected in enumerate(labels, 1):
        counts = entry["confusion"].get(expected, {})
        cells = (f"{counts[label]:,}" if label in counts else "." for label in labels)
        lines.append([f"({number}) {short(expected)}", *cells])
    return lines


def _indented(lines: Sequence[Sequence[str]]) -> str:
    return table([[f"  {first}", *rest] for first, *rest in lines])
