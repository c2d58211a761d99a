"""The output of `mlxtune questions`, which is also all that the command remembers.

A passage is done if the file has a row with it. Rows whose passage is not in the documents wait in
a file beside it, and return if the passage does.
"""

import json
import shutil
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from mlxtune import notices
from mlxtune.atomic import flush, replacing
from mlxtune.data.read.json_rows import read_json
from mlxtune.data.read.text import MAX_ROW_CHARACTERS
from mlxtune.decoding import not_text
from mlxtune.documents.passage import Passage
from mlxtune.errors import InputError

Record = dict[str, Any]

_ROW_OPENING = b'{"messages": [{"role": "user", "content": "'
_LONGEST_ESCAPE = len(r"\u0000")


def digest(text: str) -> int:
    """Return a number that stands for a text, so that the texts need not stay in memory."""
    composed = unicodedata.normalize("NFC", text)  # Programs differ in how they save accents.
    return xxhash.xxh3_128_intdigest(composed.encode(errors="surrogatepass"))


def passage_of(row: Record) -> int | None:
    """Return the digest of a row's passage, or None for a row that the user added."""
    context = row.get("teacher_context")
    is_written = context and isinstance(context, str) and isinstance(row.get("source"), str)
    return digest(row["teacher_context"]) if is_written else None


class QuestionsFile:
    """The rows at `path`, and those that are `outdated`. Hold the lock while you use it.

    In its methods, `sources` has the document of each present passage, by the passage's digest.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outdated = path.with_name(path.name + ".outdated")
        self._is_plain = False

    def rows(self) -> Iterator[Record]:
        return _read(self.path)

    def check_belongs_to(self, sources: Mapping[int, str], data: str) -> None:
        """Refuse a file of another kind, or about other documents, before anything changes."""
        if self._start_of_torn_line() == 0:
            return
        names = set(sources.values())
        other_source = None
        has_rows = False
        for row in chain(self.rows(), _read(self.outdated)):
            has_rows = True
            if passage := passage_of(row):
                if passage in sources or row["source"] in names:
                    return
                other_source = row["source"]
        if other_source is not None:
            raise InputError(
                f"{self.path} has questions about other documents, such as {other_source}, and none"
                f" about those in {data}. Check the data's path, or name another output."
            )
        if has_rows:
            raise InputError(
                f"{self.path} exists, and has no questions that mlxtune wrote. Name another output."
            )

    def remove_torn_line(self) -> int | None:
        """Set aside a last line that a crash cut off, and return the passage of the row before it.

        That passage may lack some of its rows.
        """
        start = self._start_of_torn_line()
        if start is None:
            return None
        with self.path.open("r+b") as file:
            file.seek(start)
            torn = {"incomplete_line": file.read().decode(errors="replace")}
            self._replace(self.outdated, chain(_read(self.outdated), [torn]))
            file.truncate(start)
        notices.warn(
            "incomplete-line",
            f"The last line of {self.path} was incomplete, and is now in {self.outdated}.",
        )
        passage = None
        for row in self.rows():
            passage = passage_of(row)
        return passage

    def set_aside(self, sources: Mapping[int, str]) -> int:
        """Move out the rows whose passage has changed or is gone, and return how many they are."""

        def is_outdated(row: Record) -> bool:
            passage = passage_of(row)
            return passage is not None and passage not in sources

        return self._move(is_outdated, self.path, self.outdated)

    def bring_back(self, sources: Mapping[int, str]) -> int:
        """Move in the rows whose passage has returned, and return how many they are."""
        moved = self._move(lambda row: passage_of(row) in sources, self.outdated, self.path)
        if moved and not self.outdated.stat().st_size:
            self.outdated.unlink()
        return moved

    def follow_renames(self, sources: Mapping[int, str]) -> None:
        """Give each row the `source` in which its passage is now."""

        def renamed(row: Record) -> Record:
            passage = passage_of(row)
            return row | {"source": sources[passage]} if passage and passage in sources else row

        if any(renamed(row) != row for row in self.rows()):
            self._replace(self.path, map(renamed, self.rows()))

    def append(self, passage: Passage, pairs: Sequence[tuple[str, str]]) -> None:
        """Add a passage's questions and answers in one write, and wait until they are on disk."""
        if not self._is_plain:  # It may be missing, or saved in UTF-16 or as an array.
            self._replace(self.path, self.rows())
            self._is_plain = True
        lines = b"".join(_line(_row(passage, *pair)) for pair in pairs)
        with self.path.open("a+b", buffering=0) as file:
            end = file.tell()
            file.seek(max(0, end - 1))
            if file.read() not in (b"", b"\n"):  # An editor has saved it meanwhile.
                lines = b"\n" + lines
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except BaseException:  # On a full disk, half a passage would count as done.
                file.truncate(end)
                raise
        flush(self.path)

    def _start_of_torn_line(self) -> int | None:
        """Return where the last line starts, if it is only the start of a written row."""
        if not self.path.exists():
            return None
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            file.seek(max(0, size - MAX_ROW_CHARACTERS))
            line = file.read().rpartition(b"\n")[2]
        return size - len(line) if _is_start_of_a_row(line) else None

    def _move(self, is_moved: Callable[[Record], bool], origin: Path, target: Path) -> int:
        """Move rows, so that a crash leaves them in both files, and the next move ends the job."""
        moved = sum(map(is_moved, _read(origin)))
        if moved:
            present = {digest(json.dumps(row)) for row in _read(target)}
            arriving = (
                row
                for row in _read(origin)
                if is_moved(row) and digest(json.dumps(row)) not in present
            )
            self._replace(target, chain(_read(target), arriving))
            self._replace(origin, (row for row in _read(origin) if not is_moved(row)))
        return moved

    def _replace(self, path: Path, rows: Iterable[Record]) -> None:
        with replacing(path) as partial, partial.open("wb") as file:
            if self.path.exists():  # The documents may be private.
                shutil.copymode(self.path, partial)
            file.writelines(map(_line, rows))


def _read(path: Path) -> Iterator[Record]:
    if not path.exists():
        return
    with path.open("rb") as file:
        try:
            for line, row in read_json(file, str(path)):
                if not isinstance(row, dict):
                    raise InputError(
                        f'{path}:{line}: a row should be an object, such as {{"messages": [...]}}.'
                        " Correct it, or name another output."
                    )
                yield row
        except UnicodeError:
            raise not_text(str(path)) from None


def _row(passage: Passage, question: str, answer: str) -> Record:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "teacher_context": passage.with_title, "source": passage.source}


def _line(row: Record) -> bytes:
    # Half of a surrogate pair, as in a file's name that is not UTF-8, becomes JSON's escape for it.
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _is_start_of_a_row(line: bytes) -> bool:
    """Tell a row that just ends too soon from a whole one, and from one with a typing mistake."""
    if not line or not _ROW_OPENING.startswith(line[: len(_ROW_OPENING)]):
        return False
    text = line.decode(errors="replace")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg.startswith(r"Invalid \uXXXX"):
            return error.pos >= len(text) - _LONGEST_ESCAPE
        return error.msg.startswith("Unterminated") or error.pos == len(text)
    except (ValueError, RecursionError):  # The reader of rows explains these.
        return False
    return False
