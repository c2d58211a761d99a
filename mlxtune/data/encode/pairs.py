"""The forms of a preference pair, all read as a prompt and two answers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode import forms, ids
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import SIDES, Chat, Content
from mlxtune.data.encode.messages import holds_messages, text_of
from mlxtune.data.encode.record import Record
from mlxtune.data.encode.template import shared_start

_CHAT_FIELDS = ("conversations", "instruction", "system", "tools", "chat_template_kwargs")
_NO_ANSWER = (
    "The chosen answer is empty in {rows}, which would teach the model to say nothing, so such"
    " pairs are skipped. Fill it in."
)
_NO_REJECTED = "The rejected answer is empty in {rows}. Fill it in, unless that is what you mean."


@dataclass(frozen=True)
class Pair:
    """All three are texts, chats or token ids. Each side includes the prompt.

    The notices for the whole row are those of `chosen`.
    """

    prompt: Content
    chosen: Content
    rejected: Content


def read_pair(written: Any, features: Features, system_prompt: str | None = None) -> Pair:
    if not isinstance(written, Mapping):
        raise RecordError("a row should be an object with prompt, chosen and rejected.")
    record = forms.as_record(written, features)
    if not all(key in record for key in SIDES):
        raise RecordError(_explain(record, features))
    values = [record.peek(key) for key in (*SIDES, features.prompt_feature)]
    if all(isinstance(side, Mapping) and ids.has_ids(Record(side, ())) for side in values[:2]):
        sides = (ids.read_ids(Record(record[key], ())) for key in SIDES)
        found = (Content("preference ids", tokens=tokens, trained=mask) for tokens, mask in sides)
        pair = Pair(forms.nothing("preference ids"), *found)
    elif has_chat_field(record, features) or system_prompt or any(map(holds_messages, values)):
        pair = _chats(record, features, system_prompt)
    else:
        pair = _texts(record, features)
    # Where the prompt is only what two texts share, one may rightly end where the other goes on.
    is_implied = not pair.prompt.messages and features.prompt_feature not in record
    prompt = replace(pair.prompt, text="") if is_implied else pair.prompt
    is_unanswered = _is_silent(pair.chosen, prompt)
    if is_unanswered or _is_silent(pair.rejected, prompt):
        record.remarks.append(_NO_ANSWER if is_unanswered else _NO_REJECTED)
    if forms.is_left_out(record) or is_unanswered:
        pair = Pair(*[forms.nothing(pair.prompt.form)] * 3)
    return replace(pair, chosen=replace(pair.chosen, notices=tuple(record.notices())))


def has_chat_field(record: Record, features: Features) -> bool:
    """A column counts also where it is empty, so that all rows of a table are read alike."""
    return any(key in record.fields for key in (features.chat_feature, *_CHAT_FIELDS))


def _is_silent(side: Content, prompt: Content) -> bool:
    answers = side.messages[len(prompt.messages) :]
    said = [side.text[len(prompt.text) :], *(answer["content"] for answer in answers)]
    calls = any("tool_calls" in answer for answer in answers)
    return side.tokens is None and not calls and not "".join(said).strip()


def _texts(record: Record, features: Features) -> Pair:
    chosen, rejected = (text_of(record[key], key) for key in SIDES)
    if (key := features.prompt_feature) in record:
        prompt = text_of(record[key], key)
        chosen, rejected = prompt + chosen, prompt + rejected
    else:  # A space belongs to the word after it, as it does for most tokenizers.
        prompt = chosen[: shared_start(chosen, rejected)].removesuffix(" ")
    return Pair(*(Content("preference texts", text) for text in (prompt, chosen, rejected)))


def _chats(record: Record, features: Features, system_prompt: str | None) -> Pair:
    chosen, rejected = (forms.turns(record, key, "assistant") for key in SIDES)
    if all(side[0]["role"] != "assistant" for side in (chosen, rejected)):
        common = min(shared_start(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        prompt, chosen, rejected = chosen[:common], chosen[common:], rejected[common:]
        if any(record.peek(features.prompt_feature) == message["content"] for message in prompt):
            read_prompt(record, features)  # It only repeats the start of these whole chats.
    else:
        prompt = read_prompt(record, features)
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
    request = Content("preference chats", "", prompt)
    request = forms.in_its_setting(request, record, system_prompt, "conversations" in record)
    sides = (replace(request, messages=request.messages + side) for side in (chosen, rejected))
    return Pair(request, *sides)


def read_prompt(record: Record, features: Features) -> Chat:
    for key in (features.prompt_feature, features.chat_feature, "conversations"):
        if key in record:
            return forms.turns(record, key, "user")
    return forms.alpaca_request(record) if "instruction" in record else []


def _explain(record: Record, features: Features) -> str:
    hint = forms.hint(record, features)
    if present := [key for key in SIDES if key in record]:
        [missing] = {*SIDES} - {*present}
        return f"the row has {present[0]} but no {missing}. Add it.{hint}"
    try:
        form = forms.read_content(record.fields, features, prefer_chat=False).form
    except RecordError:
        return (
            f"the row has the fields {record.names()}. A preference pair needs chosen and"
            f" rejected.{hint}"
        )
    return f"this is a {form} row, with no chosen and rejected. Set objective: sft to train on it."
