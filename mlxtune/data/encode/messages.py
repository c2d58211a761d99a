"""Messages and tools, as OpenAI or ShareGPT write them, in the shape that templates expect."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.labels import ClassIndex
from mlxtune.data.encode.marks import take_marks
from mlxtune.data.encode.row_notices import RowNotice
from mlxtune.data.read.text import MAX_DEPTH, WrittenFloat
from mlxtune.errors import near_miss

MAX_MESSAGES = 2000

Chat = list[dict[str, Any]]
"""Messages in OpenAI's shape. Each has a `role`, and a `content` that is a string."""

# Each name that data sets give to a role, and its usual name.
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "function_call",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}

_LIKE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHT_PARTS = ("reasoning", "thinking")
IMAGE_PARTS = ("image", "image_url", "input_image")


def turn(role: str, content: str) -> dict[str, Any]:
    """Make a message."""
    return {"role": role, "content": content}


def known_role(written: str) -> str | None:
    """Return the usual name of a role, or None if it is not a known one."""
    return _ROLES.get(written.strip().lower())


def text_of(value: Any, what: str) -> str:
    """Return a string as it is, or a number as it was written. `what` names it in an error."""
    if isinstance(value, WrittenFloat):
        return value.text
    if type(value) in (int, ClassIndex) or (type(value) is float and math.isfinite(value)):
        return str(value)  # An answer of 42, which CSV would have given as text.
    if not isinstance(value, str):
        raise RecordError(f"{what} should be text in quotes, not {type(value).__name__}.")
    return value


def holds_messages(value: Any) -> bool:
    """Tell whether a value is messages, or the JSON of messages in a table's cell.

    Other JSON in a text is only text.
    """
    if isinstance(value, str):
        return bool(_LIKE_MESSAGES.match(value) and _A_ROLE.search(value))
    return isinstance(value, list | Mapping)


def is_empty_answer(message: dict[str, Any]) -> bool:
    """Tell whether a message is the assistant's, and has neither text nor a call."""
    is_empty = not message["content"].strip() and "tool_calls" not in message
    return message["role"] == "assistant" and is_empty


def last_request(chat: Chat) -> int:
    """Return the index of the user's last message, or -1 if there is none."""
    requests = [index for index, message in enumerate(chat) if message["role"] == "user"]
    return max(requests, default=-1)


def read_messages(value: Any, key: str, notices: list[RowNotice]) -> Chat:
    """Read the field `key` as a chat. A message that is marked as untrained gets `weight` 0."""
    value = parsed(value, key)
    if isinstance(value, Mapping) and ("role" in value or "from" in value):
        value = [value]
    if not isinstance(value, list) or not value:
        raise RecordError(f"{key} should be a list of at least one message.")
    if len(value) > MAX_MESSAGES:
        raise RecordError(f"a chat may have {MAX_MESSAGES:,} messages at most. Split it.")
    return [_message(each, f"message {number}", notices) for number, each in enumerate(value, 1)]


def read_tools(value: Any, wrap: bool) -> list[Any] | None:
    """Read a row's tools. `wrap` puts ShareGPT's bare schemas into OpenAI's envelope."""
    tools = parsed(value, "tools") if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RecordError("tools should be a list of objects.")
    return [_function(tool) if wrap and "function" not in tool else tool for tool in tools]


def _message(written: Any, what: str, notices: list[RowNotice]) -> dict[str, Any]:
    """Bring one message into OpenAI's shape. Fields that mean nothing here stay as they are."""
    if not isinstance(written, Mapping):
        raise RecordError(f"{what} should be an object with a role and content.")
    fields = {key: value for key, value in written.items() if value is not None}
    role = _role(fields.pop("role", None) or fields.pop("from", None), "from" in written, what)
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    trains = take_marks(fields, what, notices)
    if _is_in_parts(content):
        parts = _read_parts(content, what, notices)
        if (parts.calls and calls) or (parts.reasoning and "reasoning_content" in fields):
            raise RecordError(
                f"{what} has calls or reasoning both in and beside its content. Keep one."
            )
        content = parts.text
        calls = calls or parts.calls
        trains = trains and parts.are_trained
        if parts.reasoning:
            fields["reasoning_content"] = parts.reasoning
    if role == "function_call":  # ShareGPT has the call in place of the content.
        role = "assistant"
        if not calls:
            calls, content = content, None
    if calls:
        fields["tool_calls"] = _read_calls(calls, what)
    elif content is None:
        raise RecordError(f"{what} needs content, or tool_calls.")
    if not trains:
        fields["weight"] = 0
    return turn(role, _content(content, role, what)) | fields


