"""The prompt of a row that is to be answered, exactly as training would have built it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.config import Config, Features
from mlxtune.data.encode import forms
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import SIDES, Content
from mlxtune.data.encode.image_fields import with_tags
from mlxtune.data.encode.images import check_all_placed
from mlxtune.data.encode.pairs import read_pair, read_prompt
from mlxtune.data.encode.record import Record
from mlxtune.data.encode.requests import read_exchange
from mlxtune.data.encode.row_notices import RowNotice
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.errors import InputError
from mlxtune.image_tokens import as_tokens

_ANY_ANSWER = "?"
_CONTINUES_TEXT = RowNotice(
    "There is only text in {rows}, so the model continues it, without a chat template. If the text"
    " is a request, set prompt_feature: text."
)


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, and the tools that it offers."""

    tokens: list[int]
    tools: list[Any] | None = None


class RowPrompts:
    """Tokenizes the prompts of rows. A row may have an answer too, which the model never sees.

    The relative paths of images start at `folder`.
    """

    def __init__(self, encoder: Encoder, config: Config, folder: Path = Path()) -> None:
        self._encoder = encoder
        self._features = config.features
        self._trained_on_examples = config.method.rows == "examples"
        self._may_continue_text = config.prompt_feature == "prompt" and not config.classes
        self._folder = folder
        self._once = notices.Once()

    def read(self, row: Mapping[Any, Any], origin: str) -> Prompt:
        """Return a row's prompt. If it has none that can be answered, raise a `RecordError`."""
        encoder = self._encoder
        tagged, images = encoder.images.taken_out(row, self._features, self._folder)
        try:
            request = self._request(forms.as_record(tagged, self._features))
            if _is_empty(request):
                raise RecordError("the prompt is empty.")
            tokens = encoder.prompt(request)
        except InputError as error:  # The chat template has refused this row.
            raise RecordError(str(error)) from None
        encoder.check_vocabulary(as_tokens(tokens))
        check_all_placed(images, [as_tokens(tokens)])
        if len(tokens) >= encoder.limit:
            raise RecordError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for an answer within"
                f" the limit of {encoder.limit:,}. Shorten it."
            )
        row_notices = [
            *encoder.images.record_notices(row, self._features),
            *encoder.images.image_notices(images),
        ]
        if request.form == "text" and self._features.text_feature == "text":
            row_notices.append(_CONTINUES_TEXT)
        for notice in row_notices:
            self._once.warn(notice.key, notice.about(f"{origin} and any like it"))
        return Prompt(tokens, request.tools)

    def _request(self, record: Record) -> Content:
        features, prompt_format = self._features, self._encoder.format
        # Marks such as `train: false` are about training, and must not hide the row.
        known = forms.field_names(features)
        fields = {key: value for key, value in record.fields.items() if key in known}
        has_prompt = bool(read_prompt(record, features))
        if not has_prompt and all(side in record for side in SIDES):
            return read_pair(fields, features, prompt_format).prompt
        if not has_prompt and not self._has_text(record):
            raise RecordError(_why_no_prompt(record, features))
        if has_prompt and not self._trained_on_examples:
            return read_exchange(fields, features, prompt_format).prompt
        whole = forms.read_content(
            _with_any_answer(fields, features),
            features,
            prompt_format,
            self._encoder.prefers_chats,
        )
        return _before_the_answer(whole)

    def _has_text(self, record: Record) -> bool:
        """Tell whether a row has a text or token ids, and the run may have learned from such."""
        keys = (self._features.text_feature, "input_ids", "tokens")
        return self._may_continue_text and any(key in record for key in keys)


def column_of_bare_text(features: Features) -> str:
    """Return the column that a text stands for if it comes alone, as a line of a text file does."""
    is_text_named = features.text_feature != "text"
    return features.text_feature if is_text_named else features.prompt_feature


def has_images(row: Mapping[Any, Any], features: Features) -> bool:
    """Tell whether a row names an image, without reading it."""
    try:
        return bool(with_tags(row, features, lambda image: 0)[1])
    except RecordError:
        return True


def _why_no_prompt(record: Record, features: Features) -> str:
    key = features.prompt_feature
    columns = [key, features.chat_feature, "conversations"]
    if any(name in record.fields and name not in record for name in columns):
        return "the prompt is empty."
    return (
        f"there is no column {key}, only {record.names()}. Name the column of the prompts in"
        " prompt_feature."
    )


def _with_any_answer(fields: dict[str, Any], features: Features) -> dict[str, Any]:
    """Complete a row with a stand-in for its answer, so that it is read as a training row is."""
    fields = {key: value for key, value in fields.items() if key not in SIDES}
    other_forms = (features.chat_feature, "conversations", "instruction")
    has_other_form = any(fields.get(key) for key in other_forms)
    is_named = features.prompt_feature != "prompt"
    # Some sets repeat a chat's request as prompt, which training leaves unread.
    is_prompt_read = is_named or not has_other_form or fields.get(features.completion_feature)
    if is_prompt_read and fields.get(features.prompt_feature) is not None:
        fields[features.completion_feature] = _ANY_ANSWER
    elif fields.get("instruction") is not None:
        is_dolly = "output" not in fields and ("context" in fields or "response" in fields)
        fields["response" if is_dolly else "output"] = _ANY_ANSWER
    return fields


def _before_the_answer(whole: Content) -> Content:
    """Take off the last answer. A chat that ends with a request, or a plain text, has none."""
    if whole.answer_start is not None:
        return Content(whole.form, whole.text[: whole.answer_start])
    if whole.messages and whole.messages[-1]["role"] == "assistant":
        return replace(whole, messages=whole.messages[:-1])
    return whole


def _is_empty(request: Content) -> bool:
    if request.tokens is not None:
        return not len(request.tokens)
    if not request.messages:
        return not request.text.strip()
    last = request.messages[-1]
    return last["role"] != "tool" and not last["content"].strip()
