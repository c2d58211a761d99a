"""Read a folder of documents as passages, one document at a time."""

from collections.abc import Iterator
from pathlib import Path

from mlxtune import notices
from mlxtune.documents.document import UnreadableError
from mlxtune.documents.passage import Passage
from mlxtune.errors import InputError

SUFFIXES = (".md", ".markdown", ".txt", ".html", ".htm", ".pdf", ".docx")
PASSAGE_CHARACTERS = 1000


def read_passages(path: str | Path, characters: int = PASSAGE_CHARACTERS) -> Iterator[Passage]:
    """Yield the passages of a folder's documents, or of one file, always in the same order."""
    from mlxtune.documents.formats import read_document
    from mlxtune.documents.splitting import split

    path = Path(path)
    if not path.exists():
        raise InputError(f"data: there is no folder or file {path}. Check the path.")
    folder = path if path.is_dir() else path.parent
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.suffix.lower() not in SUFFIXES or file.name.startswith("."):
            continue
        try:
            document = read_document(file)
        except UnreadableError as error:
            notices.warn("unreadable-document", f"{file} {error}")
            continue
        for title, text in split(document, file.stem, characters):
            yield Passage(file.relative_to(folder).as_posix(), title, text)
