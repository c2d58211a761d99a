"""A classifier's labels: how a cell is written as one, and whether a row's answer is one."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from mlxtune.data.encode.errors import RecordError
from mlxtune.errors import format_list, near_miss
from mlxtune.text import one_line


class ClassIndex(int):
    """A value of a `datasets.ClassLabel`. A classifier is taught its `name`, and not its number."""

    name = ""


def with_class_names(row: dict[Any, Any], schema: Any) -> dict[Any, Any]:
    """Give the numbers in a row their names, if its Arrow `schema` has a `ClassLabel`."""
    described = (getattr(schema, "metadata", None) or {}).get(b"huggingface")
    for column, names in _class_names(described).items() if described else ():
        number = row.get(column)
        if type(number) is int and number < len(names):
            row[column] = ClassIndex(number)
            row[column].name = names[number] if number >= 0 else ""  # -1 stands for no label.
    return row


@lru_cache(maxsize=8)
def _class_names(described: bytes) -> dict[str, list[str]]:
    """Read the names of each `ClassLabel` from what `datasets` stores with a table."""
    try:
        features = json.loads(described)["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def as_label(value: Any) -> Any:
    """Return a cell as the model is taught to write it. A null is a row without a label."""
    if isinstance(value, ClassIndex):
        return value.name
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value


def check_label(label: str, classes: Collection[str]) -> None:
    """Refuse a label that is not among the `classes`. A row without one is skipped elsewhere."""
    if label in classes or not label.strip():
        return
    spellings = {name.lower(): name for name in classes}
    meant = near_miss(label.lower(), spellings)
    if meant:
        hint = f"Did you mean {quoted(spellings[meant])}?"
    else:
        hint = f"They are {format_list([quoted(name) for name in classes])}."
    raise RecordError(
        f"the answer {quoted(label)} is not one of the classes. {hint} Correct or remove the row,"
        " or list that label in classes."
    )


def quoted(label: str) -> str:
    """Write a label for a message, so that the spaces at its ends can be seen."""
    return f'"{one_line(label, 80)}"'
