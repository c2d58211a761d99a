"""Recognize a table of texts and their labels by what its columns hold."""

import shlex
from collections.abc import Sequence

from mlxtune.config import Config
from mlxtune.config.yaml_file import yaml_value
from mlxtune.data.encode.marks import MARKS
from mlxtune.data.encode.record import ANSWER_NAMES, PROMPT_NAMES
from mlxtune.drafting.survey import ColumnSurvey, Survey

# Fields that mean something of their own in any row.
RESERVED = (*MARKS, "system", "tools", "chat_template_kwargs", "history", "image", "images")


def label_columns(config: Config, survey: Survey) -> list[ColumnSurvey]:
    """Return the columns that may hold the labels. A name such as `label` wins over other names.

    There are none if the table has a column of answers that are not labels.
    """
    columns = _free_columns(config, survey)
    if "completion_feature" in config.model_fields_set or "completion" in survey:
        named = [each for each in columns if each.key == config.completion_feature.lower()]
        return [each for each in named if _may_be_labels(each, config)]
    named = [each for each in columns if each.key in ANSWER_NAMES and len(each.values) > 1]
    if not all(_may_be_labels(each, config) for each in named):
        return []
    others = [each for each in columns if each.key not in PROMPT_NAMES and not each.is_bookkeeping]
    found = named or [each for each in others if each.has_classes]
    in_words = [_in_words(each, others) for each in found]
    return list({each.key: each for each in in_words}.values())


def text_columns(config: Config, survey: Survey, labels: ColumnSurvey) -> list[ColumnSurvey]:
    """Return the columns that hold what is to be classified. There are none if that is unclear."""
    if "prompt" in survey:
        return [survey["prompt"]]
    others = other_columns(config, survey, labels)
    texts = [each for each in others if each.has_texts]
    if len(texts) > 1:
        texts = [each for each in texts if each.cells == survey.rows]
    return texts or (others if len(others) == 1 else [])


def other_columns(config: Config, survey: Survey, labels: ColumnSurvey) -> list[ColumnSurvey]:
    """Return the columns that a prompt could be made of. None of them gives the label away."""
    return [
        each
        for each in _free_columns(config, survey)
        if each is not labels and not each.is_bookkeeping and not each.repeats(labels)
    ]


def prompt_flag(names: Sequence[str]) -> str:
    """Return the flag that makes the prompt of these columns."""
    needs_brackets = len(names) > 1 or "," in names[0]
    return (
        f"--prompt-feature {shlex.quote(yaml_value(list(names)) if needs_brackets else names[0])}"
    )


def _free_columns(config: Config, survey: Survey) -> list[ColumnSurvey]:
    """Return the columns that have no other use yet."""
    taken = {*RESERVED, *config.unused_columns, *config.features.prompt_columns}
    taken = {name.lower() for name in (*taken, config.features.prompt_feature)}
    return [column for column in survey.columns.values() if column.key not in taken]


def _may_be_labels(column: ColumnSurvey, config: Config) -> bool:
    return column.has_classes or config.is_classifier


def _in_words(labels: ColumnSurvey, others: list[ColumnSurvey]) -> ColumnSurvey:
    """Return the column that names these labels, if they are numbers and there is one."""
    if not labels.has_numbers:
        return labels
    names = (each for each in others if each.repeats(labels) and not each.has_numbers)
    return next(names, labels)
