"""The forms that a record can take, all read as plain text or as an OpenAI-style chat."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode.messages import RecordError, read_messages, read_tools, text_of, turn
from mlxtune.errors import near_miss, some

_OTHER_FIELDS = ("conversations", "instruction", "input", "output", "history", "system", "tools")
SIDES = ("chosen", "rejected")
_IS_A_PAIR = "this row is a preference pair. Set objective: dpo or objective: orpo to train on it."


@dataclass(frozen=True)
class Example:
    """A record as plain `text`, as a chat of `messages`, or as `tokens` and which are `trained`.

    A message that is not to be trained has `weight` 0. `notices` are as in `Encoded`.
    """

    form: str
    text: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tokens: np.ndarray | None = None
    trained: np.ndarray | None = None
    notices: tuple[str, ...] = ()


def field_names(features: Features) -> tuple[str, ...]:
    return *features.model_dump().values(), *_OTHER_FIELDS, *SIDES


def read_example(
    record: Any, features: Features, prefer_chat: bool, system_prompt: str | None = None
) -> Example:
    """A row with both `text` and Alpaca's fields is text, as in mlx-lm, unless `prefer_chat`."""
    if not isinstance(record, Mapping):
        raise RecordError('a row should be an object, such as {"text": "..."}.')
    has = {key for key, value in record.items() if value is not None}
    text, prompt, completion = (
        features.text_feature,
        features.prompt_feature,
        features.completion_feature,
    )
    wants_text = text in has and (text != "text" or not prefer_chat)
    if wants_text and text != "text":
        return Example("text", text_of(record[text], text))
    if {prompt, completion} <= has:
        form = "prompt/completion"
        messages = _side(record, prompt, "user") + _side(record, completion, "assistant")
    elif features.chat_feature in has:
        form, messages = (
            "messages",
            read_messages(record[features.chat_feature], features.chat_feature),
        )
    elif "conversations" in has and not wants_text:
        form, messages = "ShareGPT", read_messages(record["conversations"], "conversations")
    elif {"instruction", "output"} <= has and not wants_text:
        form, messages = "Alpaca", alpaca_request(record)
        messages.append(turn("assistant", text_of(record["output"], "output")))
    elif text in has:
        return Example("text", text_of(record[text], text))
    else:
        raise RecordError(_IS_A_PAIR if has >= {*SIDES} else _explain(record, features))
    if has >= {*SIDES} and messages[-1]["role"] != "assistant":
        raise RecordError(_IS_A_PAIR)
    messages = with_system(messages, record)
    return Example(form, "", messages, read_tools(record.get("tools"), wrap=form != "messages"))


def with_system(messages: list[dict[str, Any]], record: Mapping[str, Any]) -> list[dict[str, Any]]:
    if record.get("system") and messages[0]["role"] != "system":
        return [turn("system", text_of(record["system"], "system")), *messages]
    return messages


def _side(record: Mapping[str, Any], key: str, role: str) -> list[dict[str, Any]]:
    if isinstance(record[key], list):
        return read_messages(record[key], key)
    return [turn(role, text_of(record[key], key))]


def alpaca_request(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Its history, and the request that is to be answered."""
    given = [key for key in ("instruction", "input") if record.get(key) not in (None, "", [], {})]
    history = record.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise RecordError("history should be a list of [request, answer] pairs.")
    earlier = [
        turn(role, text_of(said, "history"))
        for pair in history
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, turn("user", "\n\n".join(text_of(record[key], key) for key in given))]


def hint(record: Mapping[Any, Any], features: Features) -> str:
    """A guess at what is wrong with a record whose fields make no form."""
    known, keys = field_names(features), [str(key)[:40] for key in record]
    slips = ((key, near_miss(key.lower(), known, 0.75)) for key in keys[:50] if key not in known)
    if found := next((f" Did you mean {meant} for {key}?" for key, meant in slips if meant), ""):
        return found
    if len(keys) <= 3 and any(isinstance(record[key], list) for key in record if key not in known):
        return " If the rows are in a list inside this object, save that list alone."
    return ""


def _explain(record: Mapping[Any, Any], features: Features) -> str:
    for key in field_names(features):
        if (
            key in record
            and record[key] is None
            and key not in ("input", "history", "system", "tools")
        ):
            return f"{key} should be text, not null. Fill it in, or remove the row."
    fields = some([str(key)[:40] for key in record], 10) or "(none)"
    return (
        f"the row has the fields {fields}. It needs {features.text_feature};"
        f" {features.prompt_feature} and {features.completion_feature}; {features.chat_feature};"
        " conversations; or instruction and output. Other names go in text_feature, prompt_feature,"
        f" completion_feature or chat_feature.{hint(record, features)}"
    )
