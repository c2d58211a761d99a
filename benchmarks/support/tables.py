"""Put a generated table into the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def write_table(benchmark, header, rows):
    """Print a table, and put it on each page that has a place for the table of `benchmark`."""
    lines = [header, ["---"] * len(header), *rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(table)

    start = f"<!-- Written by python -m benchmarks {benchmark} -->"
    end = "<!-- End -->"
    place = re.compile(f"{re.escape(start)}.*?{end}", re.DOTALL)
    pages = [page for page in DOCS.rglob("*.md") if place.search(page.read_text("utf-8"))]
    for page in pages:
        before, after = place.split(page.read_text("utf-8"))
        page.write_text(f"{before}{start}\n\n{table}\n\n{end}{after}", "utf-8")
    if not pages:
        print(f"The table is not stored, because no page in docs/ has the line {start}")
