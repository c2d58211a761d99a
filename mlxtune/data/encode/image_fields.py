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
from mlxtune.data.encode.messages import (
    IMAGE_PARTS,
    holds_messages,
    known_role,
    parsed,
    text_of,
    turn,
)
from mlxtune.data.encode.record import is_blank
from mlxtune.data.encode.template import IMAGE_MARK, image_tag
from mlxtune.text import count

MAX_IMAGES = 64

_IMAGE_FIELDS = ("images", "image")
_SOURCE_KEYS = ("image_url", "image", "url", "path", "source")
_READ_IN_A_PART = {"type", "index", *_SOURCE_KEYS, *MARKS}

Add = Callable[[Any], int]
"""Takes an image as it is given, and returns its token."""


def with_tags(written: Any, features: Features, add: Add) -> tuple[Any, list[int]]:
    """Return the record with a tag in place of each image, and the images' tokens.

    A record without images is returned as it is.
    """
    if not isinstance(written, Mapping):
        return written, []
    fields = as_record(written, features, _IMAGE_FIELDS).fields
    chat_keys = _chat_keys(fields, features)
    listed = [image for key in _IMAGE_FIELDS for image in _listed(fields.get(key), key)]
    if not listed and not any(_image_parts(fields[key]) for key in chat_keys):
        return written, []
    tokens: list[int] = []

    def tag(image: Any) -> str:
        if len(tokens) == 2 * MAX_IMAGES or len(listed) > MAX_IMAGES:  # A pair may have each twice.
            raise RecordError(f"a row may have {MAX_IMAGES} images at most. Split it.")
        tokens.append(add(image))
        return image_tag(tokens[-1])

    tags = [tag(image) for image in listed]
    fields = {key: value for key, value in fields.items() if key not in _IMAGE_FIELDS}
    prompt = features.prompt_feature
    if fields.get(prompt) is not None and prompt not in chat_keys:  # An image needs the template.
        fields[prompt] = [turn("user", text_of(fields[prompt], prompt))]
        chat_keys.append(prompt)
    for key in chat_keys:
        chat = [_with_texts(message, tag, tags) for message in _messages(fields[key], key)]
        is_answer = key in (*SIDES, features.completion_feature) and not _opens_a_chat(chat)
        fields[key] = chat if is_answer else _placed(chat, tags)
    alpaca_keys = [key for key in ("instruction", "input") if isinstance(fields.get(key), str)]
    placed = _placed([turn("user", fields[key]) for key in alpaca_keys], tags)
    for key, message in zip(alpaca_keys, placed, strict=True):
        fields[key] = message["content"]
    return fields, tokens


def names_images(written: Any, features: Features) -> bool:
    """Tell whether a record has a field of images that is not accepted as unused."""
    if not isinstance(written, Mapping):
        return False
    read = features.prompt_feature, features.completion_feature, features.text_feature
    taken = {name.lower() for name in (*read, *features.prompt_columns, *features.unused_columns)}
    return any(
        str(key).strip().lower() in set(_IMAGE_FIELDS) - taken
        and not is_blank(value)
        and value != "[]"
        for key, value in written.items()
    )


def ignored_keys(written: Any, features: Features) -> list[str]:
    """Return the keys of the record's image parts that are not read, such as a size."""
    if not isinstance(written, Mapping):
        return []
    fields = as_record(written, features).fields
    chats = (fields[key] for key in _chat_keys(fields, features))
    parts = (part for chat in chats for part in _image_parts(chat))
    keys = (key for part in parts for key, value in part.items() if not is_blank(value))
    return [str(key)[:40] for key in dict.fromkeys(keys) if key not in _READ_IN_A_PART]


def _chat_keys(fields: Mapping[Any, Any], features: Features) -> list[str]:
    keys = [
        features.prompt_feature,
        features.chat_feature,
        "conversations",
        *SIDES,
        features.completion_feature,
    ]
    return [key for key in dict.fromkeys(keys) if holds_messages(fields.get(key))]


def _listed(value: Any, key: str) -> list[Any]:
    if isinstance(value, str) and re.match(r"\s*\[.*\]\s*$", value, re.DOTALL):
        value = parsed(value, key)  # A cell of a table.
    if isinstance(value, list | tuple):
        return list(value)
    return [] if is_blank(value) else [value]


def _messages(value: Any, key: str) -> list[Any]:
    value = parsed(value, key) if isinstance(value, str) else value
    return value if isinstance(value, list) else [value]


def _content_key(message: Any) -> str | None:
    """Return the name under which a message has its content, or None if it has none."""
    if not isinstance(message, Mapping):
        return None
    return next((key for key in ("content", "value") if message.get(key) is not None), None)


def _contents(chat: list[Any]) -> list[Any]:
    return [message[key] for message in chat if (key := _content_key(message))]


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _image_parts(chat: Any) -> list[Mapping[str, Any]]:
    if isinstance(chat, str) and "image" not in chat:
        return []
    contents = _contents(_messages(chat, "the chat"))
    lists = (parts for parts in contents if isinstance(parts, list))
    return [part for parts in lists for part in parts if _is_image_part(part)]


def _role(message: Any) -> str | None:
    if not isinstance(message, Mapping):
        return None
    return known_role(str(message.get("role") or message.get("from")))


def _opens_a_chat(chat: list[Any]) -> bool:
    return bool(chat) and _role(chat[0]) in ("user", "system")


def _with_texts(message: Any, tag: Callable[[Any], str], listed_tags: list[str]) -> Any:
    """Replace a message's image parts: with the image's tag, or with a mark if the part is empty.

    A part with an `index` refers to one of the `listed_tags`, those of the row's own images.
    """

    def as_text(part: Mapping[str, Any]) -> dict[str, Any]:
        sources = [part[key] for key in _SOURCE_KEYS if not is_blank(part.get(key))]
        index = part.get("index")
        if sources:
            text = tag(sources[0])
        elif type(index) is int:
            if not 0 <= index < len(listed_tags):
                raise RecordError(f"a part has the index {index}, and there is no such image.")
            text = listed_tags[index]
        else:
            text = IMAGE_MARK
        return {**part, "type": "text", "text": text}

    key = _content_key(message)
    if not key or not isinstance(message[key], list):
        return message
    parts = [as_text(part) if _is_image_part(part) else part for part in message[key]]
    return {**message, key: parts}


def _placed(chat: list[Any], tags: list[str]) -> list[Any]:
    """Put the next of the `tags` at each mark. Without marks, they open the first request."""
    written = repr(_contents(chat))
    marks = written.count(IMAGE_MARK)
    unplaced = [tag for tag in tags if tag not in written]
    if marks and marks != len(unplaced):
        raise RecordError(
            f"the row has {count(marks, 'place')} for an image, as {IMAGE_MARK} or as an empty"
            f" part, but {count(len(unplaced), 'image')} for them. Give one image for each."
        )

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(IMAGE_MARK, lambda _: unplaced.pop(0), value)
        if isinstance(value, Mapping):
            return {key: fill(inner) for key, inner in value.items()}
        return [fill(inner) for inner in value] if isinstance(value, list) else value

    placed = []
    for message in chat:
        if key := _content_key(message):
            content = fill(message[key])
            if unplaced and not marks and _role(message) == "user":
                content = _opened_with("".join(unplaced), content)
                unplaced.clear()
            message = {**message, key: content}
        placed.append(message)
    return placed


def _opened_with(opening: str, content: Any) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": opening}, *content]
    return opening + text_of(content, "the request")
