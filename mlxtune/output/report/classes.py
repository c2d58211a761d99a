"""The report's part about a classifier, which `classes.html` lays out."""

from dataclasses import dataclass
from typing import Any

from mlxtune.output import classes
from mlxtune.output.classes import Entry
from mlxtune.text import one_line

_MOST_IN_MATRIX = 80
_MOST_CLASSES = 100
_MOST_CONFUSIONS = 10
_MOST_WRONG_ROWS = 50
_LONGEST_TEXT = 1000

# The matrix, in pixels.
_LABEL_CHARACTERS = 28
_CHARACTER_WIDTH = 0.6  # As a share of the font's size.
_GRID_WIDTH = 760
_LARGEST_CELL = 44
_LARGEST_FONT = 13
_LEAST_CELL_WITH_COUNT = 18


@dataclass(frozen=True)
class Cell:
    """A square of the matrix that has any rows. `share` is of the rows that expect its class."""

    line: int
    column: int
    rows: int
    share: float
    title: str


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix, with a line for each expected label and a column for each predicted."""

    caption: str
    labels: list[str]
    cells: list[Cell]

    @property
    def cell_size(self) -> int:
        return min(_LARGEST_CELL, _GRID_WIDTH // len(self.labels))

    @property
    def font_size(self) -> int:
        return min(_LARGEST_FONT, self.cell_size)

    @property
    def margin(self) -> int:
        """The room for the labels, to the left and above."""
        return round((max(map(len, self.labels)) + 2) * _CHARACTER_WIDTH * self.font_size)

    @property
    def shows_counts(self) -> bool:
        return self.cell_size >= _LEAST_CELL_WITH_COUNT


def section(entry: Entry) -> dict[str, Any]:
    """Return what the page shows of one model."""
    total = len(entry["classes"])
    class_heading = "Each class, the weakest first"
    if total > _MOST_CLASSES:
        class_heading = f"The {_MOST_CLASSES} weakest of {total:,} classes"
    return {
        "name": entry["name"],
        "matrix": _matrix(entry),
        "confusions": classes.confusion_lines(entry, _MOST_CONFUSIONS),
        "class_heading": class_heading,
        "classes": classes.class_lines(entry, _MOST_CLASSES),
        "wrong_heading": classes.wrong_heading(entry, _MOST_WRONG_ROWS),
        "wrong": [
            [row["row"], one_line(row["prompt"], _LONGEST_TEXT), classes.mistake(row, "\n")]
            for row in entry["wrong"][:_MOST_WRONG_ROWS]
        ],
    }


def _matrix(entry: Entry) -> Matrix:
    labels = _matrix_labels(entry)
    place = {label: number for number, label in enumerate(labels)}
    cells = []
    for expected, line in entry["confusion"].items():
        for predicted, rows in line.items():
            if expected in place and predicted in place:
                title = f"{classes.short(expected)} as {classes.short(predicted)}: {rows:,}"
                share = rows / sum(line.values())
                cells.append(Cell(place[expected], place[predicted], rows, share, title))
    caption = (
        "A line is an expected label, and a column a predicted one. The darker a square, the"
        " larger its share of the line's rows."
    )
    if len(labels) < len(entry["classes"]):
        caption += (
            f" These are the {len(labels)} most confused of {len(entry['classes']):,} classes."
        )
    return Matrix(caption, [classes.short(label, _LABEL_CHARACTERS) for label in labels], cells)


def _matrix_labels(entry: Entry) -> list[str]:
    """Return all labels, or if they are too many, those of the commonest confusions."""
    confused = [label for pair, _ in classes.confusions(entry).most_common() for label in pair]
    return sorted(list(dict.fromkeys([*confused, *entry["classes"]]))[:_MOST_IN_MATRIX])
