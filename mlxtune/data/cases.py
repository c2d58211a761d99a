"""Rows as questions: the prompt that a model gets, and the answer that the row expects."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode.forms import Chat, Content, read_content
from mlxtune.data.encode.pairs import read_pair
from mlxtune.data.encode.requests import read_exchange
from mlxtune.data.encode.template import IMAGE_MARK, IMAGE_TAG
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.pipeline import as_row, encode, plain_opener
from mlxtune.data.read.sources import Part
from mlxtune.data.sets import RowSet
from mlxtune.rows import Example, Row


@dataclass(frozen=True)
class Case:
    """A `prompt`, as a text or as messages, and its `tokens`.

    `calls` are the tool calls in the `expected` answer, and `columns` are the record's own fields.
    It `is_text` if the record has its prompt as a string, even if the model gets that as a chat.
    A case `is_halved` if its row marks no answer, so that its second half stands for one.
    """

    origin: str
    prompt: str | Chat
    tokens: list[int]
    expected: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    columns: Mapping[str, Any] = field(default_factory=dict)
    is_text: bool = True
    is_halved: bool = False

    @classmethod
    def of(cls, row: Row) -> "Case":
        """For a row that is a prompt to be completed."""
        return cls(row.origin, tokens=row.examples[0].tokens.tolist(), **json.loads(row.case))

    @property
    def request(self) -> str:
        """The prompt's text, or its last message."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def shown(self) -> str:
        """The request, with a hint if the answer may depend on earlier turns."""
        is_later = any(isinstance(m, dict) and m["role"] == "assistant" for m in self.prompt)
        return "(later in a chat) " * is_later + IMAGE_TAG.sub(f"{IMAGE_MARK} ", self.request)


def cases_at(places: Sequence[tuple[RowSet, int]]) -> list[Case]:
    """For these rows of these sets. Each file is read once more, up to the last row wanted."""
    rows = [(*among.place(index), among.stored(index), among.encoder) for among, index in places]
    if all(row.case for _, _, row, _ in rows):
        return [Case.of(row) for _, _, row, _ in rows]
    by_part = {id(part): (part, encoder) for part, _, _, encoder in rows}
    cases: dict[int, Case] = {}
    for part, encoder in by_part.values():
        own = {n: (line, row) for n, (other, line, row, _) in enumerate(rows) if other is part}
        records = _records(part, encoder, {(line, row.to_bytes()) for line, row in own.values()})
        for number, (line, row) in own.items():
            cases[number] = _case(row, records.get((line, row.to_bytes())), part.features, encoder)
            if encoder.objective.has_labels and not row.examples[0].extras.get("label"):
                cases[number] = replace(cases[number], expected=None, calls=[])  # It is a bad one.
    return [cases[number] for number in range(len(rows))]


def _records(
    part: Part, encoder: Encoder, wanted: set[tuple[int, bytes]]
) -> dict[tuple[int, bytes], Any]:
    """By line and tokens, since one line can hold a whole JSON array. Packed rows have none."""
    lines, found = {line for line, _ in wanted}, dict[tuple[int, bytes], Any]()
    last = max(lines)
    for line, record in part.records(plain_opener):
        if line in lines:
            key = line, as_row(encode(record, part, line, encoder), encoder, "").to_bytes()
            if key in wanted and key not in found:
                found[key] = encoder.images.taken_out(record, part.features, part.folder)[0]
        if len(found) == len(wanted) or line > last:
            break
    return found


def _case(row: Row, record: Any, features: Features, encoder: Encoder) -> Case:
    columns = dict(record) if isinstance(record, Mapping) else {}
    for request, whole in _readings(record, features, encoder) if columns else []:
        tokens = encoder.prompt(request)
        if not 0 < len(tokens) < encoder.limit:  # The row was cut before this answer.
            continue
        if not request.messages:
            expected = whole.text[len(request.text) :]
            return Case(row.origin, request.text, tokens, expected, columns=columns)
        expected, calls = encoder.answer_of(request, whole)
        is_text = columns.get(features.prompt_feature) == request.messages[-1]["content"]
        return Case(row.origin, request.messages, tokens, expected, calls, columns, is_text)
    return replace(_by_tokens(row.examples[0], row.origin, encoder), columns=columns)


def _readings(
    record: Any, features: Features, encoder: Encoder
) -> Iterator[tuple[Content, Content]]:
    """Each prompt that the record answers, last first, with the whole of the record."""
    if encoder.objective.pairs:
        pair = read_pair(record, features, encoder.format)
        yield from [(pair.prompt, pair.chosen)] * (pair.chosen.tokens is None)
        return
    if encoder.objective.has_labels:
        exchange = read_exchange(record, features, encoder.format)
        yield from [(exchange.prompt, exchange.whole)] if exchange.whole else []
        return
    whole = read_content(record, features, encoder.format, encoder.prefers_chats)
    if whole.answer_start is not None:
        yield Content(whole.form, whole.text[: whole.answer_start]), whole
    for at in reversed(range(1, len(whole.messages))):
        if whole.messages[at]["role"] == "assistant" and whole.messages[at].get("weight", 1):
            yield replace(whole, messages=whole.messages[:at]), whole


def _by_tokens(example: Example, origin: str, encoder: Encoder) -> Case:
    """The answer is the last run of trained tokens, or the second half if all of them train."""
    start = int(np.flatnonzero(np.diff((example.weights != 0).astype(int)) > 0)[-1]) + 1
    is_halved = start == 1
    start = max(1, len(example.tokens) // 2) if is_halved else start
    prompt, answer = example.tokens[:start].tolist(), example.tokens[start:].tolist()
    plain = encoder.images.with_placeholders(example.tokens[:start]).tolist()
    text = encoder.tokenizer.decode(plain[plain[0] == encoder.tokenizer.bos_token_id :])
    return Case(origin, text, prompt, encoder.answer_text(answer), is_halved=is_halved)
