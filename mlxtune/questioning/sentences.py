"""Divide a passage into the sentences that are asked about one at a time."""

import re
import unicodedata
from collections.abc import Iterator

_SHORTEST = 25  # In columns. Less than this, such as a heading, goes with what follows it.
_LONGEST = 400

_BLOCK_START = re.compile(r"\n\s*\n|\n(?=\s*(?:[-*+•|#>]|\d+[.)]\s))")
_CODE = re.compile(r"(^```.*?^```)", re.MULTILINE | re.DOTALL)
_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]]*\s+|[。！？।؟][」』”）]*\s*""")  # noqa: RUF001
_ABBREVIATION = re.compile(r"(?:(?<!\S)[A-Z][a-z]?|\bMrs|\bProf|\.[^\W\d])\.\s+$")


def sentences(text: str) -> list[str]:
    """Return the sentences, of which a list's item, a table's row or a block of code is one too.

    Together they have all of the text. A wrong guess at where one ends does little harm, since the
    model sees the whole passage beside it.
    """
    found: list[str] = []
    for piece in _pieces(text):
        if not re.search(r"\w", piece):  # A rule, as under a table's header.
            continue
        if found and _width(found[-1]) < _SHORTEST:
            found[-1] += f" {piece.strip()}"
        else:
            found.append(piece.strip())
    return found


def _pieces(text: str) -> Iterator[str]:
    for part in _CODE.split(text):
        if _CODE.fullmatch(part):
            yield from _not_too_long(part)
            continue
        for block in _BLOCK_START.split(part):
            is_table_row = block.lstrip().startswith("|")
            for sentence in [block] if is_table_row else _split_prose(block):
                yield from _not_too_long(sentence)


def _split_prose(text: str) -> Iterator[str]:
    start = 0
    for mark in _SENTENCE_END.finditer(text):
        sentence = text[start : mark.end()]
        goes_on = text[mark.end() : mark.end() + 1].islower() or _ABBREVIATION.search(sentence)
        if not goes_on:
            yield sentence
            start = mark.end()
    yield text[start:]


def _not_too_long(text: str) -> Iterator[str]:
    """Divide what has no full stops, at a line's end or a space if there is one."""
    while len(text) > _LONGEST:
        places = (text.rfind(gap, _LONGEST // 2, _LONGEST) for gap in "\n ")
        end = next((place for place in places if place > 0), _LONGEST)
        yield text[:end]
        text = text[end:]
    yield text


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) == "W" else 1 for letter in text)
