"""What is wrong with a record."""

from mlxtune.errors import InputError


class RecordError(Exception):
    """What is wrong with a record and how to mend it. The caller knows where it is."""


class TemplateError(InputError):
    """A row needs another chat template than the run has."""


class TooLongError(RecordError):
    """A row or a prompt needs more tokens than the run allows."""

    def __init__(self, length: int, limit: int) -> None:
        super().__init__(
            f"it needs {length:,} tokens, but the limit is {limit:,}. Shorten it, or raise"
            " max_seq_length."
        )
        self.length = length
        self.limit = limit
