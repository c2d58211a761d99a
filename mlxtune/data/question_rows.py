"""Recognize the rows that `mlxtune questions` writes."""

from collections.abc import Mapping
from typing import Any

from mlxtune.data.encode.forms import TEACHER_CONTEXT

QUESTION_FIELDS = (TEACHER_CONTEXT, "source")


def is_about_a_passage(record: Any) -> bool:
    """Tell whether a record has a passage, and names the document that this comes from."""
    return isinstance(record, Mapping) and all(record.get(key) for key in QUESTION_FIELDS)
