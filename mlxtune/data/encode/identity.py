"""Tell rows apart by what they say, wherever they stand and however they are tokenized."""

import json

import numpy as np
import xxhash

from mlxtune.data.encode.forms import Content
from mlxtune.rows import Identity


def identity_of(sides: list[Content], prompt: Content | None = None) -> Identity:
    """That of one example or a pair. Without a `prompt`, it is what precedes the last answer."""
    if sides[0].tokens is not None:
        return identity_of_tokens([side.tokens for side in sides if side.tokens is not None])
    said = [_said(side) for side in sides]
    asked = _said(prompt) if prompt else said[0][:-1] or said[0]
    return Identity(_digest(json.dumps(asked).encode()), _digest(json.dumps(said).encode()))


def identity_of_tokens(sides: list[np.ndarray]) -> Identity:
    digest = _digest(b"|".join(tokens.astype("<i8").tobytes() for tokens in sides))
    return Identity(digest, digest)


def _said(content: Content) -> list[str]:
    """The same for two strings as for two messages. A system message may be only a setting."""
    if not content.messages:
        at = content.answer_start
        return [content.text] if at is None else [content.text[:at], content.text[at:]]
    return [
        message["content"] + _calls(message)
        for message in content.messages
        if message["role"] != "system"
    ]


def _calls(message: dict) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps(calls, default=str, skipkeys=True) if calls else ""


def _digest(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)
