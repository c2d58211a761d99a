"""Find the assistant's part of a rendered chat, for any template.

Marks say where each message's own text is. Between them lies the template's text, and this module
decides where in such a gap an answer starts or ends. It starts where the generation prompt would
have ended, and ends with the token at which generation would have stopped. Both are read from
chats of a few messages, so the time is linear in a chat's length.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.locate import Anchor, Marked, PieceKind
from mlxtune.data.encode.messages import Chat, turn
from mlxtune.data.encode.template import Renderer, shared_start

_REQUEST, _ANSWER, _RESULT = "~request~", "~answer~", "~result~"
_ASKED, _ANSWERED = turn("user", _REQUEST), turn("assistant", _ANSWER)
_ATOM = re.compile(r"<[^<>\s]{1,60}>|\[[A-Z/_]{1,40}\]|\w+|.", re.DOTALL)
"""Matches a tag, a word or any other character."""
_LONGEST_ATOM = 80
_MEMO_ENTRIES = 512
_MEMO_CHARACTERS = 4096


class Span(NamedTuple):
    """Characters that the assistant wrote. `stops` says whether the last is a stop token's."""

    message: int
    start: int
    end: int
    stops: bool


class Habits(NamedTuple):
    """What a template does with a sample chat.

    `header` is what opens an answer, `closing` what follows the last one, and `earlier_closing`
    what closes the others, if that differs.
    """

    has_prompt: bool
    request_closing: str
    header: str
    closing: str
    earlier_closing: str


