"""Split a document at its headings and paragraphs, so that every word is in a passage."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import PurePosixPath

from semantic_text_splitter import TextSplitter

from mlxtune.documents.document import Document, Section
from mlxtune.documents.passage import Passage

# A line break within a sentence: no full stop is before it, and no item of a list or table follows.
_WRAP = re.compile(r"(?<=[^\s.!?:|])\n(?![\s|•*+-]|\d+[.)]\s)")


def split(document: Document, source: str, characters: int) -> Iterator[Passage]:
    """Yield passages whose text has up to so many `characters`, and is from one section."""
    title = _title(document, source)
    above: list[Section] = []
    for section, following in zip_longest(document.sections, document.sections[1:]):
        above = [each for each in above if each.level < section.level] + [section]
        headings = [each.heading for each in above if each.heading]
        text = section.text
        has_subsection = following and following.level > section.level and following.heading
        if section.heading and not text.strip() and not has_subsection:
            text = headings.pop()  # No title would have it.
        if headings[:1] != [title]:
            headings.insert(0, title)
        for piece in _pieces(text, characters):
            yield Passage(source, " > ".join(headings), piece)


def split_further(passage: Passage, characters: int) -> list[Passage]:
    """Divide a passage into some with the same title, and up to so many `characters` of text."""
    return [replace(passage, text=text) for text in _pieces(passage.text, characters)]


def _title(document: Document, source: str) -> str:
    """Return the stated title, or else the heading over all others, or else the file's path."""
    if document.title:
        return document.title
    headed = [section for section in document.sections if section.heading]
    if headed and headed[0].level == 1 and all(section.level > 1 for section in headed[1:]):
        return headed[0].heading
    return " > ".join(PurePosixPath(source).with_suffix("").parts)


def _pieces(text: str, characters: int) -> Iterator[str]:
    """Split at paragraphs, or failing that at sentences, and not where lines were only wrapped."""
    for start, piece in TextSplitter(characters).chunk_indices(_WRAP.sub(" ", text)):
        yield text[start : start + len(piece)]
