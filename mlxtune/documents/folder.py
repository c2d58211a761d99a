"""Read a folder of documents as passages, one document at a time."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mlxtune import data_files, notices
from mlxtune.documents.document import UnreadableError
from mlxtune.documents.limits import check_size
from mlxtune.documents.listing import DOCUMENT_SUFFIXES, OLD_FORMATS, Listing, list_documents
from mlxtune.documents.passage import Passage
from mlxtune.errors import InputError, first_line

PASSAGE_CHARACTERS = 1000
READING_VERSION = 1
"""Is raised when the same files give other passages, so that cached rows are made again."""

Warn = Callable[[str, str], None]
"""Takes the key and the words of a note, as `notices.warn` does."""

_ABOUT_THE_FOLDER = re.compile(r"readme|licen[cs]e|changelog", re.IGNORECASE)
_REASONS_IN_AN_ERROR = 3


def is_documents(path: str | Path) -> bool:
    """Tell whether `data` that names this path is read as documents, and not as rows.

    A `.txt` file is rows, and so is a folder that has a data set. A README among files that are
    not documents does not make a folder one of documents.
    """
    path = Path(path)
    if not path.is_dir():
        suffix = path.suffix.lower()
        return path.is_file() and suffix in DOCUMENT_SUFFIXES and suffix not in data_files.SUFFIXES
    if data_files.has_data_set(path):
        return False
    listing = list_documents(path)
    found = [*listing.files, *(f for f in listing.unreadable if f.suffix.lower() in OLD_FORMATS)]
    if any(not file.name.startswith(".") for file in listing.passed_over):
        found = [file for file in found if not _ABOUT_THE_FOLDER.match(file.name)]
    return bool(found)


def documents_beside_rows(path: Path) -> list[str]:
    """Name the documents that are not read because their folder also has a data set.

    Beside a file named `train`, documents are taken to be about the data, as a README always is.
    """
    if not path.is_dir() or not data_files.has_data_set(path):
        return []
    if data_files.named_for_split(path, "train"):
        return []
    listing = list_documents(path)
    return [
        listing.source(file)
        for file in listing.files
        if is_documents(file) and not _ABOUT_THE_FOLDER.match(file.name)
    ]


def read_passages(path: str | Path, characters: int = PASSAGE_CHARACTERS) -> Iterator[Passage]:
    """Yield the passages of a folder's documents, or of one file, always in the same order.

    The text of each has up to so many `characters`. What is not read is named in a notice, and it
    is an error if no passage is left.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"data: there is no folder or file {path}. Check the path.")
    return passages_of(list_documents(path), characters)


def passages_of(
    listing: Listing, characters: int = PASSAGE_CHARACTERS, warn: Warn = notices.warn
) -> Iterator[Passage]:
    """Yield the passages of the listed documents, and `warn` of all that is not read."""
    try:
        from mlxtune.documents.formats import read_document
        from mlxtune.documents.splitting import split
    except ImportError as error:
        raise InputError(
            f"Reading documents needs more packages ({first_line(error)}). Install them:"
            " pip install 'mlxtune[documents]'"
        ) from None

    for file in listing.files:
        check_size(file)
    if listing.passed_over and listing.path.is_dir():
        warn("files-passed-over", listing.note_on_passed_over())
    reasons = [f"{file} {reason}" for file, reason in listing.unreadable.items()]
    for reason in reasons:
        warn("unreadable-document", reason)
    has_text = False
    for file in listing.files:
        try:
            document = read_document(file)
        except UnreadableError as error:
            reasons.append(f"{file} {error}")
            warn("unreadable-document", reasons[-1])
            continue
        if document.left_out:
            warn("document-partly-read", f"{file} {document.left_out}")
        has_text = True
        yield from split(document, listing.source(file), characters)
        del document  # Before the next is read.
    if not has_text:
        raise _no_text(listing.path, reasons)


def _no_text(path: Path, reasons: list[str]) -> InputError:
    why = " ".join(reasons[:_REASONS_IN_AN_ERROR])
    if not reasons:
        why = f"Documents are files that end in {', '.join(DOCUMENT_SUFFIXES)}."
    elif len(reasons) > _REASONS_IN_AN_ERROR:
        why += f" In all, {len(reasons):,} files gave no text."
    return InputError(f"data: there is no text to read in {path}. {why}")
