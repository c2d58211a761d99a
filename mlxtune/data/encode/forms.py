"""The forms that a record can take, all read as plain text or as an OpenAI-style chat."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.messages import RecordError, read_messages, read_tools, text_of, turn
from mlxtune.errors import near_miss, some

_OTHER_FIELDS = ("conversations", "instruction", "input", "output", "history", "system", "tools")


@dataclass(frozen=True)
class Example:
    """Either `text` or `messages`."""

    form: str
    text: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None


def field_names(features: Features) -> tuple[str, ...]:
    return *features.model_dump().values(), *_OTHER_FIELDS


def read_example(record: Any, features: Features, prefer_chat: bool) -> Example:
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
        form, messages = "Alpaca", _alpaca(record)
    elif text in has:
        return Example("text", text_of(record[text], text))
    else:
        raise RecordError(_explain(record, features))
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, turn("system", text_of(record["system"], "system")))
    return Example(form, "", messages, read_tools(record.get("tools"), wrap=form != "messages"))


def _side(record: Mapping[str, Any], key: str, role: str) -> list[dict[str, Any]]:
    if isinstance(record[key], list):
        return read_messages(record[key], key)
    return [turn(role, text_of(record[key], key))]


def _alpaca(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    request = [text_of(record.get(key) or "", key) for key in ("instruction", "input")]
    history = record.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise RecordError("history should be a list of [request, answer] pairs.")
    pairs = [*history, ["\n\n".join(filter(None, request)), text_of(record["output"], "output")]]
    return [
        turn(role, text_of(said, "history"))
        for pair in pairs
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]


def _explain(record: Mapping[Any, Any], features: Features) -> str:
    known, keys = field_names(features), [str(key)[:40] for key in record]
    for key in known:
        if (
            key in record
            and record[key] is None
            and key not in ("input", "history", "system", "tools")
        ):
            return f"{key} should be text, not null. Fill it in, or remove the row."
    slips = ((key, near_miss(key.lower(), known, 0.75)) for key in keys[:50] if key not in known)
    hint = next((f" Did you mean {meant} for {key}?" for key, meant in slips if meant), "")
    if not hint and len(keys) <= 3 and any(isinstance(value, list) for value in record.values()):
        hint = " If the rows are in a list inside this object, save that list alone."
    return (
        f"the row has the fields {some(keys, 10) or '(none)'}. It needs {features.text_feature};"
        f" {features.prompt_feature} and {features.completion_feature}; {features.chat_feature};"
        " conversations; or instruction and output. Other names go in text_feature, prompt_feature,"
        f" completion_feature or chat_feature.{hint}"
    )
