"""Split a document at its headings and paragraphs, so that every word is in a passage."""

from collections.abc import Iterator

from markdown_it import MarkdownIt
from semantic_text_splitter import TextSplitter

from mlxtune.documents.document import Document


def split(document: Document, name: str, characters: int) -> Iterator[tuple[str, str]]:
    """Yield the title and the text of each passage."""
    splitter = TextSplitter(characters)
    lines = document.text.split("\n")
    tokens = MarkdownIt().disable("inline").parse(document.text) if document.is_markdown else []
    headings: dict[int, str] = {}
    start = 0
    for index, token in enumerate([*tokens, None]):
        if token is None or (token.type == "heading_open" and token.level == 0):
            end, next_start = token.map if token and token.map else (len(lines), 0)
            titles = list(headings.values()) if 1 in headings else [name, *headings.values()]
            for text in splitter.chunks("\n".join(lines[start:end])):
                yield " > ".join(titles), text
            if token:
                level = int(token.tag[1])
                headings = {above: text for above, text in headings.items() if above < level}
                headings[level] = tokens[index + 1].content
                start = next_start
