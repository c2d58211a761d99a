"""Recognize the rows that `mlxtune questions` writes."""

from collections.abc import Mapping
from typing import Any

CONTEXT = "teacher_context"
QUESTION_FIELDS = (CONTEXT, "source")


def is_about_a_passage(record: Any) -> bool:
    """Tell whether a record has a passage, and names the document that this comes from."""
    return isinstance(record, Mapping) and all(record.get(key) for key in QUESTION_FIELDS)
