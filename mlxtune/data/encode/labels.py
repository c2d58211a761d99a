"""A classifier's labels: how a cell is written as one, and whether a row's answer is one."""

from collections.abc import Collection
from typing import Any

from mlxtune.data.encode.errors import RecordError
from mlxtune.errors import format_list, near_miss
from mlxtune.text import one_line


def as_label(value: Any) -> Any:
    """Return a cell as the model is taught to write it. A null is a row without a label."""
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
