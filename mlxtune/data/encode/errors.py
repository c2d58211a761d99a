"""What is wrong with a record."""

from collections.abc import Sequence

from mlxtune.errors import InputError


class RecordError(Exception):
    """What is wrong with a record and how to mend it. The caller knows where it is."""


class TemplateError(InputError):
    """A row needs another chat template than the run has."""


class Refusal(str):
    """A notice that the row would not train as it was meant. No new run goes on with such a row."""

    error: type[InputError] = InputError


class LostToTemplate(Refusal):
    """The chat template leaves out a part of the row that the model has to see or learn."""

    error = TemplateError


class UnusedColumns(str):
    """A notice that also has the `names` of the fields that it is about."""

    names: Sequence[str] = ()
