"""The forms that a record can take, all read as plain text, an OpenAI-style chat or token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode import ids, marks
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.labels import as_label
from mlxtune.data.encode.messages import (
    Chat,
    holds_messages,
    parsed,
    read_messages,
    read_tools,
    text_of,
    turn,
)
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.record import PROMPT_NAMES, Record, is_blank
from mlxtune.data.encode.row_notices import RowNotice
from mlxtune.data.gold_answers import gold_answers
from mlxtune.errors import near_miss

SIDES = ("chosen", "rejected")
QUESTION_FORM = "question/answers"
TEACHER_CONTEXT = "teacher_context"
_OPTIONAL = ("input", "context", "history", "system", "tools", "chat_template_kwargs")
_OTHER_FIELDS = ("conversations", "instruction", "output", "response", *_OPTIONAL)
_CHAT_FIELDS = ("conversations", "instruction", "system", "tools", "chat_template_kwargs")
_IS_A_PAIR = "this row is a preference pair. It needs objective: dpo, orpo or simpo."
_NO_SYSTEM_PROMPT = RowNotice("system_prompt is only for chats, so it is left out of {rows}.")
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Content:
    """A record as plain `text`, as a chat of `messages`, or as `tokens` and which are `trained`.

    A message that is not to be trained has `weight` 0. A text that is a prompt and its answer has
    an `answer_start`. `form` is the name of the record's format, as `mlxtune data` shows it.
    """

    form: str
    text: str = ""
    messages: Chat = field(default_factory=list)
    tools: list[Any] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tokens: np.ndarray | None = None
    trained: np.ndarray | None = None
    notices: tuple[RowNotice, ...] = ()
    answer_start: int | None = None

    @property
    def answer(self) -> str | None:
        """The text of the answer that it ends with, if it ends with one."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            return self.messages[-1]["content"]
        return None if self.answer_start is None else self.text[self.answer_start :]


def field_names(features: Features) -> tuple[str, ...]:
    """Return the names of the fields by which a table's header is recognized."""
    named = (
        features.text_feature,
        features.prompt_feature,
        *features.prompt_columns,
        features.completion_feature,
        features.chat_feature,
    )
    return (*named, *_OTHER_FIELDS, *SIDES, "input_ids", "tokens")


def as_record(written: Mapping[Any, Any], features: Features, more: Sequence[str] = ()) -> Record:
    """Wrap a row, so that the known fields and `more` are found in upper or lower case."""
    known = (
        *field_names(features),
        *ids.FIELDS,
        *marks.MARKS,
        *marks.VERDICTS,
        TEACHER_CONTEXT,
        *more,
    )
    record = Record(written, {*known, features.label_feature})
    if features.prompt_columns and features.prompt_feature not in record:
        _join_prompt_columns(record, features)
    return record


def _join_prompt_columns(record: Record, features: Features) -> None:
    """Replace the prompt's columns by one field, in which each value stands under its name.

    An empty value is left out. A record that has none of the columns stays as it is.
    """
    keys = {str(key).strip().lower(): key for key in record.fields}
    missing = [name for name in features.prompt_columns if name.lower() not in keys]
    if len(missing) == len(features.prompt_columns):
        return
    if missing:
        raise RecordError(
            f"the row has no {missing[0]}, which is part of the prompt. Add that column, even if"
            " it is empty, or correct prompt_feature."
        )
    sections = []
    for name in features.prompt_columns:
        text = text_of(as_label(record.fields.pop(keys[name.lower()])), name)
        if text.strip():
            sections.append(f"{name}:\n{text}")
    record.fields[features.prompt_feature] = "\n\n".join(sections)


def read_content(
    written: Any, features: Features, prompt_format: PromptFormat, prefer_chat: bool
) -> Content:
    """Read a record that is one example.

    A row with both `text` and Alpaca's fields is text, as in mlx-lm, unless `prefer_chat`.
    """
    if not isinstance(written, Mapping):
        raise RecordError('a row should be an object, such as {"text": "..."}.')
    record = as_record(written, features)
    answer = features.completion_feature
    if prompt_format.answers_are_labels and answer in record.fields:
        record.fields[answer] = as_label(record.peek(answer))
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
        wrap_tools = content.form != "messages"
        content = with_chat_settings(content, record, prompt_format.system_prompt, wrap_tools)
    elif prompt_format.system_prompt:
        record.notices.append(_NO_SYSTEM_PROMPT)
    has_answer = bool(content.messages) or content.answer_start is not None
    verdict_key = marks.verdict_key(record, features) if has_answer else None
    if is_left_out(record, verdict_key):
        content = empty_content(content.form)
    # A context is for a teacher alone, and its source is for people.
    expected = (TEACHER_CONTEXT, "source") if TEACHER_CONTEXT in record.fields else ()
    return replace(content, notices=record.final_notices(features, expected))


