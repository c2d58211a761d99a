"""What a model wrote after a prompt, as tokens, as text and as a message."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxtune.generation.replies import Reply, opening, parse_reply
from mlxtune.generation.tool_calls import Tools
from mlxtune.image_tokens import is_image
from mlxtune.rows import Example

OPENING_TOKENS = 64  # How far back in a prompt a thought or a header may have been opened.

Stops = list[list[int]]
"""The runs of tokens that end an answer."""


@dataclass(frozen=True)
class Endings:
    """What ends an answer: one of the `stops`, one of the `strings`, or the context's `limit`."""

    tokenizer: Any
    stops: Stops
    limit: int
    strings: Sequence[str] = ()

    def has_stopped(self, answer: list[int]) -> bool:
        """Tell whether the last token has completed a stop or a string."""
        if stop_at_end(answer, self.stops):
            return True
        if not self.strings:
            return False
        # A token has at least a byte. The first may be decoded otherwise than within the text.
        tokens = 2 + max(len(text.encode()) for text in self.strings)
        return self._has_string(answer[-tokens:]) and self._has_string(answer)

    def _has_string(self, tokens: list[int]) -> bool:
        text = self.tokenizer.decode(tokens)
        return any(string in text for string in self.strings)


class Sample(Example):
    """A prompt with what the model wrote after it. Only the sampled tokens have the weight 1.

    `text` is the answer alone. If `finish_reason` is `stop`, the last token is the one at which the
    model stopped or that completed one of the `stop_strings`, and `text` ends before that token or
    string. Otherwise it is `length`. `plain_text` leaves out special tokens too. `message` is the
    answer as a chat's message. `logprobs` has each sampled token's log-probability at the
    temperature, before `top_k` and `top_p`.
    """

    def __init__(  # noqa: PLR0913
        self,
        prompt: list[int],
        answer: list[int],
        tokenizer: Any,
        stops: Stops,
        logprobs: list[float] | None = None,
        stop_strings: Sequence[str] = (),
    ) -> None:
        self.logprobs = None if logprobs is None else np.array(logprobs, np.float32)
        is_sampled = np.arange(len(prompt) + len(answer)) >= len(prompt)
        super().__init__(prompt + answer, is_sampled)
        stop = stop_at_end(answer, stops)
        written = answer[: len(answer) - len(stop)]
        self.finish_reason = "stop" if stop else "length"
        self.text: str = tokenizer.decode(written)
        self.plain_text: str = tokenizer.decode(written, skip_special_tokens=True)
        self._opening = opening_of(prompt, tokenizer)
        self._special_tokens = []
        if self.text != self.plain_text:
            self._special_tokens = _special_tokens_in(written, tokenizer)
        if starts := [self.text.index(string) for string in stop_strings if string in self.text]:
            before = self.text[: min(starts)]
            self.plain_text = self.plain(before)
            self.text = before
            self.finish_reason = "stop"

    @property
    def message(self) -> dict[str, Any]:
        """The `role` and `content`, and any `reasoning_content` and `tool_calls`."""
        return self.as_message(tools=None)

    def as_message(self, tools: Tools) -> dict[str, Any]:
        """Return a new `message`, in which the arguments of calls have the types of the tools."""
        reply = self.reply(tools)
        message: dict[str, Any] = {"role": "assistant", "content": self.plain(reply.content)}
        if reply.reasoning:
            message["reasoning_content"] = self.plain(reply.reasoning)
        if reply.calls:
            message["tool_calls"] = [
                {"type": "function", "function": vars(call)} for call in reply.calls
            ]
        return message

    def reply(self, tools: Tools = None) -> Reply:
        """Return the parts of `text`, with any special tokens that are not tags left in them."""
        return parse_reply(self._opening + self.text, tools, is_cut=self.finish_reason == "length")

    def plain(self, part: str) -> str:
        """Return a part of `text` without special tokens."""
        if part == self.text:
            return self.plain_text
        for token in self._special_tokens:
            part = part.replace(token, "")
        return part

    def __repr__(self) -> str:
        return f"<Sample {self.text!r}>"


def opening_of(prompt: list[int], tokenizer: Any) -> str:
    """Return the tag or the header with which a prompt has begun its answer, if it has."""
    end = np.array(prompt[-OPENING_TOKENS:], np.int64)
    return opening(tokenizer.decode(end[~is_image(end)].tolist()))


def stop_at_end(answer: list[int], stops: Stops) -> list[int]:
    """Return the stop with which the answer ends, or an empty list."""
    for stop in stops:
        if answer[-len(stop) :] == stop:
            return stop
    return []


def _special_tokens_in(tokens: list[int], tokenizer: Any) -> list[str]:
    return sorted(
        tokenizer.decode([token])
        for token in set(tokens)
        if not tokenizer.decode([token], skip_special_tokens=True)
    )
