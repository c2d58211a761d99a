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
    """Disguise a message's reasoning. `move_fields` moves it into the content first."""
    thought, tag, answer = message["content"].rpartition(CLOSE)
    if not tag:
        fields = [key for key in FIELDS if isinstance(message.get(key), str) and message[key]]
        if not fields or not move_fields:
            return message
        message = dict(message)
        thought = f"\n{message.pop(fields[0]).strip()}\n"
        answer = f"\n\n{answer}"
    before = ""
    if OPEN in thought:
        before, _, thought = thought.partition(OPEN)
    thought = thought.replace(CLOSE, _HIDDEN_CLOSE)
    return message | {"content": f"{before}{_HIDDEN_OPEN}{thought}{_HIDDEN_CLOSE}{answer}"}


def revealed(text: str) -> str:
    """Put the real tags back into a rendered text."""
    if _HIDDEN_CLOSE not in text:
        return text
    return _OPENING.sub(OPEN, text).replace(_HIDDEN_CLOSE, CLOSE)
