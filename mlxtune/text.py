"""Wording shared by everything that prints."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def size(amount: float) -> str:
    """Format bytes in decimal units, as Activity Monitor and mlx-lm show them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if abs(amount) >= scale:
            value = amount / scale
            if abs(value) < 10:
                return f"{value:.2f} {unit}"
            if abs(value) < 100:
                return f"{value:.1f} {unit}"
            return f"{value:.0f} {unit}"
    return f"{amount:.0f} B"


def count(number: int, thing: str) -> str:
    """Format a number with its noun, as in "1 row" or "1,200 rows"."""
    return f"{number} {thing}" if number == 1 else f"{number:,} {thing}s"


def duration(seconds: float) -> str:
    """Format a time roughly, in the largest unit of which it has at least two."""
    for unit, scale in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, most: int | None = None) -> str:
    """Spell out a text's line breaks, and shorten it to `most` characters.

    If `most` is negative, the last characters are kept.
    """
    if most and len(text) > abs(most):
        text = text[:most] + "..." if most > 0 else "..." + text[most:]
    return text.replace("\n", "\\n")


def table(lines: Sequence[Sequence[str]]) -> str:
    """Set cells in columns, aligned to the left."""
    lines = [[one_line(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    set_lines = []
    for line in lines:
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        set_lines.append("  ".join(cells).rstrip())
    return "\n".join(set_lines)
