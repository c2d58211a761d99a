"""Render a chat, and find the assistant's part of the text for any template.

No template is parsed, and none is assumed to render a shorter chat as a prefix of a longer one.
Instead a turn is swapped for a placeholder, and what then differs in the text is that turn.
"""

import bisect
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from mlxtune.data.encode.messages import RecordError, turn
from mlxtune.errors import InputError, first_line

Chat = list[dict[str, Any]]

_PLACEHOLDER = "\ue000"  # From Unicode's private use area.
_ANSWER = turn("assistant", f"{_PLACEHOLDER}answer{_PLACEHOLDER}")
_REQUEST = turn("user", "request")


def read_template(name: str) -> str:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    path = Path(__file__).with_name("chatml.jinja") if name == "chatml" else Path(name)
    try:
        template = path.read_text(encoding="utf-8-sig")
        _compile_jinja_template(template)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"chat_template: {first_line(error)}. Name a UTF-8 Jinja file, or chatml."
        ) from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.message} Correct the template.") from None
    return template


class Template:
    """`source` replaces the tokenizer's own template."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._drops: dict[str, bool] = {}

    def render(self, chat: Chat, tools: Any, open_answer: bool = False) -> str:
        renderer = self._tokenizer._tokenizer if self._source else self._tokenizer
        options = {"chat_template": self._source} if self._source else {}
        try:
            return renderer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=open_answer, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(
                f"the chat template rejects this row: {first_line(error)}. Change the row to suit."
            ) from None

    def accepted(self, chat: Chat, tools: Any) -> tuple[Chat, str]:
        """The chat and its text. Mistral's templates insist on ids for calls, which get some."""
        try:
            return chat, self.render(chat, tools)
        except RecordError:
            if not any("tool_calls" in message for message in chat):
                raise
        chat = _with_call_ids(chat)
        return chat, self.render(chat, tools)

    def span(self, chat: Chat, tools: Any, index: int, text: str) -> tuple[int, int]:
        """Where an assistant's turn lies in `text`: after its header, through its end marker."""
        swapped = [*chat[:index], _ANSWER, *chat[index + 1 :]]
        try:
            before, found, after = self.render(swapped, tools).partition(_ANSWER["content"])
        except RecordError:  # It wants a call before a tool's result.
            before, found, _ = self.render(swapped[: index + 1], tools).partition(
                _ANSWER["content"]
            )
            after = _PLACEHOLDER
        if not found:
            raise RecordError(f"the chat template leaves out message {index + 1}. Remove it.")
        start = shared_start(before.removesuffix(self._preamble), text)
        if after.startswith(self.end_marker):
            rest = after.removeprefix(self.end_marker)
        else:  # The last turn has a marker of its own.
            marker = self._special.match(after)
            rest = after[marker.end() :] if marker else after
        if text.endswith(rest) and len(text) - len(rest) >= start:
            return start, len(text) - len(rest)
        # What follows depends on this turn, so look for the marker itself.
        ends = (re.escape(end) for end in (self.end_marker, *self._stop_tokens) if end)
        end = re.compile("|".join(ends) + r"|\Z").search(text, start)
        return start, end.end() if end else len(text)

    def drops(self, key: str, chat: Chat, tools: Any, text: str) -> bool:
        """Whether `tools` or `tool_calls` make no difference. The first row with any decides."""
        if key not in self._drops:
            bare = [{k: v for k, v in message.items() if k != key} for message in chat]
            try:
                self._drops[key] = self.render(bare, None if key == "tools" else tools) == text
            except RecordError:
                self._drops[key] = False
        return self._drops[key]

    @cached_property
    def end_marker(self) -> str:
        """What closes an answer: up to a special token, or else all but the final spaces."""
        tail = self._sample.partition(_ANSWER["content"])[2]
        special = self._special.search(tail)
        return tail[: special.end()] if special else tail.rstrip() or tail

    @cached_property
    def marker_stops_generation(self) -> bool:
        return any(
            token in self._sample.partition(_ANSWER["content"])[2] for token in self._stop_tokens
        )

    @cached_property
    def _preamble(self) -> str:
        """What the model itself has to write before an answer, such as an empty thought."""
        before = self._sample.partition(_ANSWER["content"])[0]
        prompt = self._try([_REQUEST], open_answer=True)
        if not prompt or not before.startswith(prompt):
            return ""
        extra = before.removeprefix(prompt)
        has_generation_prompt = prompt != self._try([_REQUEST])
        return extra if has_generation_prompt or extra.isspace() else ""

    @cached_property
    def _sample(self) -> str:
        return self._try([_REQUEST, _ANSWER])

    def _try(self, chat: Chat, open_answer: bool = False) -> str:
        for start in ([], [turn("system", "rules")]):
            try:
                return self.render(start + chat, None, open_answer)
            except RecordError:
                continue
        return ""

    @cached_property
    def _stop_tokens(self) -> list[str]:
        ids = [i for i in self._tokenizer.eos_token_ids if i is not None]
        return list(filter(None, self._tokenizer.convert_ids_to_tokens(ids)))

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = {*self._tokenizer.get_added_vocab(), *self._stop_tokens}
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def shared_start(a: Any, b: Any) -> int:
    """The length of the common prefix of two strings or lists."""
    return bisect.bisect_left(range(len(a)), True, key=lambda n: a[: n + 1] != b[: n + 1])


def _with_call_ids(chat: Chat) -> Chat:
    result, waiting = [], []
    for number, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            waiting = [f"{number:06d}{k:03d}" for k in range(len(calls))]
            named = [call | {"id": name} for call, name in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": named}
        elif message["role"] == "tool" and waiting:
            message = message | {"tool_call_id": waiting.pop(0)}
        result.append(message)
    return result
