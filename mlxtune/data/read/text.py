"""What the readers of text files share: their lines, and the limits on a row."""

from collections.abc import Iterator
from typing import IO, Any

from mlxtune.decoding import check_text, decoded
from mlxtune.errors import InputError

MAX_ROW_CHARACTERS = 4_000_000
MAX_DEPTH = 50

Records = Iterator[tuple[int, Any]]
"""Each record with its line, or in a table without lines its number."""


class WrittenFloat(float):
    """A number that remembers its spelling, as an answer of 19.90 is not one of 19.9."""

    def __init__(self, text: str) -> None:
        self.text = text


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
