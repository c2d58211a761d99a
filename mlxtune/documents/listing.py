"""Find the documents in a folder and its subfolders, without opening any."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mlxtune.errors import InputError, format_list
from mlxtune.places import SETTINGS_FILE
from mlxtune.text import printable

DOCUMENT_SUFFIXES = (".md", ".markdown", ".txt", ".html", ".htm", ".pdf", ".docx")
OLD_FORMATS = {
    ".doc": "is in Word's old format, which is not read. Save it as .docx.",
    ".odt": "is an OpenDocument file, which is not read. Save it as .docx.",
    ".pages": "is a Pages file, which is not read. In Pages, choose File > Export To > Word.",
    ".rtf": "is rich text, which is not read. Save it as .docx, as TextEdit can.",
    ".rtfd": "is rich text, which is not read. Save it as .docx, as TextEdit can.",
}
MAX_FOLDER_DEPTH = 30

_HIDDEN_STARTS = (".", "~$")  # The second is that of Word's lock files.


@dataclass
class Listing:
    """What is at `path`, which is a folder or one file.

    `files` are the documents, in the same order on every system. `unreadable` has a sentence for
    each that is known not to be readable, and `passed_over` has everything else.
    """

    path: Path
    files: list[Path] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)
    passed_over: list[Path] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path.is_file() else self.path

    def source(self, file: Path) -> str:
        """Return a file's path within the folder, spelled alike on every system."""
        return _spelling(file.relative_to(self.folder).as_posix())

    def note_on_passed_over(self) -> str:
        names = format_list([self.source(file) for file in self.passed_over])
        return f"Passed over in {self.path}, as hidden, repeated or not documents: {names}."


def list_documents(path: Path) -> Listing:
    """Sort what is at `path`. Links are followed, and what they lead to is listed once."""
    listing = Listing(path)
    if not path.is_dir():
        _add_file(listing, path)
        return listing
    seen = {path.resolve(), *path.resolve().parents}
    links = list(_add_folder(listing, path, seen))
    while links:  # They come last, so that a file is known by its own name if it has one here.
        links += _add(listing, links.pop(0), seen)
    listing.files.sort(key=listing.source)
    return listing


def _add_folder(listing: Listing, folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Add a folder's contents, and yield the links among them."""
    if len(folder.relative_to(listing.path).parts) > MAX_FOLDER_DEPTH:
        raise InputError(
            f"{folder}: folders of documents may be nested {MAX_FOLDER_DEPTH} deep. Move it up."
        )
    try:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: _spelling(entry.name))
    except OSError as error:
        listing.unreadable[folder] = f"cannot be opened ({error.strerror}). Check its permissions."
        return
    for entry in entries:
        if entry.name.startswith(_HIDDEN_STARTS):
            listing.passed_over.append(folder / entry.name)
        elif entry.is_symlink():
            yield folder / entry.name
        else:
            yield from _add(listing, folder / entry.name, seen)


def _add(listing: Listing, path: Path, seen: set[Path]) -> Iterator[Path]:
    # Unlike the methods of Path, these raise neither for a loop of links nor for permissions.
    target = Path(os.path.realpath(path))
    is_a_run = os.path.exists(path / SETTINGS_FILE)  # noqa: PTH110
    is_folder = os.path.isdir(path)  # noqa: PTH112
    is_special = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113
    if target in seen or is_a_run or (is_special and not is_folder):
        listing.passed_over.append(path)
    elif is_folder and path.suffix.lower() not in OLD_FORMATS:  # Those may be folders on a Mac.
        seen.add(target)
        yield from _add_folder(listing, path, seen)
    elif _add_file(listing, path):
        seen.add(target)


def _add_file(listing: Listing, file: Path) -> bool:
    """Add a file by its suffix, and tell whether it is to be read."""
    suffix = file.suffix.lower()
    if suffix in DOCUMENT_SUFFIXES:
        listing.files.append(file)
    elif suffix in OLD_FORMATS:
        listing.unreadable[file] = OLD_FORMATS[suffix]
    else:
        listing.passed_over.append(file)
    return suffix in DOCUMENT_SUFFIXES


def _spelling(name: str) -> str:
    return printable(unicodedata.normalize("NFC", name))
