"""Wording shared by everything that prints."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def size(amount: float) -> str:
    """Bytes in decimal units, as Activity Monitor and mlx-lm show them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if abs(amount) >= scale:
            value = amount / scale
            return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f} {unit}"
    return f"{amount:.0f} B"


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, most: int | None = None) -> str:
    """With its line breaks spelled out. It keeps `most` characters, the last ones if negative."""
    if most and len(text) > abs(most):
        text = text[:most] + "..." if most > 0 else "..." + text[most:]
    return text.replace("\n", "\\n")


def table(lines: Sequence[Sequence[str]]) -> str:
    """Cells in columns, set to the left."""
    lines = [[one_line(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
