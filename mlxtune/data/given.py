"""Rows and prompts that a program hands to a trainer one batch at a time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode import forms
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Content
from mlxtune.data.encode.messages import text_of
from mlxtune.data.encode.pairs import read_prompt
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.pipeline import as_row
from mlxtune.errors import InputError
from mlxtune.image_tokens import is_image
from mlxtune.rows import Example, Row

log = logging.getLogger(__name__)


class BatchReader:
    """Nothing is cut or skipped here, since the caller pairs what it gets with what it gave."""

    def __init__(self, encoder: Encoder, features: Features) -> None:
        self.encoder, self._features = encoder, features
        self._said: set[str] = set()

    def rows(self, given: Sequence[Any]) -> list[Row]:
        """Each is a record as in a data file, an `Example`, a pair of those, or token ids."""
        rows = []
        for origin, record in _numbered("rows", given):
            with _named(origin):
                record = Example(record) if _is_ids(record) else record
                found = self.encoder(record, self._features)
                self._check_length(max(len(s.tokens) for s in (found, found.rejected) if s))
                rows.append(as_row(found, self.encoder, origin))
                if self.encoder.objective.completions_per_prompt and not found.case:
                    raise RecordError("the prompt is empty, too long, or marked as not to train.")
            self.encoder.check_notices(found, origin)
            self._notify(found.notices, origin)
        return rows

    def examples(self, given: Sequence[Any]) -> list[Row]:
        """Like `rows`, with each example as a row of its own, whatever the objective."""
        rows: list[Row] = []
        for origin, record in _numbered("rows", given):
            with _named(origin):
                if isinstance(record, Example) or _is_ids(record):
                    examples = [record if isinstance(record, Example) else Example(record)]
                    self.encoder.check_vocabulary(examples[0].tokens)
                else:
                    found = self.encoder(record, self._features)
                    examples = [Example(s.tokens, s.trained) for s in (found, found.rejected) if s]
                    self._notify(found.notices, origin)
                self._check_length(max(len(example.tokens) for example in examples))
            rows += (Row((example,), origin) for example in examples)
        return rows

    def prompts(self, given: Sequence[Any], name: str = "prompts") -> list[list[int]]:
        """Each is a text, a list of messages, a record that has a prompt, or token ids."""
        prompts = []
        for origin, prompt in _numbered(name, given):
            with _named(origin):
                if not (tokens := self.encoder.prompt(self._request(prompt))):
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
            return Content("token ids", tokens=(ids := Example(prompt)).tokens, trained=ids.weights)
        fields = prompt if isinstance(prompt, Mapping) else {self._features.chat_feature: prompt}
        fields, _ = self.encoder.images.taken_out(fields, self._features, Path())
        record = forms.as_record(fields, self._features)
        if forms.is_continued(record, self._features, self.encoder.format, []):
            key = self._features.prompt_feature
            return Content("strings", text_of(record[key], key))
        if not (chat := read_prompt(record, self._features)) or chat[-1]["role"] == "assistant":
            raise RecordError(
                "a prompt should be a text, token ids, or messages that do not end with the"
                " assistant's answer."
            )
        request = Content("messages", messages=chat)
        wrap = "conversations" in record
        return forms.in_its_setting(request, record, self.encoder.format.system_prompt, wrap)

    def _check_length(self, length: int) -> None:
        if length > self.encoder.limit:
            raise RecordError(
                f"it needs {length:,} tokens, but the limit is {self.encoder.limit:,}. Shorten it,"
                " or raise max_seq_length."
            )

    def _notify(self, notices: Sequence[str], origin: str) -> None:
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                log.warning("%s", notice.replace("{rows}", f"{origin} and any like it", 1))


def _numbered(name: str, given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__") or not len(given):
        raise InputError(f"{name} should be a list that is not empty, even if it has one entry.")
    return [(f"{name}[{index}]", given[index]) for index in range(len(given))]


def _is_ids(given: Any) -> bool:
    is_list = isinstance(given, list | tuple) and all(
        isinstance(x, int | np.integer) for x in given
    )
    return is_list or hasattr(given, "dtype")


@contextmanager
def _named(origin: str) -> Iterator[None]:
    try:
        yield
    except (RecordError, InputError) as error:
        raise InputError(f"{origin}: {error}") from None
