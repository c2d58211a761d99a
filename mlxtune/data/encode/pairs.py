"""The forms of a preference pair, all read as a prompt and two answers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode import forms, ids
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import SIDES, Content
from mlxtune.data.encode.messages import Chat, holds_messages, text_of
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.record import Record
from mlxtune.data.encode.row_notices import RowNotice
from mlxtune.data.encode.template import shared_start

_NO_CHOSEN = RowNotice(
    "The chosen answer is empty in {rows}, which would teach the model to say nothing, so such"
    " pairs are skipped. Fill it in."
)
_NO_REJECTED = RowNotice(
    "The rejected answer is empty in {rows}. Fill it in, unless that is what you mean."
)


@dataclass(frozen=True)
class Pair:
    """A prompt and its two answers, all as texts, as chats or as token ids.

    Each side includes the prompt. The notices for the whole row are those of `chosen`.
    """

    prompt: Content
    chosen: Content
    rejected: Content


def read_pair(written: Any, features: Features, prompt_format: PromptFormat) -> Pair:
    """Read a record that has a chosen and a rejected answer."""
    if not isinstance(written, Mapping):
        raise RecordError("a row should be an object with prompt, chosen and rejected.")
    record = forms.as_record(written, features)
    if not all(key in record for key in SIDES):
        raise RecordError(_why_no_pair(record, features, prompt_format))
    if all(_holds_ids(record.peek(key)) for key in SIDES):
        pair = _token_ids(record)
    elif forms.is_continued(record, features, prompt_format, SIDES):
        pair = _texts(record, features.prompt_feature)
    elif _has_no_prompt(record, features) and not prompt_format.system_prompt:
        pair = _whole_texts(record, prompt_format)
    else:
        pair = _chats(record, features, prompt_format.system_prompt)
    # Where the prompt is only what two texts share, one may rightly end where the other goes on.
    is_implied = not pair.prompt.messages and features.prompt_feature not in record
    prompt = replace(pair.prompt, text="") if is_implied else pair.prompt
    is_unanswered = _is_silent(pair.chosen, prompt)
    if is_unanswered:
        record.notices.append(_NO_CHOSEN)
    elif _is_silent(pair.rejected, prompt):
        record.notices.append(_NO_REJECTED)
    if forms.is_left_out(record) or is_unanswered:
        empty = forms.empty_content(pair.prompt.form)
        pair = Pair(empty, empty, empty)
    return replace(pair, chosen=replace(pair.chosen, notices=record.final_notices(features)))


def _holds_ids(side: Any) -> bool:
    return isinstance(side, Mapping) and ids.has_ids(Record(side, ()))


def _has_no_prompt(record: Record, features: Features) -> bool:
    """Tell whether its sides are two whole texts."""
    has_messages = any(holds_messages(record.peek(key)) for key in SIDES)
    has_prompt = features.prompt_feature in record or forms.has_chat_column(record, features)
    return not has_messages and not has_prompt


def _is_silent(side: Content, prompt: Content) -> bool:
    """Tell whether a side has neither text nor a call after the prompt."""
    answers = side.messages[len(prompt.messages) :]
    said = side.text[len(prompt.text) :] + "".join(answer["content"] for answer in answers)
    has_calls = any("tool_calls" in answer for answer in answers)
    return side.tokens is None and not has_calls and not said.strip()


def _token_ids(record: Record) -> Pair:
    def side(key: str) -> Content:
        tokens, trained = ids.read_ids(Record(record[key], ()))
        return Content("preference ids", tokens=tokens, trained=trained)

    return Pair(forms.empty_content("preference ids"), side("chosen"), side("rejected"))


def _texts(record: Record, prompt_key: str) -> Pair:
    form = "preference texts"
    return Pair(
        prompt=Content(form, text_of(record[prompt_key], prompt_key)),
        chosen=forms.joined(form, record, prompt_key, "chosen"),
        rejected=forms.joined(form, record, prompt_key, "rejected"),
    )


def _whole_texts(record: Record, prompt_format: PromptFormat) -> Pair:
    """Read two whole texts, whose prompt is the start that they share."""
    chosen, rejected = (text_of(record[key], key) for key in SIDES)
    field = None if prompt_format.strings_by_objective else forms.likely_prompt(record)
    if field and str(record.peek(field)).strip() not in chosen:
        raise _unread_prompt(field)
    # A space belongs to the word after it, as it does for most tokenizers.
    prompt = chosen[: shared_start(chosen, rejected)].removesuffix(" ")
    form = "preference texts"
    return Pair(Content(form, prompt), Content(form, chosen), Content(form, rejected))


def _unread_prompt(field: str) -> RecordError:
    return RecordError(
        f"chosen and rejected need a prompt. If {field} holds it, set prompt_feature: {field}."
    )


def _chats(record: Record, features: Features, system_prompt: str | None) -> Pair:
    """Read two answers to a prompt, or two whole chats that begin alike."""
    chosen, rejected = (forms.turns(record, key, "assistant") for key in SIDES)
    if all(side[0]["role"] != "assistant" for side in (chosen, rejected)):
        common = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        prompt, chosen, rejected = chosen[:common], chosen[common:], rejected[common:]
        if any(record.peek(features.prompt_feature) == message["content"] for message in prompt):
            read_prompt(record, features)  # It only repeats the start of these whole chats.
    else:
        prompt = read_prompt(record, features)
    if not prompt and (field := forms.likely_prompt(record)):
        raise _unread_prompt(field)
    if not prompt:
        raise RecordError(
            f"chosen and rejected need a prompt. Add {features.prompt_feature}, name its field in"
            " prompt_feature, or begin both with the same messages."
        )
    for key, answer in zip(SIDES, (chosen, rejected), strict=True):
        if answer[0]["role"] != "assistant":
            raise RecordError(
                f"{key} goes on from the prompt with a {answer[0]['role']} message. Give both sides"
                " the same prompt, followed by the assistant's answer."
            )
    request = forms.with_chat_settings(
        Content("preference chats", messages=prompt),
        record,
        system_prompt,
        wrap_tools="conversations" in record,
    )
    return Pair(
        prompt=request,
        chosen=replace(request, messages=request.messages + chosen),
        rejected=replace(request, messages=request.messages + rejected),
    )


def read_prompt(record: Record, features: Features) -> Chat:
    """Read a record's prompt as a chat, which is empty if it has none."""
    for key in (features.prompt_feature, features.chat_feature, "conversations"):
        if key in record:
            return forms.turns(record, key, "user")
    return forms.alpaca_request(record) if "instruction" in record else []


def _why_no_pair(record: Record, features: Features, prompt_format: PromptFormat) -> str:
    hint = forms.hint(record, features)
    if present := [key for key in SIDES if key in record]:
        [missing] = [key for key in SIDES if key not in record]
        return f"the row has {present[0]} but no {missing}. Add it.{hint}"
    try:
        form = forms.read_content(record.fields, features, prompt_format, prefer_chat=False).form
    except RecordError:
        return (
            f"the row has the fields {record.names()}. A preference pair needs chosen and"
            f" rejected.{hint}"
        )
    return f"this is a {form} row, with no chosen and rejected. It needs objective: sft."
