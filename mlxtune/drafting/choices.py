"""Ask the user to choose, where a set's columns can be read in several ways."""

import shlex
from collections.abc import Sequence

from mlxtune import errors
from mlxtune.config.flags import flag_of
from mlxtune.config.yaml_file import yaml_value
from mlxtune.drafting.survey import Survey
from mlxtune.errors import InputError, format_list

MOST_CHOICES = 6

Choice = dict[str, str | Sequence[str]]
"""Settings that would settle the question."""


def each_as(key: str, columns: Sequence[str]) -> list[Choice]:
    """Return a choice for each column, which names it in the setting `key`."""
    return [{key: name} for name in columns]


def ambiguous(survey: Survey, what: str, choices: Sequence[Choice]) -> InputError:
    """Return the error that lists the choices, as flags or as Python's keywords."""
    columns = format_list([column.name for column in survey.columns.values()], 10)
    if errors.on_command_line:
        remedy = "Nothing was written. Run the command again"
        lines = map(_as_flags, choices)
    else:
        remedy = "Call init again"
        lines = map(_as_keywords, choices)
    listed = "".join(f"\n  {line}" for line in lines)
    return InputError(
        f"{survey.name} has the columns {columns}, and they do not show {what}. {remedy} with one"
        f" of these:{listed}"
    )


def _as_flags(choice: Choice) -> str:
    words = []
    for key, value in choice.items():
        if isinstance(value, str) and key == "prompt_feature" and "," in value:
            value = [value]  # Otherwise the comma would part two names.
        if not isinstance(value, str):
            is_plain = not any(mark in name for name in value for mark in ",[")
            value = ",".join(value) if is_plain else yaml_value(list(value))
        words += [flag_of(key), value]
    return shlex.join(words)


def _as_keywords(choice: Choice) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in choice.items())
