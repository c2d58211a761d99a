"""The tokens of a conversation: the model's answers as it sampled them, and the text between them.

Rendering an answer again would change its tokens. So the template renders an outline of the chat,
in which a short stand-in takes the place of each answer, and the sampled tokens go where the
stand-ins are. The template's own text is always as it writes it for the whole chat. If it changes
what came earlier, as some do by stripping reasoning, the context changes in the same way.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from mlxtune.agents.outline import Answer, Exchange, Outline, forms_of
from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Content
from mlxtune.data.encode.messages import Chat
from mlxtune.data.encode.template import IMAGE_TAG, Renderer
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.generation.replies import closes_thought
from mlxtune.generation.sample import Sample, stop_at_end
from mlxtune.generation.tool_calls import call_ids

_BREAK = "~70318264~"
"""Splits a control token that a message spells, so that its halves are tokenized as text."""

_THOUGHT_TAG = re.compile(reasoning.TAGS)
_LONGEST_TOKEN = 256  # In characters. A text that cannot fit is not even tokenized.

_Piece = str | list[int]


@dataclass(frozen=True)
class TextContext:
    """A conversation without a template, in which the texts are joined as they are."""

    encoder: Encoder
    tokens: list[int]

    def extended(self, sample: Sample, messages: Chat) -> "TextContext | None":
        """Return the context after an answer and the messages to it, or None if it is too long."""
        if _cannot_fit(self.encoder, messages):
            return None
        text = "".join(_as_text(self.encoder, message["content"]) for message in messages)
        tokens = sample.tokens.tolist() + _continuation(self.encoder, text, after=[])
        return replace(self, tokens=tokens) if len(tokens) < self.encoder.limit else None


@dataclass(frozen=True)
class ChatContext:
    """A conversation under a chat template.

    `gaps` has the template's text before each answer, the next one too, as it was when that answer
    was sampled.
    """

    encoder: Encoder
    render: Renderer
    prompt: Chat
    tokens: list[int]
    gaps: tuple[str, ...]
    exchanges: tuple[Exchange, ...] = ()

    @classmethod
    def of(cls, encoder: Encoder, request: Content, tokens: list[int]) -> "ChatContext":
        """Return the context of a first answer, whose prompt has these `tokens`."""
        render = encoder.format.renderer(request.tools, request.template_kwargs)
        return cls(encoder, render, request.messages, tokens, (encoder.prompt_text(request),))

    def extended(self, sample: Sample, messages: Chat) -> "ChatContext | None":
        """Return the context after an answer and the messages to it, or None if it is too long."""
        if _cannot_fit(self.encoder, messages):
            return None
        outline = self._outline(self._answer(sample), _as_text(self.encoder, messages))
        tokens = self._tokenized(self._pieces(outline))
        if len(tokens) >= self.encoder.limit:
            return None
        gaps = (*self.gaps, outline.text[outline.places[-1].end :])
        return replace(self, tokens=tokens, gaps=gaps, exchanges=outline.exchanges)

    def _outline(self, answer: Answer, responses: Chat) -> Outline:
        """Return the outline with one more exchange, in the first form that the template takes."""
        problems = []
        for exchange in forms_of(answer, responses):
            exchanges = (*self.exchanges, exchange)
            try:
                return Outline(self.render, self.prompt, exchanges, self.encoder.memo)
            except RecordError as error:
                problems.append(str(error).partition(". ")[0])
        raise RecordError(
            f"the conversation cannot go on, because {problems[0]}. Set chat_template to chatml or"
            " to another Jinja file."
        )

    def _answer(self, sample: Sample) -> Answer:
        reply = sample.reply(self.render.tools)
        return Answer(
            tokens=sample.tokens[len(self.tokens) :].tolist(),
            message=_as_text(self.encoder, sample.as_message(self.render.tools)),
            text=_as_text(self.encoder, sample.plain(reply.answer)),
            has_thought=bool(reply.reasoning) or reply.is_thinking or closes_thought(sample.text),
            call_ids=call_ids(reply.answer),
        )

    def _pieces(self, outline: Outline) -> Iterator[_Piece]:
        """Yield the template's texts and the sampled tokens, in their order."""
        done = 0
        turns = zip(outline.exchanges, outline.places, self.gaps, strict=True)
        for exchange, place, sampled_gap in turns:
            gap = outline.text[done : place.start]
            done = place.end
            if place.without_thought is not None:
                yield gap + place.without_thought
                continue
            # The template may start an answer with text that the model writes itself, and its
            # generation prompt may open the thought that the model went on with.
            opens_thought = exchange.answer.has_thought and sampled_gap.startswith(gap)
            yield sampled_gap if opens_thought or gap.startswith(sampled_gap) else gap
            yield from self._closed(exchange, place.closing, outline.final_closing)
        yield outline.text[done:]

    def _closed(self, exchange: Exchange, closing: str, final_closing: str) -> Iterator[_Piece]:
        """Yield an answer's tokens, so that they end as the template ends that answer."""
        tokens = exchange.answer.tokens
        decode = self.encoder.tokenizer.decode
        stop = stop_at_end(tokens, self.encoder.stops)
        if stop and self._keeps_stop(decode(stop), exchange, closing, final_closing):
            yield tokens
            return
        written = tokens[: len(tokens) - len(stop)]
        yield written
        # The model may have written the first tags of a closing that has several.
        last_words = decode(written[-len(closing) :]) if closing else ""
        ends = [tag.end() for tag in self.render.template.added.finditer(closing)]
        yield closing[max((end for end in ends if last_words.endswith(closing[:end])), default=0) :]

    def _keeps_stop(self, stop: str, exchange: Exchange, closing: str, final_closing: str) -> bool:
        """Tell whether the token at which the model stopped can stand for the template's closing.

        A call may end with a stop of its own, as Llama's do. That does not hold if the closing is
        the header of the result, or if the template itself swaps this stop for another.
        """
        if closing.endswith(stop):
            return True
        is_call = any(message["role"] == "tool" for message in exchange.responses)
        is_a_stop = closing in map(self.encoder.tokenizer.decode, self.encoder.stops)
        closes_answers = bool(final_closing.strip())
        return is_call and is_a_stop and closes_answers and stop not in final_closing

    def _tokenized(self, pieces: Iterator[_Piece]) -> list[int]:
        tokens: list[int] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            if not is_text:
                tokens += [token for piece in run for token in piece]
                continue
            text = "".join(run)
            if not tokens:
                start, found, text = text.partition(_BREAK)
                tokens = self.encoder.rendered_prompt(start, self.prompt)
                if not found:
                    continue
            tokens += _continuation(self.encoder, text, after=tokens[-1:])
        return tokens


