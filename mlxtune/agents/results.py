"""Turn what a tool or an environment returns into the text that the model reads."""

from typing import Any

from mlxtune import notices
from mlxtune.errors import InputError

_CHARACTERS_PER_TOKEN = 4  # As in English prose. Code and numbers have fewer.


class NotTextError(InputError):
    """A result has an image. Unlike a tool's own errors, this one is for the user."""


class ResultWriter:
    """Writes results as text, and cuts one that is too long for a context of `max_seq_length`.

    What is kept has one character for each token of the context, which leaves room for an answer.
    """

    def __init__(self, max_seq_length: int, notes: notices.Once) -> None:
        self._longest = _CHARACTERS_PER_TOKEN * max_seq_length
        self._kept = max_seq_length
        self._notes = notes

    def text_of(self, result: Any, source: str) -> str:
        """Return the text of a result. `source` is what messages call the function that gave it."""
        if _is_content_blocks(result):
            result = _joined(result, source)
        if type(result) in (bytes, bytearray, list, tuple):
            result = result[: self._longest]  # The text of all of it might take seconds to make.
        text = str(result)
        if len(text) > self._longest:
            self._notes.warn(
                "result-cut",
                f"{source} returned over {self._longest:,} characters, which is too much for"
                f" max_seq_length. The model gets the first {self._kept:,} of such a result."
                " Return less, or raise max_seq_length.",
            )
            text = f"{text[: self._kept]}\n[Cut: only the first {self._kept} characters are shown.]"
        return text.encode(errors="replace").decode()  # No tokenizer takes half a surrogate pair.


def _is_content_blocks(result: Any) -> bool:
    """Tell whether a result is a list of parts such as `{"type": "text", "text": "..."}`."""
    if not isinstance(result, list) or not result:
        return False
    return all(
        isinstance(part, dict) and part.get("type") in ("text", "image") and part["type"] in part
        for part in result
    )


def _joined(blocks: list[dict[str, Any]], source: str) -> str:
    if any(block["type"] == "image" for block in blocks):
        raise NotTextError(
            f"{source} returned an image, which an episode cannot take. Return text."
        )
    return "".join(str(block["text"]) for block in blocks)
