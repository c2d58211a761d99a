"""JSON values one after another, or in an array: whatever the suffix, and in constant memory."""

import json
import re
from collections import Counter
from typing import IO, Any

from mlxtune.data.read import text
from mlxtune.decoding import check_text, decoded
from mlxtune.errors import InputError

CHUNK_CHARACTERS = 2**16
_GAP = re.compile(r"[\s,\ufeff]*")  # Joined files have byte-order marks in the middle.


class _RepeatedKeyError(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKeyError(repeated)
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=text.WrittenFloat)


class _Window:
    """The unread part of a file, as far as it has been needed."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file = file
        self.name = name
        self.text = ""
        self.at = 0  # How much of the text has been read.
        self.line = 1

    def widen(self) -> bool:
        """Read more of the file, and tell whether there was any."""
        more = self.file.read(max(CHUNK_CHARACTERS, len(self.text) - self.at))
        self.text = self.text[self.at :] + more
        self.at = 0
        return bool(more)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_character(self) -> str:
        """Move past spaces and commas. Return the next character, or "" at the end."""
        while True:
            gap = _GAP.match(self.text, self.at)
            self.move(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self.widen():
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        """Parse the next JSON value, and widen the window until it holds all of it."""
        where = f"{self.name}:{self.line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                start = self.at
                cut_off = "Unterminated" in error.msg or error.pos > len(self.text) - 12
                if cut_off and len(self.text) - start > text.MAX_ROW_CHARACTERS:
                    raise text.too_large(where) from None
                if not cut_off or not self.widen():
                    raise self._explain(error, error.doc[start : error.pos + 1]) from None
            except _RepeatedKeyError as key:
                raise InputError(f"{where}: the key {key} appears twice. Keep one.") from None
            except RecursionError:
                raise InputError(
                    f"{where}: a row may be nested {text.MAX_DEPTH} deep at most. Flatten it."
                ) from None
            except ValueError:
                raise InputError(f"{where}: a number is too long. Put it in quotes.") from None
        if end - self.at > text.MAX_ROW_CHARACTERS:
            raise text.too_large(where)
        check_text(self.text[self.at : end], self.name, self.line)
        self.move(end)
        return value

    def _explain(self, error: json.JSONDecodeError, read: str) -> InputError:
        check_text(read, self.name, self.line)
        line = self.line + read[:-1].count("\n")
        place = f"on line {line}" if line > self.line else f"at character {len(read):,} of the row"
        return InputError(
            f"{self.name}:{self.line}: not valid JSON {place} ({error.msg.removesuffix(' at')})."
            " A row is one complete object, with double quotes, \\n for a line break in a text,"
            " and no comments or trailing commas."
        )


def read_json(file: IO[bytes], name: str) -> text.Records:
    """Read each value, or each entry of an array, as a record."""
    window = _Window(decoded(file), name)
    array_line = None  # Where the array starts, while the window is inside one.
    while character := window.next_character():
        if character == "[" and not array_line:
            array_line = window.line
            window.move(window.at + 1)
        elif character == "]" and array_line:
            array_line = None
            window.move(window.at + 1)
        else:
            yield window.line, window.value()
    if array_line:
        raise InputError(
            f"{name}:{window.line}: the array from line {array_line} has no closing ]. Was the"
            " file cut short?"
        )
