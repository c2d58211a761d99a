"""Read a user's file as text, and refuse bytes that are not text."""

import io
import json
from typing import IO

from mlxtune.errors import InputError


def decoded(file: IO[bytes], declared: str | None = None) -> IO[str]:
    """Read a file as text, in the encoding that it has `declared`, or that its first bytes show.

    Bytes that are not text survive as surrogates, so that `check_text` can name their line.
    """
    encoding = declared or json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape")


def check_text(text: str, name: str, line: int) -> str:
    """Return a text that starts on `line`, unless it has a NUL or bytes that are not text."""
    try:
        text.encode()
    except UnicodeError as error:
        line += text.count("\n", 0, getattr(error, "start", 0))
        raise not_text(f"{name}:{line}") from None
    if "\0" in text:
        raise InputError(
            f"{name}:{line}: there is a NUL character here. Remove it, or check that this is text."
        )
    return text


def not_text(where: str) -> InputError:
    return InputError(f"{where}: this is not UTF-8 text. Save the file as UTF-8.")
