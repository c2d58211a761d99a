"""Put a generated table into a page of the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def write_table(page, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    place = re.compile(r"(<!-- Written by [^>]*-->\n).*?(<!-- End -->)", re.DOTALL)
    text, count = place.subn(
        lambda m: f"{m[1]}\n{table}\n\n{m[2]}", (DOCS / page).read_text("utf-8")
    )
    assert count == 1
    (DOCS / page).write_text(text, "utf-8")
    print(table)
