"""Keep an answer's reasoning from a template that strips it.

The tags around the reasoning are swapped for stand-ins that no template knows, and are swapped
back in the rendered text.
"""

import re
from typing import Any

FIELDS = ("reasoning_content", "reasoning", "thinking")
OPEN, CLOSE = "<think>", "</think>"
_HIDDEN_OPEN, _HIDDEN_CLOSE = "<mlxtune-thought>", "</mlxtune-thought>"
TAGS = "|".join((OPEN, CLOSE, _HIDDEN_OPEN, _HIDDEN_CLOSE))

# The empty thought that a template puts before an answer gives way to the real one.
_OPENING = re.compile(rf"(?:{OPEN}\s*)?(?:{CLOSE}\s*)?{_HIDDEN_OPEN}")


def hidden(message: dict[str, Any], move_fields: bool) -> dict[str, Any]:
    """The message with its reasoning disguised. `move_fields` moves it into the content first."""
    thought, tag, answer = message["content"].rpartition(CLOSE)
    if not tag:
        key = next((k for k in FIELDS if isinstance(message.get(k), str) and message[k]), None)
        if not key or not move_fields:
            return message
        thought = f"\n{message[key].strip()}\n"
        answer = f"\n\n{answer}"
        message = {k: value for k, value in message.items() if k != key}
    before, _, thought = thought.partition(OPEN) if OPEN in thought else ("", "", thought)
    thought = thought.replace(CLOSE, _HIDDEN_CLOSE)
    return message | {"content": f"{before}{_HIDDEN_OPEN}{thought}{_HIDDEN_CLOSE}{answer}"}


def revealed(text: str) -> str:
    if _HIDDEN_CLOSE not in text:
        return text
    return _OPENING.sub(OPEN, text).replace(_HIDDEN_CLOSE, CLOSE)
