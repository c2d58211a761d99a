"""The text of one file, whatever its format was."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Document:
    """A file's `text`, and the `title` that the file states apart from it, if any.

    `blank_pages` are the numbers of a PDF's pages that gave no text.
    """

    text: str
    is_markdown: bool
    title: str = ""
    blank_pages: tuple[int, ...] = ()


class UnreadableError(Exception):
    """A file gives no text. The message follows the file's name, and says what to do."""
