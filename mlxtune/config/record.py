"""What a run has found out about itself, and stores beside its settings.

Settings only name a model and a template, and what a name stands for can change. The record says
what they stood for, so that every later use of the run gets the same.
"""

from mlxtune.config.base import Settings


class BaseRecord(Settings):
    """The base model: its `commit` if it is from the Hub, and fingerprints of its files."""

    commit: str | None = None
    weights: str | None = None
    vocabulary: str | None = None


class FormatRecord(Settings):
    """The part of the prompt format that no setting holds.

    `template` is Jinja text, which is stored in a file of its own. A run of format 1 has
    `strings_by_objective`: SFT puts every string prompt into the template, and the others none.
    """

    template: str | None = None
    stop_tokens: tuple[str, ...] = ()
    strings_by_objective: bool = False


class RunRecord(Settings):
    """Empty for a run that has not begun.

    `notes` are the keys of the notes about its rows that the run has given. A run that
    `began_in_format_1` keeps the rows that it had, also those that would be refused today.
    `passed_from_python` names the arguments in which it got functions that no setting names.
    """

    base: BaseRecord = BaseRecord.model_construct()
    prompt_format: FormatRecord = FormatRecord.model_construct()
    teacher_commit: str | None = None
    notes: tuple[str, ...] = ()
    began_in_format_1: bool = False
    passed_from_python: tuple[str, ...] = ()
