"""Rows as questions: the prompt that a model gets, and the answer that the row expects."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import QUESTION_FORM, Content, read_content
from mlxtune.data.encode.messages import Chat, read_tools
from mlxtune.data.encode.pairs import read_pair
from mlxtune.data.encode.requests import read_exchange
from mlxtune.data.encode.template import IMAGE_MARK, IMAGE_TAG
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.gold_answers import gold_answers
from mlxtune.data.pipeline import as_row, encode, plain_opener
from mlxtune.data.read.sources import Part
from mlxtune.data.sets import RowSet
from mlxtune.generation.tool_calls import Tools
from mlxtune.rows import Example, Row


@dataclass(frozen=True)
class Case:
    """A `prompt`, as a text or as messages, and its `tokens`.

    `calls` are the tool calls in the `expected` answer, and `columns` are the record's own fields.
    It `is_text` if the record has its prompt as a string, even if the model gets that as a chat.
    A case `is_halved` if its row marks no answer, so that its second half stands for one. A row
    that only lists `answers` has them all as `accepted`, and the first as `expected`.
    """

    origin: str
    prompt: str | Chat
    tokens: list[int]
    expected: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    columns: Mapping[str, Any] = field(default_factory=dict)
    is_text: bool = True
    is_halved: bool = False
    accepted: Sequence[str] = ()

    @classmethod
    def of(cls, row: Row) -> "Case":
        """Return the case that a row has stored, as a prompt that is to be completed does."""
        return cls(row.origin, tokens=row.examples[0].tokens.tolist(), **json.loads(row.case))

    @property
    def tools(self) -> Tools:
        """The functions that the row offers."""
        try:
            return read_tools(self.columns.get("tools"), wrap=True)
        except RecordError:  # A row of plain strings may use that name for something else.
            return None

    @property
    def request(self) -> str:
        """The prompt's text, or its last message."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def shown(self) -> str:
        """The request, with a hint if the answer may depend on earlier turns."""
        request = IMAGE_TAG.sub(f"{IMAGE_MARK} ", self.request)
        messages = [] if isinstance(self.prompt, str) else self.prompt
        if any(message["role"] == "assistant" for message in messages):
            return f"(later in a chat) {request}"
        return request


def cases_at(places: Sequence[tuple[RowSet, int]]) -> list[Case]:
    """Make a case of each of these rows, which are given as a set and an index.

    Each file is read once more, up to the last row that is wanted.
    """
    rows = [row_set.stored(index) for row_set, index in places]
    if all(row.case for row in rows):
        return [Case.of(row) for row in rows]
    wanted: dict[int, _WantedRecords] = {}  # By the id of their part.
    for (row_set, index), row in zip(places, rows, strict=True):
        part, line = row_set.place(index)
        wanted.setdefault(id(part), _WantedRecords(part, row_set.encoder)).add(line, row)
    for records in wanted.values():
        records.read()
    cases = []
    for (row_set, index), row in zip(places, rows, strict=True):
        part, line = row_set.place(index)
        case = _case(row, wanted[id(part)].get(line, row), part.features, row_set.encoder)
        is_bad = row_set.encoder.objective.has_labels and not row.examples[0].extras.get("label")
        cases.append(replace(case, expected=None, calls=[]) if is_bad else case)
    return cases


class _WantedRecords:
    """The records that some rows of one part were made from.

    They are found by line and tokens, since one line can hold a whole JSON array.
    """

    def __init__(self, part: Part, encoder: Encoder) -> None:
        self._part = part
        self._encoder = encoder
        self._wanted: set[tuple[int, bytes]] = set()
        self._found: dict[tuple[int, bytes], Any] = {}

    def add(self, line: int, row: Row) -> None:
        self._wanted.add((line, row.to_bytes()))

    def read(self) -> None:
        part, encoder = self._part, self._encoder
        lines = {line for line, _ in self._wanted}
        last = max(lines)
        for line, record in part.records(plain_opener):
            if line in lines:
                row = as_row(encode(record, part, line, encoder), encoder, origin="")
                key = (line, row.to_bytes())
                if key in self._wanted and key not in self._found:
                    tagged, _ = encoder.images.taken_out(record, part.features, part.folder)
                    self._found[key] = tagged
            if len(self._found) == len(self._wanted) or line > last:
                break

    def get(self, line: int, row: Row) -> Any:
        """Return a row's record, or None for a packed row."""
        return self._found.get((line, row.to_bytes()))


def _case(row: Row, record: Any, features: Features, encoder: Encoder) -> Case:
    """Make the case of the last answer in the record that the row still has."""
    columns = dict(record) if isinstance(record, Mapping) else {}
    if not columns:
        return _by_tokens(row.examples[0], row.origin, encoder)
    for request, whole in _readings(record, features, encoder):
        tokens = encoder.prompt(request)
        if not 0 < len(tokens) < encoder.limit:  # The row was cut before this answer.
            continue
        if not request.messages:
            expected = whole.text[len(request.text) :]
            return Case(row.origin, request.text, tokens, expected, columns=columns)
        expected, calls = encoder.answer_of(request, whole)
        is_text = columns.get(features.prompt_feature) == request.messages[-1]["content"]
        case = Case(row.origin, request.messages, tokens, expected, calls, columns, is_text)
        if whole.form == QUESTION_FORM:
            return replace(case, accepted=gold_answers(columns))
        return case
    return replace(_by_tokens(row.examples[0], row.origin, encoder), columns=columns)


def _readings(
    record: Any, features: Features, encoder: Encoder
) -> Iterator[tuple[Content, Content]]:
    """Yield each prompt that the record answers, last first, with the whole of the record."""
    if encoder.objective.pairs:
        pair = read_pair(record, features, encoder.format)
        if pair.chosen.tokens is None:
            yield pair.prompt, pair.chosen
        return
    if encoder.objective.has_labels:
        exchange = read_exchange(record, features, encoder.format)
        if exchange.whole:
            yield exchange.prompt, exchange.whole
        return
    whole = read_content(record, features, encoder.format, encoder.prefers_chats)
    if whole.answer_start is not None:
        yield Content(whole.form, whole.text[: whole.answer_start]), whole
    for index in reversed(range(1, len(whole.messages))):
        message = whole.messages[index]
        if message["role"] == "assistant" and message.get("weight", 1):
            yield replace(whole, messages=whole.messages[:index]), whole


def _by_tokens(example: Example, origin: str, encoder: Encoder) -> Case:
    """Make a case whose answer is the last run of trained tokens, or half of them if all train."""
    is_trained = example.weights != 0
    run_starts = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1
    start = int(run_starts[-1])
    is_halved = start == 1
    if is_halved:
        start = max(1, len(example.tokens) // 2)
    prompt = example.tokens[:start]
    readable = encoder.images.with_placeholders(prompt).tolist()
    if readable[0] == encoder.tokenizer.bos_token_id:
        readable = readable[1:]
    text = encoder.tokenizer.decode(readable)
    expected = encoder.answer_text(example.tokens[start:].tolist())
    return Case(origin, text, prompt.tolist(), expected, is_halved=is_halved)
