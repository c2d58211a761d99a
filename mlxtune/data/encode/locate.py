"""Find where each message lies in a rendered chat.

The chat is rendered again with numbered marks around each piece of text, and after the name of
each call. If taking the marks out gives back the real text, their places are exact. A piece whose
marks are missing was dropped by the template.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.template import Chat, Renderer, with_function

_USUAL_TAGS = re.compile(f"({reasoning.TAGS}|<image:[0-9a-f]+>)")
_ALL_TAGS = re.compile(r"(<[^<>\s]{1,40}>|\[[A-Z/_ ]{1,40}\]|(?<!\S)/\w+)")


class Piece(NamedTuple):
    """A part of a message. `kind` is text, reasoning, call, or empty for a message with none."""

    message: int
    kind: str


class Anchor(NamedTuple):
    """A mark's place in the real text."""

    place: int
    piece: Piece
    mark: str


@dataclass(frozen=True)
class Marked:
    """A `chat` with marks in it, which `pattern` matches. Only if `exact` do the anchors hold."""

    chat: Chat
    pattern: re.Pattern[str]
    anchors: list[Anchor]
    dropped: list[Piece]
    exact: bool
    repeats_an_answer: bool = False


class _Style(NamedTuple):
    """A template may look for tags in a text, compare messages, or test for an empty one."""

    tags: re.Pattern[str] = _USUAL_TAGS
    equal_stay_equal: bool = False
    unmarked_if_empty: tuple[str, ...] = ()


_STYLES = (
    _Style(),
    _Style(_USUAL_TAGS, True, ("system",)),
    _Style(_ALL_TAGS, True, ("system",)),
    _Style(_ALL_TAGS, True, ("system", "assistant")),
    _Style(_ALL_TAGS, True, ("system", "assistant", "user", "tool")),
)


def unused_prefix(text: str) -> str:
    """The start of a mark. It has no letters, so changes of case and JSON leave it as it is."""
    number = 90_612_837
    while f"~{number}" in text:
        number += 1
    return f"~{number}"


def locate(render: Renderer, chat: Chat, text: str) -> Marked:
    """Try each style of marking until one leaves the template's output as it was."""
    prefix, first = unused_prefix(text), None
    for style in _STYLES:
        marks = _Marks(prefix, style, chat)
        if (rendered := render.attempt(marks.chat)) is None or marks.are_garbled(rendered):
            continue
        if (found := marks.read(rendered, text)).exact:
            return found
        first = first or found
    return first or Marked(chat, re.compile("(?!)"), [], [], exact=False)


class _Marks:
    def __init__(self, prefix: str, style: _Style, chat: Chat) -> None:
        self._prefix, self._style, self._real = prefix, style, chat
        self._pattern = re.compile(rf"({prefix}\d+~)")
        self._pieces: dict[str, list[Piece]] = {}
        self._enclosed: dict[str, int] = {}  # The length of the text that a mark closes.
        self.chat: Chat = []
        seen: dict[str, tuple[dict[str, Any], list[str]]] = {}
        for index, message in enumerate(chat):
            shares = style.equal_stay_equal and "tool_calls" not in message
            key = repr(message) if shares else str(index)
            if key in seen:
                for mark in seen[key][1]:
                    self._pieces[mark].append(self._pieces[mark][0]._replace(message=index))
            else:
                self._new: list[str] = []
                seen[key] = self._message(index, message), self._new
            self.chat.append(seen[key][0])

    def are_garbled(self, rendered: str) -> bool:
        return any(mark not in self._pieces for mark in self._pattern.findall(rendered))

    def read(self, rendered: str, text: str) -> Marked:
        parts = self._pattern.split(rendered)
        anchors, dropped, place, repeats = [], [], 0, False
        times: Counter[str] = Counter()
        for before, mark in zip(parts[::2], parts[1::2], strict=False):
            place += len(before)
            pieces = self._pieces[mark]
            piece = pieces[min(times[mark], len(pieces) - 1)]
            times[mark] += 1
            if len(before) < self._enclosed.get(mark, 0):
                dropped.append(piece)
            if times[mark] <= len(pieces) or self._real[piece.message]["role"] != "assistant":
                anchors.append(Anchor(place, piece, mark))
            elif piece.kind != "call":  # A call's name may come again, in its result's header.
                repeats = True
        dropped += [p for mark, pieces in self._pieces.items() for p in pieces[times[mark] :]]
        exact = "".join(parts[::2]) == text
        return Marked(self.chat, self._pattern, anchors, dropped, exact, repeats)

    def _mark(self, index: int, kind: str) -> str:
        mark = f"{self._prefix}{len(self._pieces)}~"
        self._pieces[mark] = [Piece(index, kind)]
        self._new.append(mark)
        return mark

    def _message(self, index: int, message: dict[str, Any]) -> dict[str, Any]:
        content, role = message["content"], message["role"]
        thought = content.rfind(reasoning.CLOSE) if role == "assistant" else -1
        marked = message | {"content": "".join(self._text(index, content, thought))}
        if calls := message.get("tool_calls"):
            names = (call["function"]["name"] + self._mark(index, "call") for call in calls)
            marked["tool_calls"] = [
                with_function(call, name=name) for call, name in zip(calls, names, strict=True)
            ]
        elif not self._new and role not in self._style.unmarked_if_empty:
            marked["content"] += self._mark(index, "empty")
        for key in reasoning.FIELDS:
            if isinstance(value := message.get(key), str):
                marked[key] = "".join(self._text(index, value, len(value)))
        return marked

    def _text(self, index: int, text: str, reasoning_ends: int) -> Iterator[str]:
        """Marks go inside any spaces and tags, which a template may trim or split at."""
        place = 0
        for number, part in enumerate(self._style.tags.split(text)):
            if number % 2 or not (core := part.strip()):
                yield part
            else:
                kind = "reasoning" if place < reasoning_ends else "text"
                opening, closing = self._mark(index, kind), self._mark(index, kind)
                self._enclosed[closing] = len(core)
                yield part.replace(core, opening + core + closing, 1)
            place += len(part)
