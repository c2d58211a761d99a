"""Validation rows that a program has passed, as a file by which the run can be scored later."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mlxtune.data.encode.labels import ClassIndex
from mlxtune.data.read.text import WrittenFloat
from mlxtune.data.sets import RowSet


def as_jsonl(sets: Sequence[RowSet]) -> str:
    """Return a line for each row of these sets. There are none unless a file can hold them all."""
    lines = []
    for rows in sets:
        if rows.encoder.packing or rows.encoder.model.image_registry:
            return ""
        for index in range(len(rows)):
            part, line = rows.place(index)
            if part.sequence is None:
                return ""
            try:
                record = _plain(part.sequence[line], rows.encoder.format.answers_are_labels)
                lines.append(json.dumps(record) + "\n")
            except (TypeError, RecursionError):  # It is an Example, or holds a program's object.
                return ""
    return "".join(lines)


def _plain(value: Any, names_classes: bool) -> Any:
    """Return a value in a form that is trained alike once it has been through JSON."""
    if isinstance(value, Mapping):
        return {key: _plain(item, names_classes) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, names_classes) for item in value]
    if isinstance(value, ClassIndex) and names_classes:
        return value.name
    return value.text if isinstance(value, WrittenFloat) else value