class Turns:
    """The assistant's turns in one chat. `memo` keeps what was learnt from earlier chats."""

    def __init__(
        self, render: Renderer, chat: Chat, text: str, marked: Marked, memo: dict[Any, Any]
    ) -> None:
        self._render = render
        self._chat = chat
        self._text = text
        self._marked = marked
        self._memo = memo
        self._stop = render.template.stop
        self._system = chat[:1] if chat[0]["role"] == "system" else []
        rules = hash(repr(self._system))  # A system prompt may switch thinking on or off.
        self._context = rules, bool(render.tools), repr(render.variables)
        self._anchored = {anchor.piece.message for anchor in marked.anchors}
        self.habits: Habits = self._remembered(("habits", ""), self._learn_habits)

    def spans(self) -> Iterator[Span]:
        """Yield the assistant's spans, in the order of the text.

        A turn has two if a tool's result is written inside it.
        """
        if not self._marked.exact:
            raise _unknown("its output changes when the messages are marked")
        if self._marked.repeats_an_answer:
            raise _unknown("it writes an answer twice")
        by_message = itertools.groupby(self._marked.anchors, lambda anchor: anchor.piece.message)
        runs = [list(run) for _, run in by_message]
        done = 0  # The text is accounted for up to here.
        seen: set[int] = set()
        for number, run in enumerate(runs):
            index = run[0].piece.message
            if self._chat[index]["role"] != "assistant":
                done = run[-1].place
                continue
            previous = runs[number - 1][-1].piece.message if number else None
            limit = runs[number + 1][0].place if number + 1 < len(runs) else len(self._text)
            start = done + self._start(self._text[done : run[0].place], run[0], previous, seen)
            gap = self._text[run[-1].place : limit]
            length, stops = self._end(gap, run[-1])
            done = run[-1].place + length
            seen.add(index)
            yield Span(index, start, done, stops)

    def missing_stop(self) -> str:
        """Return the stop token of a final call, if the template writes it only with a result."""
        anchors = self._marked.anchors
        last = len(self._chat) - 1
        if not self._marked.exact or not anchors or anchors[-1].piece.message != last:
            return ""
        calls = self._chat[last].get("tool_calls")
        if not calls:
            return ""
        gap = self._text[anchors[-1].place :]
        if self._written(self._stop, gap, anchors[-1]):
            return ""
        results = [turn("tool", _RESULT) | {"tool_call_id": call.get("id", "")} for call in calls]
        tail = self._after(anchors[-1].mark, [_ASKED, self._marked.chat[last], *results]) or ""
        found = self._stop.match(tail, len(gap)) if tail.startswith(gap) else None
        return found[0] if found else ""

    def _start(self, gap: str, first: Anchor, previous: int | None, seen: set[int]) -> int:
        """Return how much of the gap before an answer is not the assistant's."""
        index = first.piece.message
        if index and index - 1 not in self._anchored and index not in seen:
            found = self._after_last_header(gap)  # The gap holds the shells of dropped messages.
        elif previous is not None and self._chat[previous]["role"] != "assistant":
            window = self._prompt_window(index, resumes=index in seen)
            key = (f"start after {self._chat[previous]['role']}", gap)
            found = self._remembered(key, lambda: self._after_prompt(gap, window))
        else:
            found = self._after_header(gap, self.habits.header)
            if found is None and previous is not None:
                found = len(gap) - len(gap.lstrip())  # It carries on from the turn before.
            elif found is None and first.piece.kind is not PieceKind.CALL:
                found = len(gap)
        if found is None:
            raise _unknown(f"message {index + 1} does not follow the generation prompt")
        return found

    def _prompt_window(self, index: int, resumes: bool) -> Chat:
        """Make a short chat that ends as this one does before message `index` starts or resumes."""
        chat, end = self._marked.chat, index
        if resumes:
            end += 1
            while end < len(chat) and chat[end]["role"] == "tool":
                end += 1
        start = end - 1
        while start > 0 and chat[start]["role"] == "tool":
            start -= 1
        if start < 0 or chat[start]["role"] != "assistant":
            return chat[max(start, 0) : end]
        caller = self._chat[start]
        if "tool_calls" in caller:  # Some templates write its text after the results.
            caller = caller | {"content": ""}
        return [_ASKED, caller, *chat[start + 1 : end]]

    def _after_prompt(self, gap: str, window: Chat) -> int | None:
        """Return where the generation prompt for this `window` ends in the gap."""
        if window and window[0]["role"] not in ("user", "system"):
            window = [_ASKED, *window]
        closing, prompt = self._prompt(window, self.habits.has_prompt)
        if prompt is None:
            return self._after_header(gap, self.habits.header)
        header = prompt[len(closing) :]
        known = self._common(gap, closing)
        closes_alike = known == len(closing) or not closing.strip()
        skip = known if closes_alike else 0
        for known_header in (header, self.habits.header):
            found = self._after_header(gap[skip:], known_header)
            if found is not None:
                return skip + found
        if closes_alike:
            return known + self._common(gap[known:], header)
        # The request closes differently when it is the last. Its final token is still the same.
        final = _ATOM.findall(closing.rstrip())[-1]
        return gap.index(final) + len(final) if gap.count(final) == 1 else None

    def _prompt(self, window: Chat, has_prompt: bool) -> tuple[str, str | None]:
        """Return what closes the window's last message, and that with the generation prompt."""
        plain = self._after(None, window)
        prompt = self._after(None, window, prompt=True)
        if plain is None or prompt is None:
            return "", None
        if not has_prompt:  # Then all that comes before an answer is its header.
            before = (self._after(None, [*window, _ANSWERED]) or "").partition(_ANSWER)[0]
            if before[self._common(before, prompt) :].strip():
                prompt = before
        return prompt[: self._common(prompt, plain)], prompt

    def _after_header(self, gap: str, header: str) -> int | None:
        """Return where the longest start of the header that the gap has ends.

        The gap may lack the header's end, since a prompt can open a thought that an answer lacks.
        """
        ends = [atom.end() for atom in _ATOM.finditer(header)]
        for end in reversed(ends):
            part = header[:end]
            place = gap.find(part)
            # A lone piece of punctuation could be anywhere in a call.
            if place >= 0 and (len(part.strip()) > 1 or (part == header and part.strip())):
                return place + end
        return None

    def _after_last_header(self, gap: str) -> int | None:
        """Return where the gap's last header ends, unless a stop token follows it."""
        header = self.habits.header
        if not _opener(header):
            header = self.habits.request_closing + header
        opener = _opener(header)
        if not opener or opener not in gap:
            return None
        place = gap.rindex(opener)
        end = place + self._common(gap[place:], header.lstrip())
        return None if self._stop.search(gap, end) else end

    def _end(self, gap: str, last: Anchor) -> tuple[int, bool]:
        """Return how much of the gap after an answer is the assistant's, and whether that stops."""
        key = (f"end of {last.piece.kind.name}", gap)
        return self._remembered(key, lambda: self._find_end(gap, last))

    def _find_end(self, gap: str, last: Anchor) -> tuple[int, bool]:
        index = last.piece.message
        unknown = _unknown(f"nothing shows where message {index + 1} ends")
        stop = self._written(self._stop, gap, last)
        limit = self._next_header(gap, last)
        is_own_stop = stop is not None and stop.start() <= limit
        usually_stops = self._stop.search(self.habits.closing + self.habits.earlier_closing)
        if stop and is_own_stop and usually_stops:
            return stop.end(), True

        # Compare the gap with what follows the same answer at the end of a chat.
        closing = self._after(last.mark, [_ASKED, self._marked.chat[index]], up_to_next=True)
        if closing is None:
            raise unknown
        own = self._common(gap, closing)
        if stop and (stop[0] in closing or not gap[own : stop.start()].strip()):
            if is_own_stop:
                return stop.end(), True
            if stop.end() <= own:  # It closes another turn that the template adds.
                raise unknown

        is_call = last.piece.kind is PieceKind.CALL
        added = self._render.template.added
        rest = closing[own:].strip()
        marker = self.habits.earlier_closing.strip()
        place = gap.find(marker, own, limit) if marker else -1
        if place >= 0 and (is_call or not gap[own:place].strip()):
            own = place + len(marker)
        elif is_call and added.sub("", rest).strip():
            # The call is written differently here, perhaps numbered by its place in the chat.
            final = _ATOM.findall(rest)[-1]
            place = gap.find(final, own, limit)
            if not added.fullmatch(final) or place < 0:
                raise unknown
            own = place + len(final)
        own = min(own, limit)
        without_trailing_space = len(gap[:own].rstrip())
        return without_trailing_space or own, False

    def _next_header(self, gap: str, last: Anchor) -> int:
        """Return where the gap has the token that opens an answer's header, or else its length."""
        opener = self._render.template.added.match(self.habits.header.lstrip())
        if not opener:
            return len(gap)
        header = self._written(re.compile(re.escape(opener[0])), gap, last)
        return header.start() if header else len(gap)

    def _written(self, token: re.Pattern[str], gap: str, last: Anchor) -> re.Match[str] | None:
        """Find the first such token that the template wrote, and no call's arguments spell."""
        spelled = 0
        if last.piece.kind is PieceKind.CALL:
            arguments = self._chat[last.piece.message]["tool_calls"][-1]["function"]["arguments"]
            spelled = len(token.findall(json.dumps(arguments, ensure_ascii=False, default=str)))
        return next(itertools.islice(token.finditer(gap), spelled, None), None)

    def _learn_habits(self) -> Habits:
        """Render a few sample chats, and read the template's habits from them."""
        asked = [_ASKED]
        plain = self._after(None, asked)
        has_prompt = plain != self._after(None, asked, prompt=True)
        request_closing, prompt = self._prompt(asked, has_prompt)
        header = (prompt or "")[len(request_closing) :]
        closing = self._after(_ANSWER, [_ASKED, _ANSWERED]) or ""

        twice = [_ASKED, _ANSWERED, turn("user", "~again~"), turn("assistant", "~last~")]
        opening, _, rest = (self._window(twice) or "").partition(_REQUEST)
        between = rest.partition(_ANSWER)[2].partition("~again~")[0]
        between = between[self._common(between, closing) :]
        token = self._render.template.added.search(between)
        earlier = ""
        if stop := self._stop.search(between):
            earlier = between[: stop.end()]
        elif token and not between[: token.start()].strip():
            # A token that opens the first request and closes none is a header.
            is_header = token[0] in opening and token[0] not in request_closing
            earlier = "" if is_header else token[0]
        return Habits(has_prompt, request_closing, header, closing, earlier)

    def _window(self, chat: Chat, prompt: bool = False) -> str | None:
        """Render a short chat under this chat's system prompt."""
        system = [] if chat and chat[0]["role"] == "system" else self._system
        return self._render.attempt(system + chat, prompt)

    def _after(
        self, mark: str | None, chat: Chat, prompt: bool = False, up_to_next: bool = False
    ) -> str | None:
        """Return what follows a mark in a short chat's text. None stands for the last mark."""
        text = self._window(chat, prompt) or ""
        marks = self._marked.pattern
        if not mark:
            all_marks = marks.findall(text)
            mark = all_marks[-1] if all_marks else _REQUEST
        _, found, tail = text.partition(mark)
        if not found:
            return None
        if up_to_next:  # A call's own mark may come again, and does not count.
            return marks.split(tail.replace(mark, ""), 1)[0]
        return marks.sub("", tail)

    def _common(self, first: str, second: str) -> int:
        """Return the length of the common prefix, cut back so that it splits no tag or token."""
        length = shared_start(first, second)
        start = max(0, length - _LONGEST_ATOM)
        for text in (first, second):
            for pattern in (self._render.template.added, _ATOM):
                for atom in pattern.finditer(text, start, length + _LONGEST_ATOM):
                    is_word = atom[0][0].isalnum()
                    if atom.start() < length < atom.end() and not is_word:
                        length = atom.start()
        return length

    def _remembered(self, key: tuple[str, str], work: Callable[[], Any]) -> Any:
        """Do the `work` once for each `key`, which is a question and the gap that it is about."""
        _, gap = key
        if len(gap) > _MEMO_CHARACTERS:
            return work()
        full_key = (self._context, key)
        if full_key not in self._memo:
            if len(self._memo) >= _MEMO_ENTRIES:
                self._memo.clear()
            self._memo[full_key] = work()
        return self._memo[full_key]


def _opener(header: str) -> str:
    """Return the part of a header that every answer has."""
    return re.split(reasoning.TAGS, header)[0].strip()


def _unknown(reason: str) -> RecordError:
    return RecordError(
        f"the assistant's tokens cannot be found under this chat template, as {reason}."
        " Set chat_template to chatml or to another Jinja file, or set train_on: all and leave no"
        " message with a weight of 0."
    )
