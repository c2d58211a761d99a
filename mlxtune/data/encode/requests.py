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

_ANSWER_FIELDS = ("output", "response")
_EXPECTED_FIELDS = ("answer", "solution", "expected")


@dataclass(frozen=True)
class Exchange:
    """Both are texts, or both are chats. `whole` has the answer too, if the record has one."""

    prompt: Content
    whole: Content | None
    record: Record

    @property
    def answer(self) -> dict[str, Any]:
        """As a message, which is empty if there is none."""
        if self.whole and self.whole.messages:
            return self.whole.messages[len(self.prompt.messages)]
        return {"content": self.whole.text[len(self.prompt.text) :]} if self.whole else {}

    def expected(self) -> str | None:
        """What a completion is compared with. A final answer goes before a worked solution."""
        values = (self.record.peek(key) for key in _EXPECTED_FIELDS)
        plain = (v for v in values if not is_blank(v) and isinstance(v, str | int | float))
        return next(map(_as_written, plain), self.answer.get("content"))

    def label(self, features: Features) -> float:
        """1 for a good answer, and 0 for a bad one."""
        if not (key := marks.verdict_key(self.record, features)):
            raise RecordError(
                f"the row has the fields {self.record.names()}. kto needs a label too: true for a"
                " good answer, or false for a bad one. Another name goes in label_feature."
            )
        if (label := marks.verdict(self.record[key])) is None:
            raise RecordError(f"{key} should be true for a good answer, or false for a bad one.")
        return float(label)


def read_exchange(written: Any, features: Features, prompt_format: PromptFormat) -> Exchange:
    if not isinstance(written, Mapping):
        raise RecordError('a row should be an object, such as {"prompt": "..."}.')
    record = forms.as_record(written, features, _EXPECTED_FIELDS)
    asked = features.prompt_feature
    answered = next((k for k in (features.completion_feature, *_ANSWER_FIELDS) if k in record), "")
    if forms.is_continued(record, features, prompt_format, [answered]):
        request = Content("strings", text_of(record[asked], asked))
        whole = forms.joined("strings", record, asked, answered) if answered else None
        return Exchange(request, whole, record)
    chat = read_prompt(record, features)
    answer = forms.turns(record, answered, "assistant") if answered else []
    if not answer and asked not in record and chat and chat[-1]["role"] == "assistant":
        chat, answer = chat[:-1], chat[-1:]
    if not chat:
        raise RecordError(
            f"the row has the fields {record.names()}. It needs a prompt: {asked},"
            f" {features.chat_feature}, conversations or instruction. Another name goes in"
            f" prompt_feature.{forms.hint(record, features)}"
        )
    if chat[-1]["role"] == "assistant":
        raise RecordError("the prompt ends with the assistant's message. End it with the user's.")
    request = Content("messages", messages=chat)
    request = forms.in_its_setting(
        request, record, prompt_format.system_prompt, "conversations" in record
    )
    whole = replace(request, messages=request.messages + answer) if answer else None
    return Exchange(request, whole, record)


def _as_written(value: str | float) -> str:
    return str(value).lower() if isinstance(value, bool) else getattr(value, "text", str(value))
