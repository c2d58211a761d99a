"""The forms that a record can take, all read as plain text, an OpenAI-style chat or token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode import ids, marks
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.messages import (
    holds_messages,
    parsed,
    read_messages,
    read_tools,
    text_of,
    turn,
)
from mlxtune.data.encode.record import Record, is_blank
from mlxtune.errors import near_miss

Chat = list[dict[str, Any]]

SIDES = ("chosen", "rejected")
_OPTIONAL = ("input", "context", "history", "system", "tools", "chat_template_kwargs")
_OTHER_FIELDS = ("conversations", "instruction", "output", "response", *_OPTIONAL)
_IS_A_PAIR = "this row is a preference pair. Set objective: dpo or objective: orpo to train on it."


@dataclass(frozen=True)
class Content:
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
    """Those by which a table's header is recognized."""
    return *features.model_dump().values(), *_OTHER_FIELDS, *SIDES, "input_ids", "tokens"


def as_record(written: Mapping[Any, Any], features: Features, more: Sequence[str] = ()) -> Record:
    known = *field_names(features), *ids.FIELDS, *marks.MARKS, *marks.VERDICTS, *more
    return Record(written, {*known})


def read_content(
    written: Any, features: Features, prefer_chat: bool, system_prompt: str | None = None
) -> Content:
    """A row with both `text` and Alpaca's fields is text, as in mlx-lm, unless `prefer_chat`."""
    if not isinstance(written, Mapping):
        raise RecordError('a row should be an object, such as {"text": "..."}.')
    record = as_record(written, features)
    content = _form(record, features, prefer_chat)
    if content.messages:
        if all(side in record for side in SIDES) and content.messages[-1]["role"] != "assistant":
            raise RecordError(_IS_A_PAIR)
        content = in_its_setting(content, record, system_prompt, content.form != "messages")
    elif system_prompt:
        record.remarks.append("system_prompt is only for chats, so it is left out of {rows}.")
    if is_left_out(record, marks.VERDICTS if content.messages else ()):
        content = nothing(content.form)
    return replace(content, notices=tuple(record.notices()))


def _form(record: Record, features: Features, prefer_chat: bool) -> Content:
    text, chat = features.text_feature, features.chat_feature
    prompt, completion = features.prompt_feature, features.completion_feature
    wants_text = text in record and (text != "text" or not prefer_chat)
    if wants_text and text != "text":
        return Content("text", text_of(record[text], text))
    if prompt in record and completion in record:
        messages = turns(record, prompt, "user") + turns(record, completion, "assistant")
        return Content("prompt/completion", "", messages)
    if chat in record:
        return Content("messages", "", read_messages(record[chat], chat, record.remarks))
    if "conversations" in record and not wants_text:
        messages = read_messages(record["conversations"], "conversations", record.remarks)
        return Content("ShareGPT", "", messages)
    # Dolly calls the answer response. A row that has text as well has always been read as text.
    output = "output" if "output" in record or text in record else "response"
    if "instruction" in record and output in record and not wants_text:
        messages = [*alpaca_request(record), turn("assistant", text_of(record[output], output))]
        return Content("Alpaca", "", messages)
    if text in record:
        return Content("text", text_of(record[text], text))
    if ids.has_ids(record):
        tokens, trained = ids.read_ids(record)
        if prefer_chat and trained[1:].all():
            record.remarks.append("train_on cannot mask the token ids of {rows}. Give labels too.")
        return Content("token ids", tokens=tokens, trained=trained)
    raise RecordError(_IS_A_PAIR if all(s in record for s in SIDES) else _explain(record, features))


def in_its_setting(chat: Content, record: Record, system_prompt: str | None, wrap: bool) -> Content:
    """With the row's system message, tools and template variables. `wrap` is `read_tools`'s."""
    messages, own = chat.messages, record.peek("system")
    if messages[0]["role"] not in ("system", "developer") or messages[0]["content"] == own:
        system = system_prompt if is_blank(record["system"]) else text_of(own, "system")
        if system and messages[0]["role"] not in ("system", "developer"):
            messages = [turn("system", system), *messages]
    given = record["chat_template_kwargs"]
    variables = {} if is_blank(given) else parsed(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise RecordError(
            'chat_template_kwargs should be an object, such as {"enable_thinking": false}.'
        )
    tools = read_tools(record["tools"], wrap)
    return replace(chat, messages=messages, tools=tools, template_kwargs=dict(variables))


def is_left_out(record: Record, verdicts: tuple[str, ...] = ()) -> bool:
    """Whether the whole row is marked as not to be trained.

    A `label` of 0 is more likely a class than a verdict, so of the `verdicts` only false counts.
    """
    for key in record.unread():
        value = record.peek(key)
        is_mark = key in marks.MARKS or (
            key in verdicts and str(value).lower() in ("true", "false")
        )
        is_clear = is_mark and marks.amount(value) in (0, 1)
        if is_clear and bool(marks.amount(record[key])) != marks.MARKS.get(key, True):
            notice = (
                f"The field {key} marks {{rows}} as not to be trained. Remove it to train there."
            )
            record.remarks.append(notice)
            return True
    return False


def nothing(form: str) -> Content:
    """In place of a row that is left out."""
    return Content(form, tokens=np.zeros(0, np.int32), trained=np.zeros(0, bool))


def turns(record: Record, key: str, role: str) -> Chat:
    """A field's messages, or its text as one message of this `role`."""
    if not holds_messages(value := record[key]):
        return [turn(role, text_of(value, key))]
    if isinstance(value, str):
        record.remarks.append(f"In {{rows}}, the text of {key} is JSON, and is read as messages.")
    return read_messages(value, key, record.remarks)


def alpaca_request(record: Record) -> Chat:
    """Its history, and the request that is to be answered. Dolly calls the input context."""
    second = "input" if "input" in record or "response" not in record else "context"
    given = [key for key in ("instruction", second) if not is_blank(record[key])]
    history = [] if is_blank(record["history"]) else parsed(record["history"], "history")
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


def hint(record: Record, features: Features) -> str:
    """A guess at what is wrong with a record whose fields make no form."""
    known = field_names(features)
    others = {str(key)[:40]: value for key, value in record.fields.items() if key not in known}
    slips = ((key, near_miss(key.lower(), known, 0.75)) for key in list(others)[:50])
    if found := next((f" Did you mean {meant} for {key}?" for key, meant in slips if meant), ""):
        return found
    lists = (value for value in others.values() if isinstance(value, list) and value)
    if len(record.fields) <= 3 and any(isinstance(value[0], Mapping) for value in lists):
        return " If the rows are in a list inside this object, save that list alone."
    return ""


def _explain(record: Record, features: Features) -> str:
    for key in field_names(features):
        if key in record.fields and key not in record and key not in _OPTIONAL:
            return f"{key} should be text, not null. Fill it in, or remove the row."
    return (
        f"the row has the fields {record.names()}. It needs {features.text_feature};"
        f" {features.prompt_feature} and {features.completion_feature}; {features.chat_feature};"
        " conversations; instruction and output; or input_ids. Other names go in text_feature,"
        f" prompt_feature, completion_feature or chat_feature.{hint(record, features)}"
    )
