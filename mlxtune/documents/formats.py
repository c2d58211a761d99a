"""Get the text out of a file. No reader follows a link, to the network or to another file."""

from pathlib import Path

from mlxtune.decoding import check_text, decoded
from mlxtune.documents.document import Document, Section, UnreadableError
from mlxtune.documents.html import declared_encoding, from_html
from mlxtune.documents.markdown import from_markdown
from mlxtune.documents.pdf import read_pdf
from mlxtune.documents.word import read_word
from mlxtune.errors import InputError


def read_document(path: Path) -> Document:
    """Read a file in the format that its suffix names, or raise `UnreadableError`."""
    try:
        if not path.stat().st_size:
            raise UnreadableError("is empty.")
        document = _read(path)
    except OSError as error:
        raise UnreadableError(f"cannot be opened ({error.strerror}).") from None
    if not any(section.heading or section.text.strip() for section in document.sections):
        raise UnreadableError("has no text. Pictures, and what a script would write, are not read.")
    return document


def _read(path: Path) -> Document:
    match path.suffix.lower():
        case ".pdf":
            return read_pdf(path)
        case ".docx":
            return read_word(path)
        case ".html" | ".htm":
            return from_html(_text(path, declared_encoding(path)), path)
        case ".txt":
            return Document([Section(_text(path))])
        case _:
            return from_markdown(_text(path))


def _text(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            return check_text(decoded(file, encoding).read(), path.name, 1)
    except InputError as error:
        raise UnreadableError(f"is not read. {error}") from None
    except UnicodeError:
        raise UnreadableError("is not read, as it is not UTF-8 text. Save it as UTF-8.") from None
