"""Tell rows apart by what they say, wherever they stand and however they are tokenized."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from mlxtune.data.encode.forms import Content
from mlxtune.rows import Identity


def identity_of(sides: list[Content], prompt: Content | None = None) -> Identity:
    """Return the identity of one example, or of a pair.

    Without a `prompt`, the prompt is what precedes the last answer.
    """
    if sides[0].tokens is not None:
        return identity_of_tokens([side.tokens for side in sides if side.tokens is not None])
    said = [_said(side) for side in sides]
    if prompt:
        asked = _said(prompt)
    else:
        before_last_answer = said[0][:-1]
        asked = before_last_answer or said[0]
    return Identity(_digest(json.dumps(asked).encode()), _digest(json.dumps(said).encode()))


def with_columns(identity: Identity, columns: Mapping[Any, Any]) -> Identity:
    """Tell apart rows with the same prompt, which an environment makes into different tasks."""
    named = {key: value for key, value in columns.items() if isinstance(key, str)}
    written = json.dumps(sorted(named.items()), default=str, skipkeys=True)
    return Identity(identity.prompt, _digest(written.encode()))


def identity_of_tokens(sides: list[np.ndarray]) -> Identity:
    """Return the identity of a row that was given as tokens, and so has no known prompt."""
    digest = _digest(b"|".join(tokens.astype("<i8").tobytes() for tokens in sides))
    return Identity(digest, digest)


def _said(content: Content) -> list[str]:
    """List what is said, alike for two strings and for two messages.

    System messages are left out, since one may come from the config and not from the row.
    """
    if not content.messages:
        start = content.answer_start
        return [content.text] if start is None else [content.text[:start], content.text[start:]]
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
