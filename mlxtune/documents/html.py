"""Read HTML as the text that a browser would show, with lists and tables written as Markdown."""

import re
import warnings
from pathlib import Path
from typing import Any

import webencodings
from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from mlxtune.documents.document import LONGEST_TITLE, Document, Section
from mlxtune.documents.limits import MAX_ELEMENT_DEPTH
from mlxtune.errors import InputError

_NOT_SHOWN = ["script", "style", "template", "noscript", "iframe"]
_ONLY_THEIR_TEXT = ["a", "b", "strong", "i", "em", "img", "video"]
_HEADING = re.compile("\0([1-6])([^\0]*)\0")  # No text has a NUL, so none is taken for a heading.


class _Converter(MarkdownConverter):
    def convert_hN(self, level: int, element: Tag, text: str, parent_tags: set[str]) -> str:
        heading = " ".join(text.split())
        if "_inline" in parent_tags:  # As in a table's cell.
            return f" {heading} "
        if not heading or len(heading) > LONGEST_TITLE:
            return f"\n\n{heading}\n\n"
        return f"\n\n\0{min(max(level, 1), 6)}{heading}\0\n\n"

    def _as_block(self, *arguments: Any, **options: Any) -> str:
        return self.convert_div(*arguments, **options)  # type: ignore[attr-defined]

    # Without these, the words at the edges of such elements would run together.
    convert_address = convert_aside = convert_details = convert_summary = _as_block
    convert_header = convert_footer = convert_main = convert_nav = convert_title = _as_block
    convert_center = convert_fieldset = convert_legend = convert_option = _as_block
    convert_button = convert_figure = convert_form = _as_block


def declared_encoding(path: Path) -> str | None:
    """Return the encoding that a page declares, unless a byte-order mark overrules it."""
    page, marked = EncodingDetector.strip_byte_order_mark(path.read_bytes())
    label = EncodingDetector.find_declared_encoding(page, is_html=True)
    encoding = webencodings.lookup(label) if label and not marked else None
    if not encoding or encoding.name.startswith(("utf-", "x-", "replacement")):
        return None
    return encoding.codec_info.name


def from_html(html: str, path: Path) -> Document:
    """Divide a page at its headings. `path` is its file."""
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):  # As for XHTML.
        soup = BeautifulSoup(html, "lxml", huge_tree=True)
    _check_depth(soup, path)
    for element in soup.find_all(_NOT_SHOWN):
        element.extract()
    title = _take_title(soup)
    converter = _Converter(
        strip=_ONLY_THEIR_TEXT,
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        sub_symbol="<sub>",
        sup_symbol="<sup>",
        table_infer_header=True,
    )
    first, *rest = _HEADING.split(converter.convert_soup(soup))
    sections = [Section(first)]
    for level, heading, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        sections.append(Section(text, int(level), heading))
    return Document(sections, title)


def _take_title(soup: BeautifulSoup) -> str:
    """Remove the page's title and return it. A drawing's title is not the page's."""
    element = soup.select_one("title:not(svg title)")
    title = " ".join(element.get_text().split()) if element else ""
    if not element or len(title) > LONGEST_TITLE:
        return ""
    element.extract()
    return title


def _check_depth(soup: BeautifulSoup, path: Path) -> None:
    level: list[Tag] = [soup]
    for _ in range(MAX_ELEMENT_DEPTH + 1):
        level = [child for each in level for child in each.children if isinstance(child, Tag)]
    if level:
        raise too_deep(path)


def too_deep(path: Path) -> InputError:
    return InputError(
        f"{path} has elements nested more than {MAX_ELEMENT_DEPTH} deep. Save it as text or PDF,"
        " or move it out of the folder."
    )