def is_continued(
    record: Record, features: Features, prompt_format: PromptFormat, answers: Sequence[str]
) -> bool:
    """Tell whether the record's prompt is a string that the model sees without the template.

    That is so if there is no template, or if the string has been put into it already. `answers` are
    the fields that may follow the prompt.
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
    """Tell whether the record has a column that only chats have.

    A column counts also where it is empty, so that all rows of a table are read alike.
    """
    return any(key in record.fields for key in (features.chat_feature, *_CHAT_FIELDS))


def joined(form: str, record: Record, prompt_key: str, answer_key: str) -> Content:
    """Join two of the record's strings into one text."""
    prompt = text_of(record[prompt_key], prompt_key)
    answer = text_of(record[answer_key], answer_key)
    return Content(form, prompt + answer, answer_start=len(prompt))


def _has_named_text(record: Record, features: Features) -> bool:
    return features.text_feature != "text" and features.text_feature in record


def _form(record: Record, features: Features, prefer_chat: bool) -> Content:
    """Read the record in the first form that its fields make."""
    text = features.text_feature
    if _has_named_text(record, features):
        return Content("text", text_of(record[text], text))
    if chat := _chat_form(record, features, prefers_text=text in record and not prefer_chat):
        return chat
    if text in record:
        _check_no_lone_named_column(record, features)
        return Content("text", text_of(record[text], text))
    if ids.has_ids(record):
        tokens, trained = ids.read_ids(record)
        return Content("token ids", tokens=tokens, trained=trained)
    if all(side in record for side in SIDES):
        raise RecordError(_IS_A_PAIR)
    if chat := question_form(record, features):
        return chat
    raise RecordError(_why_no_form(record, features))


def question_form(record: Record, features: Features) -> Content | None:
    """Read a question with a list of accepted `answers` as a chat that has the first of them."""
    key = features.prompt_feature if features.prompt_feature in record else "question"
    answers = gold_answers(record.fields)
    if key not in record or not answers:
        return None
    record["answers"]  # Indexing counts the field as read.
    return Content(
        QUESTION_FORM, messages=[*turns(record, key, "user"), turn("assistant", answers[0])]
    )


def _chat_form(record: Record, features: Features, prefers_text: bool) -> Content | None:
    """Read the record as a chat, if it is one. `prefers_text` rules out ShareGPT and Alpaca."""
    prompt, completion = features.prompt_feature, features.completion_feature
    if prompt in record and completion in record:
        messages = turns(record, prompt, "user") + turns(record, completion, "assistant")
        return Content("prompt/completion", messages=messages)
    chat = features.chat_feature
    if chat in record:
        return Content("messages", messages=read_messages(record[chat], chat, record.notices))
    if prefers_text:
        return None
    if "conversations" in record:
        messages = read_messages(record["conversations"], "conversations", record.notices)
        return Content("ShareGPT", messages=messages)
    # Dolly calls the answer response. A row that has both that and text is read as text.
    output = "output" if "output" in record or features.text_feature in record else "response"
    if "instruction" in record and output in record:
        messages = [*alpaca_request(record), turn("assistant", text_of(record[output], output))]
        return Content("Alpaca", messages=messages)
    return None


def _check_no_lone_named_column(record: Record, features: Features) -> None:
    """Refuse a row that has the config's column of prompts or that of answers, but not both."""
    prompt, completion = features.prompt_feature, features.completion_feature
    for named, other in ((prompt, completion), (completion, prompt)):
        if named not in ("prompt", "completion") and named in record:
            raise RecordError(
                f"the row has {named} but no {other}. Name the column of the prompts in"
                " prompt_feature, and that of the answers in completion_feature."
            )


