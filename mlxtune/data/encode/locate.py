"""Find where each message lies in a rendered chat.

The chat is rendered again with numbered marks around each piece of text, and after the name of
each call. If taking the marks out gives back the real text, their places are exact. A piece whose
marks are missing was dropped by the template.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.messages import Chat
from mlxtune.data.encode.template import MATCHES_NOTHING, Renderer, with_function

_USUAL_TAGS = re.compile(f"({reasoning.TAGS}|<image:[0-9a-f]+>)")
_ALL_TAGS = re.compile(r"(<[^<>\s]{1,40}>|\[[A-Z/_ ]{1,40}\]|(?<!\S)/\w+)")


class PieceKind(Enum):
    """What a piece of a message is. A message with nothing in it has one `EMPTY` piece."""

    TEXT = auto()
    REASONING = auto()
    CALL = auto()
    EMPTY = auto()


class Piece(NamedTuple):
    """A part of the message that has this index in its chat."""

    message: int
    kind: PieceKind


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
    """A way of marking a chat that some template does not notice.

    A template may look for tags in a text, compare messages, or test for an empty one.
    """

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
    """Return a start for marks that the text does not contain.

    It has no letters, so changes of case and JSON leave it as it is.
    """
    number = 90_612_837
    while f"~{number}" in text:
        number += 1
    return f"~{number}"


def locate(render: Renderer, chat: Chat, text: str) -> Marked:
    """Find the pieces of a `chat` in its rendered `text`.

    Each style of marking is tried, until one leaves the template's output as it was.
    """
    prefix = unused_prefix(text)
    first_inexact = None
    for style in _STYLES:
        marks = _Marks(prefix, style, chat)
        rendered = render.attempt(marks.chat)
        if rendered is None or marks.are_garbled(rendered):
            continue
        found = marks.read(rendered, text)
        if found.exact:
            return found
        first_inexact = first_inexact or found
    return first_inexact or Marked(chat, MATCHES_NOTHING, anchors=[], dropped=[], exact=False)


class _Marks:
    """A copy of a chat with marks in one style, and the pieces that each mark stands for."""

    def __init__(self, prefix: str, style: _Style, chat: Chat) -> None:
        self._prefix = prefix
        self._style = style
        self._real = chat
        self._pattern = re.compile(rf"({prefix}\d+~)")
        self._pieces: dict[str, list[Piece]] = {}  # Several, if equal messages share the mark.
        self._enclosed: dict[str, int] = {}  # The length of the text that a mark closes.
        self._marks_of: defaultdict[int, list[str]] = defaultdict(list)  # By message.
        self.chat: Chat = []
        first_equal: dict[str, int] = {}
        for index, message in enumerate(chat):
            first = index
            if style.equal_stay_equal and "tool_calls" not in message:
                first = first_equal.setdefault(repr(message), index)
            if first == index:
                self.chat.append(self._message(index, message))
            else:
                self.chat.append(self.chat[first])
                for mark in self._marks_of[first]:
                    self._pieces[mark].append(Piece(index, self._pieces[mark][0].kind))

    def are_garbled(self, rendered: str) -> bool:
        """Tell whether the template has changed the number of a mark."""
        return any(mark not in self._pieces for mark in self._pattern.findall(rendered))

    def read(self, rendered: str, text: str) -> Marked:
        """Find the marks in the `rendered` copy, and their places in the real `text`."""
        parts = self._pattern.split(rendered)
        texts, marks = parts[::2], parts[1::2]
        anchors = []
        dropped = []
        place = 0
        repeats_an_answer = False
        times_seen: Counter[str] = Counter()
        for before, mark in zip(texts, marks, strict=False):
            place += len(before)
            pieces = self._pieces[mark]
            piece = pieces[min(times_seen[mark], len(pieces) - 1)]
            times_seen[mark] += 1
            if len(before) < self._enclosed.get(mark, 0):
                dropped.append(piece)
            if times_seen[mark] <= len(pieces) or self._real[piece.message]["role"] != "assistant":
                anchors.append(Anchor(place, piece, mark))
            elif piece.kind is not PieceKind.CALL:  # A result's header may name its call again.
                repeats_an_answer = True
        for mark, pieces in self._pieces.items():
            dropped += pieces[times_seen[mark] :]
        exact = "".join(texts) == text
        return Marked(self.chat, self._pattern, anchors, dropped, exact, repeats_an_answer)

    def _mark(self, index: int, kind: PieceKind) -> str:
        mark = f"{self._prefix}{len(self._pieces)}~"
        self._pieces[mark] = [Piece(index, kind)]
        self._marks_of[index].append(mark)
        return mark

    def _message(self, index: int, message: dict[str, Any]) -> dict[str, Any]:
        content, role = message["content"], message["role"]
        reasoning_ends = content.rfind(reasoning.CLOSE) if role == "assistant" else -1
        marked = message | {"content": "".join(self._text(index, content, reasoning_ends))}
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(index, call) for call in calls]
        elif not self._marks_of[index] and role not in self._style.unmarked_if_empty:
            marked["content"] += self._mark(index, PieceKind.EMPTY)
        for key in reasoning.FIELDS:
            value = message.get(key)
            if isinstance(value, str):
                marked[key] = "".join(self._text(index, value, reasoning_ends=len(value)))
        return marked

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"] + self._mark(index, PieceKind.CALL)
        return with_function(call, name=name)

    def _text(self, index: int, text: str, reasoning_ends: int) -> Iterator[str]:
        """Mark a text. Marks go inside spaces and tags, which a template may trim or split at."""
        place = 0
        for number, part in enumerate(self._style.tags.split(text)):
            is_tag = number % 2 == 1
            core = part.strip()
            if is_tag or not core:
                yield part
            else:
                kind = PieceKind.REASONING if place < reasoning_ends else PieceKind.TEXT
                opening = self._mark(index, kind)
                closing = self._mark(index, kind)
                self._enclosed[closing] = len(core)
                yield part.replace(core, opening + core + closing, 1)
            place += len(part)
