"""A classifier's rows by class: which classes there are, and what looks wrong about them."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.labels import quoted
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.pipeline import plain_opener
from mlxtune.data.read.sources import Part
from mlxtune.data.sets import RowSet
from mlxtune.errors import InputError, format_list
from mlxtune.rows import Identity
from mlxtune.text import count

MOST_CLASSES = 1000
"""The most that are taken from the data. More are unlikely to be labels, unless they are listed."""
_FEW_ROWS = 5


class LabelledRow(NamedTuple):
    origin: str
    label: str
    identity: Identity


def labelled_rows(parts: Sequence[Part], encoder: Encoder) -> Iterator[LabelledRow]:
    """Yield each record that has a label. Nothing is tokenized."""
    for part in parts:
        for line, record in part.records(plain_opener):
            try:
                label, identity = encoder.label_of(record, part.features, part.folder)
            except RecordError as error:
                raise InputError(f"{part.origin(line)}: {error}") from None
            if label.strip():
                yield LabelledRow(part.origin(line), label, identity)


def find_classes(parts: Sequence[Part], encoder: Encoder, known: Iterable[str]) -> tuple[str, ...]:
    """Return the labels of these parts together with the `known` ones, in order."""
    labels = set(known)
    for row in labelled_rows(parts, encoder):
        labels.add(row.label)
        if len(labels) > MOST_CLASSES:
            raise InputError(
                f"classes is auto, but {parts[0].name} has more than {MOST_CLASSES:,} different"
                " answers. Check completion_feature, or list the classes."
            )
    if len(labels) < 2:
        raise InputError(
            f"A classifier needs at least two classes, but {parts[0].name} has {len(labels)}."
            " Check completion_feature, or add rows of the others."
        )
    return tuple(sorted(labels, key=_numbers_in_order))


def labels_of(rows: RowSet) -> list[str]:
    """Return the label of each row of a set. It is empty for one that a program has varied."""
    found = labelled_rows(rows.store.parts, rows.encoder)
    by_content = {row.identity.whole: row.label for row in found}
    return [by_content.get(content, "") for content in rows.identities()[:, 1].tolist()]


def class_numbers(rows: RowSet) -> np.ndarray:
    """Return a number for each row of a set, which is the same for the rows of one class."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels_of(rows)], int)


def doubts(rows: Iterable[LabelledRow], classes: Sequence[str]) -> dict[str, str]:
    """Return a note, by its key, for each thing that looks wrong about the training rows."""
    rows = list(rows)
    counts = Counter(row.label for row in rows)
    notes = {
        "classes-alike": _about_spellings(rows, counts, classes),
        "classes-with-few-rows": _about_small_classes(counts, classes),
        "labels-conflict": _about_conflicts(rows),
    }
    return {key: note for key, note in notes.items() if note}


def _about_spellings(rows: list[LabelledRow], counts: Counter[str], classes: Sequence[str]) -> str:
    by_spelling = defaultdict(list)
    for label in classes:
        by_spelling[_plain(label)].append(label)
    first_origins = {row.label: row.origin for row in reversed(rows)}

    def described(label: str) -> str:
        first = f", first at {first_origins[label]}" if counts[label] else ""
        return f"{quoted(label)} ({count(counts[label], 'row')}{first})"

    groups = [
        " beside ".join(map(described, sorted(labels, key=lambda label: counts[label])))
        for labels in by_spelling.values()
        if len(labels) > 1
    ]
    if not groups:
        return ""
    return (
        "Some labels differ only in case, spaces or punctuation, and are taught as different"
        f" classes: {_first_few(groups)}. If they mean the same, give them one spelling."
    )


def _about_small_classes(counts: Counter[str], classes: Collection[str]) -> str:
    small = sorted(
        (label for label in classes if counts[label] < _FEW_ROWS), key=lambda label: counts[label]
    )
    if not small:
        return ""
    listed = format_list([f"{quoted(label)} ({counts[label]})" for label in small], 10)
    return (
        f"Some classes have fewer than {_FEW_ROWS} rows, which is little to learn from: {listed}."
        " Add rows, or merge those classes with others."
    )


def _about_conflicts(rows: list[LabelledRow]) -> str:
    by_prompt: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for row in rows:
        by_prompt[row.identity.prompt].setdefault(row.label, row.origin)
    conflicts = [
        " and ".join(f"{quoted(label)} at {origin}" for label, origin in origins.items())
        for origins in by_prompt.values()
        if len(origins) > 1
    ]
    if not conflicts:
        return ""
    texts = "1 text has" if len(conflicts) == 1 else f"{len(conflicts):,} texts have"
    return f"{texts} more than one label: {_first_few(conflicts)}. Keep one label for each text."


def _first_few(cases: list[str], shown: int = 5) -> str:
    more = [f"and {len(cases) - shown:,} more"] if len(cases) > shown else []
    return "; ".join([*cases[:shown], *more])


def _plain(label: str) -> str:
    """Return a label without its case, spaces and punctuation. A number keeps its value."""
    with suppress(ValueError):
        return f"the number {float(label)}"
    letters = (each for each in label.casefold() if not each.isspace() and not _is_a_mark(each))
    return "".join(letters) or label.strip()


def _is_a_mark(character: str) -> bool:
    """Tell whether a character is punctuation. The signs of C++ and C# are not."""
    return unicodedata.category(character).startswith("P") and character != "#"


def _numbers_in_order(label: str) -> tuple[float, str, str]:
    """Return a key that sorts 9 before 10, and words without regard to their case."""
    return len(label) if label.isdecimal() else math.inf, label.casefold(), label
