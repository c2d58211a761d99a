"""Take the images out of a record, wherever it has them, and leave a tag for each in its text.

All forms of a record are then read as if they held only text.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import SIDES, as_record
from mlxtune.data.encode.marks import MARKS
from mlxtune.data.encode.messages import IMAGE_PARTS, holds_messages, known_role, parsed, text_of
from mlxtune.data.encode.record import is_blank
from mlxtune.data.encode.template import IMAGE_MARK, image_tag
from mlxtune.text import count

MAX_IMAGES = 64

_BESIDE = ("images", "image")
_SOURCE_KEYS = ("image_url", "image", "url", "path", "source")
_READ_IN_A_PART = {"type", "index", *_SOURCE_KEYS, *MARKS}

Add = Callable[[Any], int]
"""Takes an image as it is given, and returns its token."""


def with_tags(written: Any, features: Features, add: Add) -> tuple[Any, list[int]]:
    """The record without its images, and their tokens. One that has none is returned as it is."""
    if not isinstance(written, Mapping):
        return written, []
    fields, tokens = as_record(written, features, _BESIDE).fields, list[int]()
    asked, chats = features.prompt_feature, _chat_keys(fields, features)
    beside = [image for key in _BESIDE for image in _listed(fields.get(key), key)]
    if not beside and not any(_image_parts(fields[key]) for key in chats):
        return written, []

    def tag(image: Any) -> str:
        if len(tokens) == 2 * MAX_IMAGES or len(beside) > MAX_IMAGES:  # A pair may have each twice.
            raise RecordError(f"a row may have {MAX_IMAGES} images at most. Split it.")
        tokens.append(add(image))
        return image_tag(tokens[-1])

    tags = [tag(image) for image in beside]
    fields = {key: value for key, value in fields.items() if key not in _BESIDE}
    if fields.get(asked) is not None and asked not in chats:  # An image needs the chat template.
        fields[asked] = [{"role": "user", "content": text_of(fields[asked], asked)}]
        chats.append(asked)
    for key in chats:
        chat = [_with_texts(message, tag, tags) for message in _messages(fields[key], key)]
        is_answer = key in (*SIDES, features.completion_feature) and not _opens_a_chat(chat)
        fields[key] = chat if is_answer else _placed(chat, tags)
    if keys := [key for key in ("instruction", "input") if isinstance(fields.get(key), str)]:
        placed = _placed([{"role": "user", "content": fields[key]} for key in keys], tags)
        fields |= {key: message["content"] for key, message in zip(keys, placed, strict=True)}
    return fields, tokens


def names_images(written: Any, features: Features) -> bool:
    """Whether a record has images in a field of their own, which is not accepted as unused."""
    if not isinstance(written, Mapping):
        return False
    read = features.prompt_feature, features.completion_feature, features.text_feature
    taken = {name.lower() for name in (*read, *features.unused_columns)}
    return any(
        str(key).strip().lower() in set(_BESIDE) - taken and not is_blank(value) and value != "[]"
        for key, value in written.items()
    )


def ignored_keys(written: Any, features: Features) -> list[str]:
    """What the record's image parts say beside where their images are, such as a size."""
    if not isinstance(written, Mapping):
        return []
    fields = as_record(written, features).fields
    chats = (fields[key] for key in _chat_keys(fields, features))
    parts = (part for chat in chats for part in _image_parts(chat))
    keys = (key for part in parts for key, value in part.items() if not is_blank(value))
    return [str(key)[:40] for key in dict.fromkeys(keys) if key not in _READ_IN_A_PART]


def _chat_keys(fields: Mapping[Any, Any], features: Features) -> list[str]:
    keys = [features.prompt_feature, features.chat_feature, "conversations", *SIDES]
    keys.append(features.completion_feature)
    return [key for key in dict.fromkeys(keys) if holds_messages(fields.get(key))]


def _listed(value: Any, key: str) -> list[Any]:
    if isinstance(value, str) and re.match(r"\s*\[.*\]\s*$", value, re.DOTALL):
        value = parsed(value, key)  # A cell of a table.
    return list(value) if isinstance(value, list | tuple) else [] if is_blank(value) else [value]


def _messages(value: Any, key: str) -> list[Any]:
    value = parsed(value, key) if isinstance(value, str) else value
    return value if isinstance(value, list) else [value]


def _content_key(message: Any) -> str | None:
    keys = ("content", "value") if isinstance(message, Mapping) else ()
    return next((key for key in keys if message.get(key) is not None), None)


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _image_parts(chat: Any) -> list[Mapping[str, Any]]:
    if isinstance(chat, str) and "image" not in chat:
        return []
    contents = (m[key] for m in _messages(chat, "the chat") if (key := _content_key(m)))
    lists = (parts for parts in contents if isinstance(parts, list))
    return [part for parts in lists for part in parts if _is_image_part(part)]


def _role(message: Any) -> str | None:
    role = message.get("role") or message.get("from") if isinstance(message, Mapping) else None
    return known_role(str(role))


def _opens_a_chat(chat: list[Any]) -> bool:
    return any(_role(message) in ("user", "system") for message in chat[:1])


def _with_texts(message: Any, tag: Callable[[Any], str], beside: list[str]) -> Any:
    """A part with an image becomes its tag, and one that only holds its place becomes a mark."""

    def as_text(part: Mapping[str, Any]) -> dict[str, Any]:
        text, index = IMAGE_MARK, part.get("index")
        if sources := [part[key] for key in _SOURCE_KEYS if not is_blank(part.get(key))]:
            text = tag(sources[0])
        elif type(index) is int:
            if not 0 <= index < len(beside):
                raise RecordError(f"a part has the index {index}, and there is no such image.")
            text = beside[index]
        return {**part, "type": "text", "text": text}

    if not (key := _content_key(message)) or not isinstance(message[key], list):
        return message
    return {**message, key: [as_text(p) if _is_image_part(p) else p for p in message[key]]}


def _placed(chat: list[Any], tags: list[str]) -> list[Any]:
    """Each mark takes the next of the `tags`. Without marks, they open the first request."""
    written = repr([message[key] for message in chat if (key := _content_key(message))])
    marks, left = written.count(IMAGE_MARK), [tag for tag in tags if tag not in written]
    if marks and marks != len(left):
        raise RecordError(
            f"the row has {count(marks, 'place')} for an image, as {IMAGE_MARK} or as an empty"
            f" part, but {count(len(left), 'image')} for them. Give one image for each."
        )

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(IMAGE_MARK, lambda _: left.pop(0), value)
        if isinstance(value, Mapping):
            return {key: fill(inner) for key, inner in value.items()}
        return [fill(inner) for inner in value] if isinstance(value, list) else value

    placed = []
    for message in chat:
        if key := _content_key(message):
            content = fill(message[key])
            if left and not marks and _role(message) == "user":
                opening, left = "".join(left), []
                is_in_parts = isinstance(content, list)
                content = (
                    [{"type": "text", "text": opening}, *content]
                    if is_in_parts
                    else opening + text_of(content, "the request")
                )
            message = {**message, key: content}
        placed.append(message)
    return placed
