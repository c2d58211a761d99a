"""Messages and tools, as OpenAI or ShareGPT write them, in the shape that templates expect."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.marks import take_marks
from mlxtune.data.read.text import MAX_DEPTH, WrittenFloat
from mlxtune.errors import near_miss

MAX_MESSAGES = 2000

_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "function_call")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")

_LIKE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_TEXT_PARTS, _THOUGHT_PARTS = ("text", "input_text", "output_text"), ("reasoning", "thinking")
IMAGE_PARTS = ("image", "image_url", "input_image")


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def known_role(written: str) -> str | None:
    """The usual name of a role, under any of its other names."""
    return _ROLES.get(written.strip().lower())


def text_of(value: Any, what: str) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)  # An answer of 42, which CSV would have given as text.
    if not isinstance(value, str):
        raise RecordError(f"{what} should be text in quotes, not {type(value).__name__}.")
    return value


def holds_messages(value: Any) -> bool:
    """Also as the text that a cell of a table holds. Other JSON in a text is only text."""
    if isinstance(value, str):
        return bool(_LIKE_MESSAGES.match(value) and _A_ROLE.search(value))
    return isinstance(value, list | Mapping)


def read_messages(value: Any, key: str, notices: list[str]) -> list[dict[str, Any]]:
    """One that is marked as not to be trained gets `weight` 0."""
    value = parsed(value, key)
    value = [value] if isinstance(value, Mapping) and {"role", "from"} & value.keys() else value
    if not isinstance(value, list) or not value:
        raise RecordError(f"{key} should be a list of at least one message.")
    if len(value) > MAX_MESSAGES:
        raise RecordError(f"a chat may have {MAX_MESSAGES:,} messages at most. Split it.")
    return [_message(each, f"message {number}", notices) for number, each in enumerate(value, 1)]


def read_tools(value: Any, wrap: bool) -> list[Any] | None:
    """`wrap` gives bare function schemas, as ShareGPT has them, OpenAI's envelope."""
    tools = parsed(value, "tools") if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RecordError("tools should be a list of objects.")
    return [_function(tool) if wrap and "function" not in tool else tool for tool in tools]


def _message(written: Any, what: str, notices: list[str]) -> dict[str, Any]:
    if not isinstance(written, Mapping):
        raise RecordError(f"{what} should be an object with a role and content.")
    message = {key: value for key, value in written.items() if value is not None}
    role = _role(message.pop("role", None) or message.pop("from", None), "from" in written, what)
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    trains = take_marks(message, what, notices) is not False
    if _is_in_parts(content):
        content, thought, more_calls, parts_train = _parts(content, what, notices)
        calls, trains = calls or more_calls, trains and parts_train
        if (more_calls and calls is not more_calls) or (thought and "reasoning_content" in message):
            raise RecordError(
                f"{what} has calls or reasoning both in and beside its content. Keep one."
            )
        message |= {"reasoning_content": thought} if thought else {}
    if role == "function_call":
        role, content, calls = "assistant", content if calls else None, calls or content
    if calls:
        calls = parsed(calls, f"the call in {what}")
        message["tool_calls"] = [
            _call(c, what) for c in (calls if isinstance(calls, list) else [calls])
        ]
    elif content is None:
        raise RecordError(f"{what} needs content, or tool_calls.")
    return turn(role, _content(content, role, what)) | message | ({} if trains else {"weight": 0})


def _role(written: Any, is_sharegpt: bool, what: str) -> str:
    if not isinstance(written, str):
        raise RecordError(f"{what} needs a role, such as user or assistant.")
    if role := known_role(written):
        return role
    if (meant := near_miss(written.lower(), _ROLES)) or is_sharegpt:
        hint = f"Did you mean {meant}?" if meant else "Use system, human, gpt or observation."
        raise RecordError(f"{what} has the unknown role {written[:40]}. {hint}")
    return written  # Some templates have roles of their own.


def _is_in_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(p, Mapping) and "type" in p for p in value)


def _parts(written: list[Any], what: str, notices: list[str]) -> tuple[str, str, list[Any], bool]:
    """A message's text, its reasoning, its calls, and whether it is trained."""
    texts, thoughts, calls, marks = list[str](), list[str](), [], set()
    for part in map(dict, written):
        marks.add(take_marks(part, what, notices) is not False)
        kind = part["type"]
        value = next((part[k] for k in ("text", "value", "content", str(kind)) if k in part), None)
        if kind not in (*_TEXT_PARTS, *_THOUGHT_PARTS, "tool_call"):
            remedy = (
                "Use a vision model, named in the config and without vision: false, or remove it."
                if kind in IMAGE_PARTS
                else "Remove sound and video, and give calls as tool_calls."
            )
            raise RecordError(
                f"{what} holds more than text: a part of type {str(kind)[:40]}. {remedy}"
            )
        if value is None:
            raise RecordError(f"a part of {what} has no text. Put it in the part's field text.")
        if kind == "tool_call":
            calls.append(parsed(value, f"the call in {what}"))
        else:
            (texts if kind in _TEXT_PARTS else thoughts).append(
                text_of(value, f"the text of {what}")
            )
    if len(marks) > 1:
        raise RecordError(
            f"only some parts of {what} are marked as not to be trained, but a message is trained"
            " whole or not at all. Split it, or give the row as input_ids and labels."
        )
    return "".join(texts), "".join(thoughts), calls, False not in marks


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
    """A structure, also if it was saved as a string of JSON."""
    too_deep = RecordError(f"a row may be nested {MAX_DEPTH} deep at most. Flatten {what}.")
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RecordError(f"{what} is text, but not valid JSON ({error}). Correct it.") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [item for items in inner for item in items]):
            return value
    raise too_deep
