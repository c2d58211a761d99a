"""The limits on a document's size. Each is held whole in memory while it is read."""

import zipfile
from pathlib import Path

from mlxtune.errors import InputError
from mlxtune.text import size

MAX_TEXT_BYTES = 20 * 10**6
"""Of a file of Markdown, text or HTML, and of a Word file's XML once it is unpacked."""

MAX_FILE_BYTES = 200 * 10**6
"""Of a PDF or a Word file, which is mostly pictures if it is large."""

MAX_ELEMENT_DEPTH = 200
"""Of the elements in HTML or a Word file, within each other."""


def check_size(file: Path) -> None:
    """Refuse a file that is too large, without reading it."""
    suffix = file.suffix.lower()
    limit = MAX_FILE_BYTES if suffix in (".pdf", ".docx") else MAX_TEXT_BYTES
    try:
        if (found := file.stat().st_size) > limit:
            raise _too_large(file, f"has {size(found)}", limit)
        if suffix == ".docx" and (found := _unpacked_bytes(file)) > MAX_TEXT_BYTES:
            raise _too_large(file, f"unpacks to {size(found)} without its pictures", MAX_TEXT_BYTES)
    except (OSError, zipfile.BadZipFile, NotImplementedError, UnicodeError):
        pass  # Reading it will say why.


def _unpacked_bytes(file: Path) -> int:
    """Return the size of what is read of a Word file. No member unpacks to more than it states."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    return sum(each.file_size for each in members if each.filename.endswith((".xml", ".rels")))


def _too_large(file: Path, fact: str, limit: int) -> InputError:
    return InputError(
        f"{file} {fact}, and the limit is {size(limit)}. Split it into several files, or move it"
        " out of the folder."
    )
