"""Rows that list several right `answers`, as SQuAD and other sets of questions do."""

from collections.abc import Mapping
from typing import Any


def gold_answers(columns: Mapping[str, Any]) -> list[str]:
    """Return a row's `answers`: a list of texts, or SQuAD's `{"text": [...]}`, or else nothing."""
    answers = columns.get("answers")
    if isinstance(answers, Mapping):
        answers = answers.get("text")
    if not isinstance(answers, list | tuple):
        return []
    # SQuAD's original files have an object for each answer.
    texts = [each.get("text") if isinstance(each, Mapping) else each for each in answers]
    return [str(text) for text in texts if isinstance(text, str | int | float) and text != ""]