def with_chat_settings(
    chat: Content, record: Record, system_prompt: str | None, wrap_tools: bool
) -> Content:
    """Add the row's system message, tools and template variables to a chat.

    A system message in the chat wins over the row's field, and that over the `system_prompt`.
    """
    messages = chat.messages
    has_system = messages[0]["role"] in _SYSTEM_ROLES
    # A field that only repeats the chat's system message counts as read.
    if not has_system or messages[0]["content"] == record.peek("system"):
        own = record["system"]
        system = system_prompt if is_blank(own) else text_of(own, "system")
        if system and not has_system:
            messages = [turn("system", system), *messages]
    given = record["chat_template_kwargs"]
    variables = {} if is_blank(given) else parsed(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise RecordError(
            'chat_template_kwargs should be an object, such as {"enable_thinking": false}.'
        )
    tools = read_tools(record["tools"], wrap_tools)
    return replace(chat, messages=messages, tools=tools, template_kwargs=dict(variables))


def is_left_out(record: Record, verdict_key: str | None = None) -> bool:
    """Tell whether the whole row is marked as not to be trained, and if so add a notice.

    A `label` of 0 may be a class, so as a verdict only false counts.
    """
    for key in record.unread():
        value = record.peek(key)
        is_mark = key in marks.MARKS or (key == verdict_key and marks.is_truth_value(value))
        if not is_mark or marks.amount(value) not in (0, 1):
            continue
        is_true = marks.amount(record[key]) == 1  # Indexing counts the field as read.
        if is_true != marks.MARKS.get(key, True):
            notice = (
                f"The field {key} marks {{rows}} as not to be trained. Remove it to train there."
            )
            if key == verdict_key:
                notice += " objective: kto learns from bad answers too."
            record.notices.append(RowNotice(notice))
            return True
    return False


def empty_content(form: str) -> Content:
    """Return what stands in for a row that is left out."""
    return Content(form, tokens=np.zeros(0, np.int32), trained=np.zeros(0, bool))


def turns(record: Record, key: str, role: str) -> Chat:
    """Read a field's messages, or its text as one message of this `role`."""
    value = record[key]
    if not holds_messages(value):
        return [turn(role, text_of(value, key))]
    if isinstance(value, str):
        notice = RowNotice(f"In {{rows}}, the text of {key} is JSON, and is read as messages.")
        record.notices.append(notice)
    return read_messages(value, key, record.notices)


def alpaca_request(record: Record) -> Chat:
    """Read an Alpaca row's history, and the request that is to be answered."""
    # Dolly calls the input context.
    input_key = "input" if "input" in record or "response" not in record else "context"
    given = [key for key in ("instruction", input_key) if not is_blank(record[key])]
    history = [] if is_blank(record["history"]) else parsed(record["history"], "history")
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise RecordError("history should be a list of [request, answer] pairs.")
    chat = []
    for request, answer in history:
        chat.append(turn("user", text_of(request, "history")))
        chat.append(turn("assistant", text_of(answer, "history")))
    return [*chat, turn("user", "\n\n".join(text_of(record[key], key) for key in given))]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def likely_prompt(record: Record) -> str | None:
    """Return a field that is not read, and whose name says that it may hold the prompt."""
    return next((key for key in record.unread() if str(key).lower() in PROMPT_NAMES), None)


def hint(record: Record, features: Features) -> str:
    """Guess what is wrong with a record whose fields make no form. A guess starts with a space."""
    known = field_names(features)
    others = {str(key)[:40]: value for key, value in record.fields.items() if key not in known}
    for key in list(others)[:50]:
        if meant := near_miss(key.lower(), known, 0.75):
            return f" Did you mean {meant} for {key}?"
    lists = (value for value in others.values() if isinstance(value, list) and value)
    if len(record.fields) <= 3 and any(isinstance(value[0], Mapping) for value in lists):
        return " If the rows are in a list inside this object, save that list alone."
    return ""


def _why_no_form(record: Record, features: Features) -> str:
    for key in field_names(features):
        if key in record.fields and key not in record and key not in _OPTIONAL:
            return f"{key} should be text, not null. Fill it in, or remove the row."
    if "question" in record and isinstance(record.peek("answers"), list | Mapping):
        return 'answers should list at least one, as in ["Paris"]. Add it, or remove the row.'
    return (
        f"the row has the fields {record.names()}. It needs {features.text_feature};"
        f" {features.prompt_feature} and {features.completion_feature}; {features.chat_feature};"
        " conversations; instruction and output; or input_ids. Other names go in text_feature,"
        f" prompt_feature, completion_feature or chat_feature.{hint(record, features)}"
    )
