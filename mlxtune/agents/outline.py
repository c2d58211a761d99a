"""Render a chat with a stand-in for each sampled answer, and find the places of the stand-ins."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.locate import PieceKind, locate
from mlxtune.data.encode.messages import Chat, turn
from mlxtune.data.encode.spans import Span, Turns
from mlxtune.data.encode.template import Renderer

_ANSWER, _THOUGHT = "~answer~", "~thought~"
_LAST_TAG = re.compile(r"(?:<[^<>\s]{1,60}>|\[[A-Z/_]{1,40}\])$")

Message = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """What the model wrote in one turn: its `tokens`, and what they say.

    `text` is all that follows the reasoning, and `message` has that as content and calls.
    `call_ids` are those that the model gave to its calls.
    """

    tokens: list[int]
    message: Message
    text: str
    has_thought: bool
    call_ids: list[str]
    # What the template writes for it without its thought, by what it wrote for the stand-in.
    stripped: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Exchange:
    """An answer and the `responses` to it. Its stand-in calls the functions in `called`."""

    answer: Answer
    called: list[str]
    responses: Chat


@dataclass(frozen=True)
class Place:
    """Where a stand-in is in the outline's text, and the `closing` with which the template ends it.

    If the template strips the answer's reasoning, `without_thought` is what it writes instead.
    """

    start: int
    end: int
    closing: str
    without_thought: str | None


class Outline:
    """The template's `text` up to the start of the next answer, with a place for each exchange.

    `final_closing` is what the template writes after an answer that ends a chat.
    """

    def __init__(
        self, render: Renderer, prompt: Chat, exchanges: Sequence[Exchange], memo: dict[Any, Any]
    ) -> None:
        self._render = render
        self.exchanges = tuple(exchanges)
        self._answers: dict[int, Answer] = {}  # By the index of their stand-in in the chat.
        chat = list(prompt)
        for exchange in exchanges:
            self._answers[len(chat)] = exchange.answer
            chat += [self._stand_in(exchange), *exchange.responses]
        self._chat = self._with_written_ids(render.accepted(chat)[0])
        self.text = render(self._chat, prompt=True)
        spans, self.final_closing = self._find_stand_ins(memo)
        self.places = [self._place(span) for span in spans]

    def _stand_in(self, exchange: Exchange) -> Message:
        """Return a message with the parts that the answer has, but none of the model's text."""
        message = _calling(exchange.called) if exchange.called else turn("assistant", _ANSWER)
        if exchange.answer.has_thought and self._thought_field:
            return _with_thought(message, self._thought_field)
        return message

    @cached_property
    def _thought_field(self) -> str | None:
        """The field in which the template looks for reasoning, or None if it knows of none."""
        asked, answer = turn("user", "request"), turn("assistant", _ANSWER)
        for name in reasoning.FIELDS:
            for message in (answer, _calling(["tool"])):
                if _THOUGHT in (self._render.attempt([asked, _with_thought(message, name)]) or ""):
                    return name
        text = self._render.attempt([asked, _with_thought(answer, "content"), turn("user", "more")])
        return "content" if text and _THOUGHT not in text else None

    def _with_written_ids(self, chat: Chat) -> Chat:
        """If the template needs ids, have each result name the one that the model has written."""
        chat = list(chat)
        for index, answer in self._answers.items():
            calls = chat[index].get("tool_calls", [])
            if not calls or "id" not in calls[0] or len(calls) != len(answer.call_ids):
                continue
            named = [call | {"id": name} for call, name in zip(calls, answer.call_ids, strict=True)]
            chat[index] = chat[index] | {"tool_calls": named}
            for place, name in enumerate(answer.call_ids, index + 1):
                chat[place] = chat[place] | {"tool_call_id": name}
        return chat

    def _find_stand_ins(self, memo: dict[Any, Any]) -> tuple[list[Span], str]:
        """Return the span of each stand-in, and the template's closing of a final answer."""
        text = self._render(self._chat)
        marked = locate(self._render, self._chat, text)
        shown = {anchor.piece.message for anchor in marked.anchors}
        newest = max(self._answers)
        for index, kind in marked.dropped:
            if index > newest and index not in shown and kind is not PieceKind.REASONING:
                role = self._chat[index]["role"]
                raise RecordError(f"the chat template leaves out {role} messages")
        turns = Turns(self._render, self._chat, text, marked, memo)
        spans = [span for span in turns.spans() if span.message in self._answers]
        if [span.message for span in spans] != list(self._answers):
            raise RecordError("the chat template does not write each answer in one place")
        if not self.text.startswith(text[: spans[-1].end]):
            raise RecordError("the chat template's generation prompt changes the earlier turns")
        return spans, turns.habits.closing

    def _place(self, span: Span) -> Place:
        written = self.text[span.start : span.end]
        if "tool_calls" in self._chat[span.message]:
            last_tag = _LAST_TAG.search(written)
            closing = last_tag[0] if last_tag else ""
        else:
            closing = written.rpartition(_ANSWER)[2]
        answer = self._answers[span.message]
        if not answer.has_thought or not self._thought_field or _THOUGHT in written:
            return Place(span.start, span.end, closing, without_thought=None)
        if written not in answer.stripped:
            answer.stripped[written] = self._without_thought(span, self._thought_field)
        return Place(span.start, span.end, closing, answer.stripped[written])

    def _without_thought(self, span: Span, thought_field: str) -> str | None:
        """Return the template's text for the real answer, or None if it cannot write that here."""
        answer = self._answers[span.message]
        stand_ins = self._chat[span.message].get("tool_calls", [])
        calls = answer.message.get("tool_calls", [])
        message = turn("assistant", answer.text)
        if stand_ins and len(stand_ins) == len(calls):
            with_ids = [stand_in | call for stand_in, call in zip(stand_ins, calls, strict=True)]
            message = turn("assistant", answer.message["content"]) | {"tool_calls": with_ids}
        if "reasoning_content" in answer.message:
            message = _with_thought(message, thought_field)
        chat = [*self._chat[: span.message], message, *self._chat[span.message + 1 :]]
        try:
            text = self._render(self._render.accepted(chat)[0], prompt=True)
        except RecordError:
            return None
        before, after = self.text[: span.start], self.text[span.end :]
        if not text.startswith(before) or not text.endswith(after):
            return None
        written = text[len(before) : len(text) - len(after)]
        return None if _THOUGHT in written else written


def forms_of(answer: Answer, responses: Chat) -> Iterator[Exchange]:
    """Yield an exchange in each form that a template may need, the most faithful first."""
    called = [message.get("name") or "tool" for message in responses if message["role"] == "tool"]
    joined = "\n".join(message["content"] for message in responses)
    yield Exchange(answer, called, responses)
    if len(called) > 1:  # The template may take one call at a time, or one result too.
        yield Exchange(answer, called[:1], responses)
        yield Exchange(answer, called[:1], [responses[0] | {"content": joined}])
    if called:  # It may know calls only as text.
        yield Exchange(answer, [], responses)
    yield Exchange(answer, [], [turn("user", joined)])  # It may not know the role `tool`.


def _calling(names: list[str]) -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    return turn("assistant", "") | {"tool_calls": calls}


def _with_thought(message: Message, name: str) -> Message:
    if name == "content":
        return message | {name: reasoning.OPEN + _THOUGHT + reasoning.CLOSE + message[name]}
    return message | {name: _THOUGHT}
