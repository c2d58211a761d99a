"""Rows and prompts that a program hands to a trainer one batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune import notices
from mlxtune.config import Features
from mlxtune.data.encode import forms
from mlxtune.data.encode.errors import RecordError, TooLongError
from mlxtune.data.encode.forms import Content
from mlxtune.data.encode.messages import text_of
from mlxtune.data.encode.pairs import read_prompt
from mlxtune.data.encode.row_notices import RowNotice
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.pipeline import as_row
from mlxtune.errors import InputError
from mlxtune.image_tokens import is_image
from mlxtune.rows import Example, Row


class EntryError(InputError):
    """One of the rows or prompts in a batch is wrong.

    The message is its `origin`, such as `prompts[0]`, and then the `reason`. If that is a
    `TooLongError`, it has the `length` that is needed and the `limit`.
    """

    def __init__(self, origin: str, reason: Exception) -> None:
        super().__init__(origin, reason)
        self.origin = origin
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


class BatchReader:
    """Tokenizes the rows and prompts of one batch.

    Nothing is cut or skipped here, since the caller pairs what it gets with what it gave.
    """

    def __init__(self, encoder: Encoder, features: Features) -> None:
        self.encoder = encoder
        self._features = features
        self._once = notices.Once()

    def rows(self, given: Sequence[Any]) -> list[Row]:
        """Make a row of each record as in a data file, `Example`, pair of those, or list of ids."""
        rows = []
        for origin, entry in _numbered("rows", given):
            with _errors_naming(origin):
                record = Example(entry) if _is_ids(entry) else entry
                found = self.encoder(record, self._features)
                self._check_length(max(len(side.tokens) for side in found.sides))
                rows.append(as_row(found, self.encoder, origin))
                if self.encoder.objective.rows == "prompts" and not found.case:
                    raise RecordError("the prompt is empty, too long, or marked as not to train.")
            self.encoder.check_notices(found, origin)
            self._notify(found.notices, origin)
        return rows

    def examples(self, given: Sequence[Any]) -> list[Row]:
        """Do as `rows` does, with each example as a row of its own, whatever the objective."""
        rows = []
        for origin, entry in _numbered("rows", given):
            with _errors_naming(origin):
                if isinstance(entry, Example) or _is_ids(entry):
                    examples = [entry if isinstance(entry, Example) else Example(entry)]
                    self.encoder.check_vocabulary(examples[0].tokens)
                else:
                    found = self.encoder(entry, self._features)
                    examples = [Example(side.tokens, side.trained) for side in found.sides]
                    self._notify(found.notices, origin)
                self._check_length(max(len(example.tokens) for example in examples))
            rows += [Row((example,), origin) for example in examples]
        return rows

    def check_example(self, example: Example, origin: str) -> None:
        """Raise an `EntryError` if the model cannot read the example."""
        with _errors_naming(origin):
            self.encoder.check_vocabulary(example.tokens)
            self._check_length(len(example.tokens))

    def prompts(self, given: Sequence[Any], name: str = "prompts") -> list[list[int]]:
        """Tokenize each text, list of messages, record that has a prompt, or list of ids.

        One that is wrong, or leaves no room for an answer, raises an `EntryError`.
        """
        prompts = []
        for origin, prompt in _numbered(name, given):
            with _errors_naming(origin):
                tokens = self.encoder.prompt(self._request(prompt))
                if not tokens:
                    raise RecordError("the prompt has no tokens. Give at least one.")
                if is_image(np.array(tokens[-1])):
                    raise RecordError("the prompt ends in an image. Give the tokens after it too.")
                self._check_length(len(tokens) + 1)
            prompts.append(tokens)
        return prompts

    def _request(self, prompt: Any) -> Content:
        if isinstance(prompt, str):
            return Content("text", prompt)
        if _is_ids(prompt):
            example = Example(prompt)
            return Content("token ids", tokens=example.tokens, trained=example.weights)
        fields = prompt if isinstance(prompt, Mapping) else {self._features.chat_feature: prompt}
        fields, _ = self.encoder.images.taken_out(fields, self._features, Path())
        record = forms.as_record(fields, self._features)
        if forms.is_continued(record, self._features, self.encoder.format, answers=[]):
            key = self._features.prompt_feature
            return Content("strings", text_of(record[key], key))
        chat = read_prompt(record, self._features)
        if not chat or chat[-1]["role"] == "assistant":
            raise RecordError(
                "a prompt should be a text, token ids, or messages that do not end with the"
                " assistant's answer."
            )
        return forms.with_chat_settings(
            Content("messages", messages=chat),
            record,
            self.encoder.format.system_prompt,
            wrap_tools="conversations" in record,
        )

    def _check_length(self, length: int) -> None:
        if length > self.encoder.limit:
            raise TooLongError(length, self.encoder.limit)

    def _notify(self, row_notices: Sequence[RowNotice], origin: str) -> None:
        for notice in row_notices:
            self._once.warn(notice.key, notice.about(f"{origin} and any like it"))


def _numbered(name: str, given: Any) -> list[tuple[str, Any]]:
    """Pair each entry of a batch with its origin, such as `rows[3]`."""
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__") or not len(given):
        raise InputError(f"{name} should be a list that is not empty, even if it has one entry.")
    return [(f"{name}[{index}]", given[index]) for index in range(len(given))]


def _is_ids(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return all(isinstance(each, int | np.integer) for each in given)
    return hasattr(given, "dtype")


@contextmanager
def _errors_naming(origin: str) -> Iterator[None]:
    try:
        yield
    except (RecordError, InputError) as error:
        raise EntryError(origin, error) from None
