"""Records as a prompt and perhaps an answer: for the model to complete, or with KTO's label."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode import forms, marks
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Content
from mlxtune.data.encode.messages import text_of
from mlxtune.data.encode.pairs import read_prompt
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.record import Record, is_blank
from mlxtune.data.read.text import WrittenFloat

_ANSWER_FIELDS = ("output", "response")
_EXPECTED_FIELDS = ("answer", "solution", "expected")


@dataclass(frozen=True)
class Exchange:
    """A record's `prompt`, and the `whole` of prompt and answer if it has an answer.

    Both are texts, or both are chats.
    """

    prompt: Content
    whole: Content | None
    record: Record

    @property
    def answer(self) -> dict[str, Any]:
        """The answer as a message, which is empty if there is none."""
        if self.whole and self.whole.messages:
            return self.whole.messages[len(self.prompt.messages)]
        return {"content": self.whole.text[len(self.prompt.text) :]} if self.whole else {}

    def expected(self) -> str | None:
        """Return what a completion is compared with. A final answer wins over a worked one."""
        for key in _EXPECTED_FIELDS:
            value = self.record.peek(key)
            if not is_blank(value) and isinstance(value, str | int | float):
                return _as_written(value)
        return self.answer.get("content")

    def label(self, features: Features) -> float:
        """Return 1 for a good answer, and 0 for a bad one."""
        key = marks.verdict_key(self.record, features)
        if not key:
            raise RecordError(
                f"the row has the fields {self.record.names()}. kto needs a label too: true for a"
                " good answer, or false for a bad one. Another name goes in label_feature."
            )
        label = marks.verdict(self.record[key])
        if label is None:
            raise RecordError(f"{key} should be true for a good answer, or false for a bad one.")
        return float(label)


def read_exchange(
    written: Any, features: Features, prompt_format: PromptFormat, needs_prompt: bool = True
) -> Exchange:
    """Read a record that may have an answer. Without a prompt, it gets an empty message."""
    if not isinstance(written, Mapping):
        raise RecordError('a row should be an object, such as {"prompt": "..."}.')
    record = forms.as_record(written, features, _EXPECTED_FIELDS)
    prompt_key = features.prompt_feature
    answer_keys = (features.completion_feature, *_ANSWER_FIELDS)
    answer_key = next((key for key in answer_keys if key in record), "")
    if forms.is_continued(record, features, prompt_format, [answer_key]):
        request = Content("strings", text_of(record[prompt_key], prompt_key))
        whole = forms.joined("strings", record, prompt_key, answer_key) if answer_key else None
        return Exchange(request, whole, record)
    chat = read_prompt(record, features)
    answer = forms.turns(record, answer_key, "assistant") if answer_key else []
    if not answer and prompt_key not in record and chat and chat[-1]["role"] == "assistant":
        chat, answer = chat[:-1], chat[-1:]
    if not chat and not needs_prompt:
        chat = [{"role": "user", "content": ""}]
    if not chat and (question := forms.question_form(record, features)):
        chat, answer = question.messages[:-1], question.messages[-1:]
    if not chat:
        raise RecordError(
            f"the row has the fields {record.names()}. It needs a prompt: {prompt_key},"
            f" {features.chat_feature}, conversations or instruction. Another name goes in"
            f" prompt_feature.{forms.hint(record, features)}"
        )
    if chat[-1]["role"] == "assistant":
        raise RecordError("the prompt ends with the assistant's message. End it with the user's.")
    request = Content("messages", messages=chat)
    request = forms.with_chat_settings(
        request, record, prompt_format.system_prompt, wrap_tools="conversations" in record
    )
    whole = replace(request, messages=request.messages + answer) if answer else None
    return Exchange(request, whole, record)


def _as_written(value: str | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value.text if isinstance(value, WrittenFloat) else str(value)
