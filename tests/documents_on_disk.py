"""Write documents for tests, with other libraries than those that read them."""

import html

import docx
from reportlab.pdfgen.canvas import Canvas


def write(folder, files):
    """Write texts or bytes, by their paths within the folder."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def write_pdf(path, pages, **options):
    """Write a PDF from the lines of each page. A page without lines has only a drawing."""
    canvas = Canvas(str(path), **options)
    for lines in pages:
        canvas.rect(5, 5, 20, 20)
        for number, line in enumerate(lines):
            canvas.drawString(40, 800 - 14 * number, line)
        canvas.showPage()
    canvas.save()


def write_blocks(path, blocks):
    """Write (level, text) pairs in the format of the suffix. Level 0 is a paragraph."""
    if path.suffix == ".docx":
        document = docx.Document()
        for level, text in blocks:
            document.add_paragraph(text, f"Heading {level}" if level else None)
        document.save(path)
    elif path.suffix == ".pdf":
        words = " ".join(text for _, text in blocks).split()
        lines = [" ".join(words[start : start + 5]) for start in range(0, len(words), 5)]
        write_pdf(path, [lines[start : start + 9] for start in range(0, len(lines), 9)])
    elif path.suffix == ".html":
        tags = [(f"h{level}" if level else "p", html.escape(text)) for level, text in blocks]
        path.write_text("".join(f"<{tag}>{text}</{tag}>" for tag, text in tags), "utf-8")
    else:
        path.write_text("\n\n".join(f"{'#' * n} {text}".strip() for n, text in blocks), "utf-8")
