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
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.record import PROMPT_NAMES, Record, is_blank
from mlxtune.errors import near_miss

Chat = list[dict[str, Any]]

SIDES = ("chosen", "rejected")
_OPTIONAL = ("input", "context", "history", "system", "tools", "chat_template_kwargs")
_OTHER_FIELDS = ("conversations", "instruction", "output", "response", *_OPTIONAL)
_CHAT_FIELDS = ("conversations", "instruction", "system", "tools", "chat_template_kwargs")
_IS_A_PAIR = "this row is a preference pair. It needs objective: dpo or objective: orpo."


@dataclass(frozen=True)
class Content:
    """A record as plain `text`, as a chat of `messages`, or as `tokens` and which are `trained`.

    A message that is not to be trained has `weight` 0. A text that is a prompt and its answer has
    an `answer_start`. `notices` are as in `Encoded`.
    """

    form: str
    text: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tokens: np.ndarray | None = None
    trained: np.ndarray | None = None
    notices: tuple[str, ...] = ()
    answer_start: int | None = None


def field_names(features: Features) -> tuple[str, ...]:
    """Those by which a table's header is recognized."""
    named = features.text_feature, features.prompt_feature, features.completion_feature
    return *named, features.chat_feature, *_OTHER_FIELDS, *SIDES, "input_ids", "tokens"


def as_record(written: Mapping[Any, Any], features: Features, more: Sequence[str] = ()) -> Record:
    known = *field_names(features), *ids.FIELDS, *marks.MARKS, *marks.VERDICTS, *more
    return Record(written, {*known, features.label_feature})


def read_content(
    written: Any, features: Features, prompt_format: PromptFormat, prefer_chat: bool
) -> Content:
    """A row with both `text` and Alpaca's fields is text, as in mlx-lm, unless `prefer_chat`."""
    if not isinstance(written, Mapping):
        raise RecordError('a row should be an object, such as {"text": "..."}.')
    record, answer = as_record(written, features), features.completion_feature
    if (
        answer in record
        and not _has_named_text(record, features)
        and not prompt_format.strings_by_objective
        and is_continued(record, features, prompt_format, [answer])
    ):
        content = joined("strings", record, features.prompt_feature, answer)
    else:
        content = _form(record, features, prefer_chat)
    if content.messages:
        if all(side in record for side in SIDES) and content.messages[-1]["role"] != "assistant":
            raise RecordError(_IS_A_PAIR)
        wrap = content.form != "messages"
        content = in_its_setting(content, record, prompt_format.system_prompt, wrap)
    elif prompt_format.system_prompt:
        record.remarks.append("system_prompt is only for chats, so it is left out of {rows}.")
    has_answer = bool(content.messages) or content.answer_start is not None
    if is_left_out(record, marks.verdict_key(record, features) if has_answer else None):
        content = nothing(content.form)
    return replace(content, notices=tuple(record.notices(features)))


def is_continued(
    record: Record, features: Features, prompt_format: PromptFormat, answers: Sequence[str]
) -> bool:
    """Whether the record's prompt is a string that the model sees as it is, without the template.

    That is so if there is no template, or if the string has been put into it already. `answers`
    are the fields that may follow the prompt.
    """
    key = features.prompt_feature
    if key not in record or any(holds_messages(record.peek(each)) for each in (key, *answers)):
        return False
    if prompt_format.strings_by_objective:
        return not prompt_format.system_prompt and not has_chat_column(record, features)
    if prompt_format.has_template:
        return prompt_format.is_in_template(text_of(record.peek(key), key))
    needs_a_chat = any(not is_blank(record.peek(each)) for each in ("system", "tools"))
    return not needs_a_chat and not prompt_format.system_prompt


def has_chat_column(record: Record, features: Features) -> bool:
    """A column counts also where it is empty, so that all rows of a table are read alike."""
    return any(key in record.fields for key in (features.chat_feature, *_CHAT_FIELDS))


def joined(form: str, record: Record, prompt_key: str, answer_key: str) -> Content:
    """Two of the record's strings as one text."""
    prompt, answer = (text_of(record[key], key) for key in (prompt_key, answer_key))
    return Content(form, prompt + answer, answer_start=len(prompt))


def _has_named_text(record: Record, features: Features) -> bool:
    return features.text_feature != "text" and features.text_feature in record


def _form(record: Record, features: Features, prefer_chat: bool) -> Content:
    text, chat = features.text_feature, features.chat_feature
    prompt, completion = features.prompt_feature, features.completion_feature
    wants_text = text in record and (text != "text" or not prefer_chat)
    if _has_named_text(record, features):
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
    for named, other in ((prompt, completion), (completion, prompt)):
        if named not in ("prompt", "completion") and named in record and text in record:
            raise RecordError(
                f"the row has {named} but no {other}. Name the column of the prompts in"
                " prompt_feature, and that of the answers in completion_feature."
            )
    if text in record:
        return Content("text", text_of(record[text], text))
    if ids.has_ids(record):
        tokens, trained = ids.read_ids(record)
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


def is_left_out(record: Record, verdict_key: str | None = None) -> bool:
    """Whether the whole row is marked as not to be trained.

    A `label` of 0 may be a class, so as a verdict only false counts.
    """
    for key in record.unread():
        value = record.peek(key)
        is_mark = key in marks.MARKS or (key == verdict_key and marks.is_truth_value(value))
        is_clear = is_mark and marks.amount(value) in (0, 1)
        if is_clear and bool(marks.amount(record[key])) != marks.MARKS.get(key, True):
            notice = (
                f"The field {key} marks {{rows}} as not to be trained. Remove it to train there."
            )
            if key == verdict_key:
                notice += " objective: kto learns from bad answers too."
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


def likely_prompt(record: Record) -> str | None:
    """A field that is not read, and whose name says that it may hold the prompt."""
    return next((key for key in record.unread() if str(key).lower() in PROMPT_NAMES), None)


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
