"""Read the text of a PDF. It has no headings, and its own title is too often wrong to be used."""

from contextlib import closing
from pathlib import Path

import pypdfium2

from mlxtune.documents.document import Document, Section, UnreadableError
from mlxtune.errors import format_list
from mlxtune.text import count

_RECOGNIZE_TEXT = "run it through text recognition (OCR) first."
_HYPHENS_AT_LINE_ENDS = str.maketrans("", "", "\x02\ufffe")  # As PDFium marks them.


def read_pdf(path: Path) -> Document:
    """Join the pages, since a paragraph may go on from one to the next."""
    try:
        with path.open("rb") as file, pypdfium2.PdfDocument(file) as pdf:
            pages = [_text_of_page(pdf, index) for index in range(len(pdf))]
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnreadableError("is encrypted. Export a copy without a password.") from None
        raise UnreadableError("is damaged, or is not a PDF. Export it again.") from None
    if not any(pages):
        raise UnreadableError(f"has no text. If it is a scan, {_RECOGNIZE_TEXT}")
    left_out = ""
    if blank := [str(number) for number, text in enumerate(pages, 1) if not text]:
        left_out = (
            f"has no text on {len(blank):,} of its {count(len(pages), 'page')}"
            f" ({format_list(blank, 20)}). If they are scans, {_RECOGNIZE_TEXT}"
        )
    return Document([Section("\n".join(filter(None, pages)))], left_out=left_out)


def _text_of_page(pdf: pypdfium2.PdfDocument, index: int) -> str:
    with closing(pdf[index]) as page:
        text = page.get_textpage().get_text_bounded()
    return text.replace("\r\n", "\n").translate(_HYPHENS_AT_LINE_ENDS).strip()
