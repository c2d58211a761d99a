"""Read a Word file, by way of HTML."""

from dataclasses import replace
from pathlib import Path

import mammoth

from mlxtune.documents.document import Document, UnreadableError
from mlxtune.documents.html import from_html, too_deep

_STYLES = "p[style-name='Title'] => title:fresh"
_NOT_READ = {  # By the element that mammoth says it has ignored.
    "oMath": "equations",
    "w:fldSimple": "fields (such as a caption's number)",
    "w:altChunk": "inserted files",
}


def read_word(path: Path) -> Document:
    """Read the body with its tables and footnotes. Tracked changes count as accepted."""
    with path.open("rb") as file:
        try:
            result = mammoth.convert_to_html(
                file,
                style_map=_STYLES,
                include_embedded_style_map=False,
                convert_image=lambda image: [],
            )
        except RecursionError:
            raise too_deep(path) from None
        except Exception:  # It passes on the errors of every library beneath it.
            raise UnreadableError(
                "is damaged, has a password, or is not a Word file. Save it again as .docx,"
                " without a password."
            ) from None
    document = from_html(result.value, path)
    messages = " ".join(message.message for message in result.messages)
    if parts := [part for element, part in _NOT_READ.items() if element in messages]:
        left_out = f"has {' and '.join(parts)}, which are not read. Type them as plain text."
        return replace(document, left_out=left_out)
    return document
