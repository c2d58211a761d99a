"""Documents of a known size, whose words mean nothing."""

from pathlib import Path

import numpy as np

PAGE_WORDS = 500
SENTENCE_WORDS = 20
PARAGRAPH_SENTENCES = 5


def write_pages(folder, count):
    """Write a Markdown file for each page."""
    words = (Path(__file__).parents[1] / "speed" / "prose.txt").read_text("utf-8").lower().split()
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        page = rng.choice(words, PAGE_WORDS).reshape(-1, PARAGRAPH_SENTENCES, SENTENCE_WORDS)
        paragraphs = (
            " ".join(" ".join(sentence).capitalize() + "." for sentence in paragraph)
            for paragraph in page
        )
        text = "\n\n".join([f"# Page {number}", *paragraphs])
        (folder / f"{number}.md").write_text(text, "utf-8")
    return str(folder)
