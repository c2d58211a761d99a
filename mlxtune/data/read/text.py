"""What the readers of text files share: decoding, and the limits on a row."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

from mlxtune.errors import InputError

MAX_ROW_CHARACTERS = 4_000_000
MAX_DEPTH = 50

Records = Iterator[tuple[int, Any]]
"""Each record with its line, or in a table without lines its number."""


class WrittenFloat(float):
    """A number that remembers its spelling, as an answer of 19.90 is not one of 19.9."""

    def __init__(self, text: str) -> None:
        self.text = text


def decoded(file: IO[bytes]) -> IO[str]:
    """Read a file as text, in the encoding that its first bytes show.

    Bytes that are not text survive as surrogates, so that `check_text` can name their line.
    """
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape")


def check_text(text: str, name: str, line: int) -> str:
    """Return a text that starts on `line`, unless it has a NUL or bytes that are not text."""
    try:
        text.encode()
    except UnicodeError as error:
        line += text.count("\n", 0, getattr(error, "start", 0))
        raise not_text(f"{name}:{line}") from None
    if "\0" in text:
        raise InputError(
            f"{name}:{line}: there is a NUL character here. Remove it, or check that this is text."
        )
    return text


def not_text(where: str) -> InputError:
    return InputError(f"{where}: this is not UTF-8 text. Save the file as UTF-8.")


def too_large(where: str) -> InputError:
    return InputError(f"{where}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split it.")


def lines(file: IO[str], name: str) -> Iterator[str]:
    """Yield a file's lines, checked, and never read more of one than a row may hold."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise too_large(f"{name}:{number}")
        yield check_text(line, name, number)


def read_plain(file: IO[bytes], name: str, field: str) -> Records:
    """Read each line that is not blank as a record with this one `field`."""
    for number, line in enumerate(lines(decoded(file), name), 1):
        if line.strip():
            yield number, {field: line.rstrip().removeprefix("\ufeff")}
