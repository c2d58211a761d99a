"""Divide Markdown at its headings. The text between them stays as it was written."""

from itertools import pairwise

import yaml
from markdown_it import MarkdownIt
from mdit_py_plugins.front_matter import front_matter_plugin

from mlxtune.documents.document import LONGEST_TITLE, Document, Section

_PARSER = MarkdownIt().use(front_matter_plugin).disable("inline")


def from_markdown(text: str) -> Document:
    """Take the title from the front matter, whose other fields are kept as text."""
    lines = text.split("\n")
    tokens = _PARSER.parse(text)
    title, start = "", 0
    fields: list[str] = []
    if tokens and tokens[0].type == "front_matter" and tokens[0].map:
        title, fields = _without_title(tokens[0].content)
        start = tokens[0].map[1]
    sections = []
    level, heading = 0, ""
    for token, inner in pairwise(tokens):
        is_heading = token.type == "heading_open" and token.level == 0
        if is_heading and token.map and len(inner.content) <= LONGEST_TITLE:
            sections.append(
                Section("\n".join(fields + lines[start : token.map[0]]), level, heading)
            )
            level, heading = int(token.tag[1]), " ".join(inner.content.split())
            fields, start = [], token.map[1]
    sections.append(Section("\n".join(fields + lines[start:]), level, heading))
    return Document(sections, title)


def _without_title(front_matter: str) -> tuple[str, list[str]]:
    """Return the front matter's title, and the rest of it as lines."""
    title, rest = "", front_matter
    try:
        root = yaml.compose(front_matter, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        root = None
    for key, value in root.value if isinstance(root, yaml.MappingNode) else []:
        is_title = isinstance(key, yaml.ScalarNode) and key.value.lower() == "title"
        if is_title and isinstance(value, yaml.ScalarNode) and len(value.value) <= LONGEST_TITLE:
            title = " ".join(value.value.split())
            before, after = rest[: key.start_mark.index], rest[value.end_mark.index :]
            rest = before + after.removeprefix("\n")
            break
    return title, [rest, ""]