def _cannot_fit(encoder: Encoder, messages: Chat) -> bool:
    return sum(len(message["content"]) for message in messages) > encoder.limit * _LONGEST_TOKEN


def _as_text(encoder: Encoder, value: Any) -> Any:
    """Return a copy in whose strings nothing is read as a control token, a thought or an image."""
    if isinstance(value, dict):
        return {_as_text(encoder, key): _as_text(encoder, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(encoder, item) for item in value]
    if not isinstance(value, str):
        return value

    def broken(token: re.Match[str]) -> str:
        return token[0][0] + _BREAK + token[0][1:]

    text = value.encode(errors="replace").decode()  # A tokenizer refuses half a surrogate pair.
    for pattern in (encoder.format.template.control, _THOUGHT_TAG, IMAGE_TAG):
        text = pattern.sub(broken, text)
    return text


def _continuation(encoder: Encoder, text: str, after: list[int]) -> list[int]:
    """Tokenize a text that follows other tokens.

    Some tokenizers put a space before a text. So it is tokenized behind a token that never merges.
    """
    tokenizer = encoder.tokenizer
    lead = tokenizer.decode(after)
    if not encoder.format.template.added.fullmatch(lead):
        lead = tokenizer.eos_token or ""
    options = {"add_special_tokens": False, "verbose": False}
    skipped = len(tokenizer.encode(lead, **options))
    tokens: list[int] = []
    for part in text.split(_BREAK):
        tokens += tokenizer.encode(lead + part, **options)[skipped:]
    return tokens
