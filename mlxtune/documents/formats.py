"""Get the text out of a file. No reader follows a link, to the network or to another file."""

from pathlib import Path

import mammoth
import pypdfium2
from bs4 import BeautifulSoup
from markdownify import MarkdownConverter

from mlxtune.documents.document import Document, UnreadableError
from mlxtune.errors import first_line


def read_document(path: Path) -> Document:
    """Read a file in the format that its suffix names."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".pdf":
            with pypdfium2.PdfDocument(path) as pdf:
                pages = [page.get_textpage().get_text_range() for page in pdf]
            return Document("\n\n".join(pages), is_markdown=False)
        if suffix == ".docx":
            with path.open("rb") as file:
                return _from_html(mammoth.convert_to_html(file).value)
        text = path.read_text("utf-8-sig")
        if suffix in (".html", ".htm"):
            return _from_html(text)
        return Document(text, is_markdown=suffix != ".txt")
    except Exception as error:
        raise UnreadableError(f"cannot be read ({first_line(error)}).") from None


def _from_html(html: str) -> Document:
    soup = BeautifulSoup(html, "html.parser")
    converter = MarkdownConverter(heading_style="atx", strip=["a", "img"])
    return Document(converter.convert_soup(soup), is_markdown=True)
