"""Notices about rows. One is found in a single row, and said once for all rows that have it."""

from collections.abc import Sequence
from typing import ClassVar

import xxhash

from mlxtune.data.encode.errors import TemplateError
from mlxtune.errors import InputError


class RowNotice(str):
    """A sentence with the field `{rows}`, which `about` fills in.

    What becomes of a row depends on the class of its notice, and never on the words.
    """

    @property
    def key(self) -> str:
        """The same for all rows that have this notice."""
        return key_of_note(self)

    def about(self, rows: str) -> str:
        """Return the sentence for these rows, such as "3 rows (train.jsonl:1, 5, 9)"."""
        # Not `format`, since other braces in the sentence may come from the user's data.
        return self.replace("{rows}", rows, 1)


class Refusal(RowNotice):
    """A notice that the row would not train as it was meant. No new run goes on with such a row."""

    error: ClassVar[type[InputError]] = InputError


class LostToTemplate(Refusal):
    """The chat template leaves out a part of the row that the model has to see or learn."""

    error = TemplateError


class UnusedColumns(RowNotice):
    """A notice that also has the `names` of the fields that it is about."""

    names: Sequence[str] = ()


def key_of_note(note: str) -> str:
    """Return the key under which a run's record lists a note that has been given."""
    return xxhash.xxh32_hexdigest(ascii(note).encode())
