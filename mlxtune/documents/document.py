"""The text of one file, whatever its format was."""

from collections.abc import Sequence
from dataclasses import dataclass

LONGEST_TITLE = 200
"""In characters. A longer title or heading is read as text, since each passage would repeat it."""


@dataclass(frozen=True)
class Section:
    """A heading of some `level`, and the `text` up to the next heading of any level.

    What comes before the first heading is a section of level 0.
    """

    text: str
    level: int = 0
    heading: str = ""


@dataclass(frozen=True)
class Document:
    """A file's `sections`, and the `title` that the file states apart from them, if any.

    `left_out` tells the user of a part that gave no text. It follows the file's name.
    """

    sections: Sequence[Section]
    title: str = ""
    left_out: str = ""


class UnreadableError(Exception):
    """A file gives no text. The message follows the file's name, and says what to do."""
