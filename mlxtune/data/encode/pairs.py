"""The forms of a preference pair, all read as a prompt and two answers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.forms import (
    SIDES,
    Example,
    alpaca_request,
    hint,
    read_example,
    with_system,
)
from mlxtune.data.encode.messages import RecordError, read_messages, read_tools, text_of, turn
from mlxtune.data.encode.template import Chat, shared_start
from mlxtune.errors import some

_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')


@dataclass(frozen=True)
class Pair:
    """All three are texts, or all are chats. Each side includes the prompt."""

    prompt: Example
    chosen: Example
    rejected: Example


def read_pair(record: Any, features: Features, system_prompt: str | None = None) -> Pair:
    if not isinstance(record, Mapping):
        raise RecordError("a row should be an object with prompt, chosen and rejected.")
    record = {key: value for key, value in record.items() if value is not None}
    if not all(key in record for key in SIDES):
        raise RecordError(_explain(record, features))
    given = record.get(features.prompt_feature)
    chat_fields = {features.chat_feature, "conversations", "instruction"} & record.keys()
    values = given, *(record[key] for key in SIDES)
    is_chat = (
        chat_fields
        or record.get("system")
        or record.get("tools")
        or any(map(_holds_messages, values))
    )
    return _chats(record, features) if is_chat else _texts(record, features)


def _texts(record: Mapping[str, Any], features: Features) -> Pair:
    chosen, rejected = (text_of(record[key], key) for key in SIDES)
    if (key := features.prompt_feature) in record:
        prompt = text_of(record[key], key)
        chosen, rejected = prompt + chosen, prompt + rejected
    else:  # A space belongs to the word after it, as it does for most tokenizers.
        prompt = chosen[: shared_start(chosen, rejected)].removesuffix(" ")
    return Pair(*(Example("preference texts", text) for text in (prompt, chosen, rejected)))


def _chats(record: Mapping[str, Any], features: Features) -> Pair:
    chosen, rejected = (_turns(record[key], key, "assistant") for key in SIDES)
    if all(side[0]["role"] != "assistant" for side in (chosen, rejected)):
        # Whole chats. A prompt beside them only repeats their start.
        common = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        prompt, chosen, rejected = chosen[:common], chosen[common:], rejected[common:]
    else:
        prompt = _prompt(record, features)
    if not prompt:
        raise RecordError(
            f"chosen and rejected need a prompt. Add {features.prompt_feature}, or begin both with"
            " the same messages."
        )
    for key, answer in zip(SIDES, (chosen, rejected), strict=True):
        if answer[0]["role"] != "assistant":
            raise RecordError(
                f"{key} goes on from the prompt with a {answer[0]['role']} message. Give both sides"
                " the same prompt, followed by the assistant's answer."
            )
    prompt = with_system(prompt, record)
    tools = read_tools(record.get("tools"), wrap="conversations" in record)
    chats = prompt, prompt + chosen, prompt + rejected
    return Pair(*(Example("preference chats", "", chat, tools) for chat in chats))


def _prompt(record: Mapping[str, Any], features: Features) -> Chat:
    for key in (features.prompt_feature, features.chat_feature, "conversations"):
        if key in record:
            return _turns(record[key], key, "user")
    return alpaca_request(record) if "instruction" in record else []


def _turns(value: Any, key: str, role: str) -> Chat:
    if not _holds_messages(value):
        return [turn(role, text_of(value, key))]
    return read_messages([value] if isinstance(value, Mapping) else value, key)


def _holds_messages(value: Any) -> bool:
    """Also as the JSON that a cell of a table holds."""
    if isinstance(value, str):
        return bool(_JSON_MESSAGES.match(value))
    return isinstance(value, list | Mapping)


def _explain(record: Mapping[str, Any], features: Features) -> str:
    if present := [key for key in SIDES if key in record]:
        [missing] = {*SIDES} - {*present}
        return f"the row has {present[0]} but no {missing}. Add it.{hint(record, features)}"
    try:
        form = read_example(record, features, prefer_chat=False).form
    except RecordError:
        return (
            f"the row has the fields {some([str(key)[:40] for key in record], 10) or '(none)'}. A"
            f" preference pair needs chosen and rejected.{hint(record, features)}"
        )
    return f"this is a {form} row, with no chosen and rejected. Set objective: sft to train on it."
