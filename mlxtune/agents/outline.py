"""Render a chat with a stand-in for each sampled answer, and find the places of the stand-ins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.locate import PieceKind, locate
from mlxtune.data.encode.messages import Chat, turn
from mlxtune.data.encode.spans import Span, Turns
from mlxtune.data.encode.template import Renderer
from mlxtune.generation.replies import has_thought
from mlxtune.generation.sample import Sample

_ANSWER, _THOUGHT = "~answer~", "~thought~"

Message = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    """An answer, as the `tokens` that were sampled and as a message, and the `responses` to it."""

    sample: Sample
    tokens: list[int]
    answer: Message
    responses: Chat

    @cached_property
    def has_thought(self) -> bool:
        """Whether the answer has reasoning, even if that is empty or was never finished."""
        return "reasoning_content" in self.answer or has_thought(self.sample.text)


@dataclass(frozen=True)
class Place:
    """Where a stand-in is in the outline's text, and the `closing` with which the template ends it.

    If the template strips the answer's reasoning, `without_thought` is what it writes instead.
    A call `takes_any_stop` if its closing is a stop token that says nothing about what follows.
    """

    start: int
    end: int
    closing: str
    takes_any_stop: bool
    without_thought: str | None


@dataclass(frozen=True)
class Outline:
    """The template's `text` up to the start of the next answer, with a place for each exchange."""

    text: str
    places: list[Place]

    @classmethod
    def of(
        cls, render: Renderer, prompt: Chat, exchanges: Sequence[Exchange], memo: dict[Any, Any]
    ) -> "Outline":
        """Render the chat in the first shape in which the template shows all of the responses."""
        problem = None
        for shape in (_as_they_are, _with_one_call, _with_one_result, _with_results_from_user):
            try:
                return _Drafter(render, prompt, exchanges, shape, memo).outline()
            except RecordError as error:
                problem = problem or error
        raise RecordError(
            f"the conversation cannot go on, since {str(problem).partition('. ')[0]}. Set"
            " chat_template to chatml or to another Jinja file."
        )


_Shape = Callable[[Chat], tuple[list[str], Chat]]
"""Takes the responses to an answer. Returns the names of its calls, and the responses to render."""


def _as_they_are(responses: Chat) -> tuple[list[str], Chat]:
    results = [message for message in responses if message["role"] == "tool"]
    return [result.get("name") or "tool" for result in results], responses


def _with_one_call(responses: Chat) -> tuple[list[str], Chat]:
    """For a template that takes one call at a time."""
    return _as_they_are(responses)[0][:1], responses


def _with_one_result(responses: Chat) -> tuple[list[str], Chat]:
    """For a template that also takes one result at a time."""
    return _as_they_are([responses[0] | {"content": _joined(responses)}])


def _with_results_from_user(responses: Chat) -> tuple[list[str], Chat]:
    """For a template that does not know the role `tool`."""
    return [], [turn("user", _joined(responses))]


def _joined(messages: Chat) -> str:
    return "\n".join(message["content"] for message in messages)


class _Drafter:
    """Makes the outline of a chat in one shape."""

    def __init__(
        self,
        render: Renderer,
        prompt: Chat,
        exchanges: Sequence[Exchange],
        shape: _Shape,
        memo: dict[Any, Any],
    ) -> None:
        self._render = render
        self._memo = memo
        self._exchanges: dict[int, Exchange] = {}  # By the index of their stand-in in the chat.
        chat = list(prompt)
        for exchange in exchanges:
            names, responses = shape(exchange.responses)
            self._exchanges[len(chat)] = exchange
            chat += [self._stand_in(exchange, names), *responses]
        self._chat, self._closed_text = render.accepted(chat)
        self._text = render(self._chat, prompt=True)

    def outline(self) -> Outline:
        marked = locate(self._render, self._chat, self._closed_text)
        shown = {anchor.piece.message for anchor in marked.anchors}
        for index, kind in marked.dropped:
            is_new = index > max(self._exchanges)
            if is_new and index not in shown and kind is PieceKind.TEXT:
                role = self._chat[index]["role"]
                raise RecordError(f"the chat template leaves out {role} messages")
        turns = Turns(self._render, self._chat, self._closed_text, marked, self._memo)
        spans = [span for span in turns.spans() if span.message in self._exchanges]
        if [span.message for span in spans] != list(self._exchanges):
            raise RecordError("the chat template does not write each answer in one place")
        if not self._text.startswith(self._closed_text[: spans[-1].end]):
            raise RecordError("the chat template's generation prompt changes the earlier turns")
        has_closing = bool(turns.habits.closing.strip())
        return Outline(self._text, [self._place(span, has_closing) for span in spans])

    def _stand_in(self, exchange: Exchange, names: list[str]) -> Message:
        """Return a message with the parts that the answer has, but none of the model's text."""
        message = turn("assistant", "" if names else _ANSWER)
        if names:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": name, "arguments": {}}} for name in names
            ]
        if not exchange.has_thought:
            return message
        if field := self._thought_field:
            return message | {field: _THOUGHT}
        thought = f"{reasoning.OPEN}{_THOUGHT}{reasoning.CLOSE}"
        return message | {"content": thought + message["content"]}

    @cached_property
    def _thought_field(self) -> str | None:
        """The field from which the template takes reasoning, unless that is part of the content."""
        for field in reasoning.FIELDS:
            chat = [turn("user", "request"), turn("assistant", _ANSWER) | {field: _THOUGHT}]
            if _THOUGHT in (self._render.attempt(chat) or ""):
                return field
        return None

    def _place(self, span: Span, has_closing: bool) -> Place:
        exchange = self._exchanges[span.message]
        written = self._text[span.start : span.end]
        is_call = "tool_calls" in self._chat[span.message]
        if is_call:
            tokens = self._render.template.added.findall(written)
            closing = tokens[-1] if tokens and written.endswith(tokens[-1]) else ""
        else:
            closing = written.rpartition(_ANSWER)[2]
        is_stripped = exchange.has_thought and _THOUGHT not in written
        return Place(
            start=span.start,
            end=span.end,
            closing=closing,
            takes_any_stop=is_call and span.stops and has_closing,
            without_thought=self._without_thought(span) if is_stripped else None,
        )

    def _without_thought(self, span: Span) -> str | None:
        """Return the template's text for the real answer, or None if it cannot write that here."""
        answer = self._exchanges[span.message].answer
        stand_in = self._chat[span.message]
        message = turn("assistant", answer["content"])
        if "tool_calls" in stand_in and "tool_calls" in answer:
            calls = zip(stand_in["tool_calls"], answer["tool_calls"], strict=False)
            message["tool_calls"] = [with_id | call for with_id, call in calls]
        chat = [*self._chat[: span.message], message, *self._chat[span.message + 1 :]]
        try:
            text = self._render(self._render.accepted(chat)[0], prompt=True)
        except RecordError:
            return None
        before, after = self._text[: span.start], self._text[span.end :]
        if not text.startswith(before) or not text.endswith(after):
            return None
        return text[len(before) : len(text) - len(after)]