def _role(written: Any, is_sharegpt: bool, what: str) -> str:
    if not isinstance(written, str):
        raise RecordError(f"{what} needs a role, such as user or assistant.")
    if role := known_role(written):
        return role
    meant = near_miss(written.lower(), _ROLES)
    if meant or is_sharegpt:
        hint = f"Did you mean {meant}?" if meant else "Use system, human, gpt or observation."
        raise RecordError(f"{what} has the unknown role {written[:40]}. {hint}")
    return written  # Some templates have roles of their own.


@dataclass
class _Parts:
    """What a content that is a list of parts holds, by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    are_trained: bool = True


def _is_in_parts(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, Mapping) and "type" in part for part in content)


def _read_parts(written: list[Any], what: str, notices: list[RowNotice]) -> _Parts:
    parts = _Parts()
    trains = []
    for part in map(dict, written):
        trains.append(take_marks(part, what, notices))
        value = _value_of_part(part, what)
        if part["type"] == "tool_call":
            parts.calls.append(parsed(value, f"the call in {what}"))
        elif part["type"] in _TEXT_PARTS:
            parts.text += text_of(value, f"the text of {what}")
        else:
            parts.reasoning += text_of(value, f"the text of {what}")
    if any(trains) and not all(trains):
        raise RecordError(
            f"only some parts of {what} are marked as not to be trained, but a message is trained"
            " whole or not at all. Split it, or give the row as input_ids and labels."
        )
    parts.are_trained = all(trains)
    return parts


def _value_of_part(part: dict[str, Any], what: str) -> Any:
    kind = part["type"]
    if kind not in (*_TEXT_PARTS, *_THOUGHT_PARTS, "tool_call"):
        remedy = (
            "Use a vision model, named in the config and without vision: false, or remove it."
            if kind in IMAGE_PARTS
            else "Remove sound and video, and give calls as tool_calls."
        )
        raise RecordError(f"{what} holds more than text: a part of type {str(kind)[:40]}. {remedy}")
    values = [part[key] for key in ("text", "value", "content", kind) if key in part]
    if not values or values[0] is None:
        raise RecordError(f"a part of {what} has no text. Put it in the part's field text.")
    return values[0]


def _read_calls(written: Any, what: str) -> list[dict[str, Any]]:
    calls = parsed(written, f"the call in {what}")
    if not isinstance(calls, list):
        calls = [calls]
    return [_call(call, what) for call in calls]


def _content(value: Any, role: str, what: str) -> str:
    if role == "tool" and isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return text_of("" if value is None else value, f"the content of {what}")


def _call(call: Any, what: str) -> dict[str, Any]:
    if isinstance(call, Mapping) and "function" not in call:
        call = _function(call)
    function = call["function"] if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RecordError(f"a call in {what} needs a name and arguments.")
    arguments = parsed(function.get("arguments") or {}, f"arguments in {what}")
    return {**call, "function": {**function, "arguments": arguments}}


def _function(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": schema}


def parsed(value: Any, what: str) -> Any:
    """Return a value with its JSON parsed, if it is a string. Refuse one nested too deep."""
    too_deep = RecordError(f"a row may be nested {MAX_DEPTH} deep at most. Flatten {what}.")
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RecordError(f"{what} is text, but not valid JSON ({error}). Correct it.") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [item for outer in level for item in _items(outer)]
        if not level:
            return value
    raise too_deep


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()
