"""Render a chat with a model's template, in the shape that the template accepts."""

import bisect
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.messages import Chat, turn
from mlxtune.errors import InputError, first_line

IMAGE_MARK = "<image>"
IMAGE_TAG = re.compile(r"<image:([0-9a-f]{16})>")
"""What stands for a known image in a message's text. It has the image's token."""
MATCHES_NOTHING = re.compile("(?!)")
_ANSWER = "A sample answer"
_SAMPLE = [turn("user", "request"), turn("assistant", _ANSWER)]


def image_tag(token: int) -> str:
    """Return the text that stands for the image with this token."""
    return f"<image:{token:016x}>"


def read_template(name: str) -> str:
    """Read the Jinja file of this name, or the built-in `chatml`, and check its syntax."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    path = Path(__file__).with_name("chatml.jinja") if name == "chatml" else Path(name)
    try:
        template = path.read_text(encoding="utf-8-sig")
        _compile_jinja_template(template)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"chat_template: {first_line(error)}. Name a UTF-8 Jinja file, chatml or none."
        ) from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.message} Correct the template.") from None
    return template


def own_template(tokenizer: Any) -> str | None:
    """Return the Jinja text of a model's template, unless it is Python code or there is none."""
    source = None if tokenizer._chat_template else tokenizer._tokenizer.chat_template
    if not isinstance(source, dict):
        return source
    if "tool_use" not in source:
        return source.get("default")
    with_tools = source["tool_use"]
    default = source.get("default", "")
    return "{% if tools is not none %}" + with_tools + "{% else %}" + default + "{% endif %}"


class Template:
    """A tokenizer's chat template and its special tokens.

    `source` replaces the template. Generation stops at the model's end tokens and at `more_stops`.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        takes_images: bool = False,
        more_stops: Sequence[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._takes_images = takes_images
        own_ids = {token for token in tokenizer.eos_token_ids if token is not None}
        more_ids = {tokenizer.convert_tokens_to_ids(stop) for stop in more_stops}
        more_ids -= {None, tokenizer.unk_token_id}
        self.stop_ids: list[int] = sorted(own_ids | more_ids)
        self.stop_tokens = tuple(filter(None, tokenizer.convert_ids_to_tokens(self.stop_ids)))
        self._names: dict[str, set[str]] = {}

    def render(self, chat: Chat, tools: Any, variables: dict[str, Any], prompt: bool) -> str:
        """Render a chat. With `prompt`, the text ends in the generation prompt."""
        if self._takes_images:
            chat = [_with_images(message) for message in chat]
        if self.wants_parts:
            chat = _with_parts(chat)
        return reasoning.revealed(self._apply(chat, tools, variables, prompt))

    def end_marker(self, variables: dict[str, Any]) -> str | None:
        """Return the tag after an answer, such as `<|im_end|>`, unless a stop token follows."""
        try:
            text = self.render(_SAMPLE, None, variables, prompt=False)
        except RecordError:
            return None
        after = text.partition(_ANSWER)[2]
        tag = re.match(r"\s*(<[^<>\s]+>)", after)
        return tag[1] if tag and not self.stop.search(after) else None

    def check_variables(self, variables: dict[str, Any]) -> None:
        """Refuse a variable that the tokenizer would take for one of its own options."""
        if taken := sorted(variables.keys() & self._options):
            raise RecordError(
                f"chat_template_kwargs has {taken[0]}, which is an option of the tokenizer and not"
                " a variable of the template. Remove it."
            )

    def variables_read(self, tools: Any) -> set[str] | None:
        """Return the names that the template uses, or None if it is written in Python."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        inner = self._tokenizer._tokenizer
        if not self._source and (self._tokenizer._chat_template or not inner.chat_template):
            return None
        source = inner.get_chat_template(self._source, tools)
        if source not in self._names:
            tree = _compile_jinja_template(source).environment.parse(source)
            self._names[source] = {node.name for node in tree.find_all(jinja2.nodes.Name)}
        return self._names[source]

    @cached_property
    def stop(self) -> re.Pattern[str]:
        """Matches a token at which generation stops."""
        return _any_of({*self.stop_tokens})

    @cached_property
    def added(self) -> re.Pattern[str]:
        """Matches a token that the tokenizer never splits."""
        return _any_of({*self._tokenizer.get_added_vocab(), *self.stop_tokens})

    @cached_property
    def control(self) -> re.Pattern[str]:
        """Matches a token that gives a chat its structure, and is not meant for its text."""
        added = self._tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        return _any_of({*special, *self.stop_tokens} - {reasoning.OPEN, reasoning.CLOSE})

    def _apply(self, chat: Chat, tools: Any, variables: dict[str, Any], prompt: bool) -> str:
        renderer = self._tokenizer
        if self._source:  # With the default that mlx-lm gives to the model's own template.
            default = {"enable_thinking": renderer.has_thinking, "chat_template": self._source}
            renderer = renderer._tokenizer
            variables = default | variables
        try:
            return renderer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=prompt, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(
                f"the chat template rejects this row: {first_line(error)}. Change the row to suit."
            ) from None

    @cached_property
    def _options(self) -> set[str]:
        from transformers import PreTrainedTokenizerBase

        names = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
        return {*names, "messages"} - {"documents", "kwargs"}

    @cached_property
    def wants_parts(self) -> bool:
        """Whether it reads a text only from a list of parts, as some vision templates do."""

        def shows_answer(chat: Chat) -> bool:
            try:
                text = self._apply(chat, None, {}, prompt=False)
            except RecordError:
                return False
            return _ANSWER in text and repr(_ANSWER) not in text  # Not as a printed list.

        return not shows_answer(_SAMPLE) and shows_answer(_with_parts(_SAMPLE))


@dataclass(frozen=True)
class Renderer:
    """A template with the tools and the variables of one row."""

    template: Template
    tools: Any
    variables: dict[str, Any]

    def __call__(self, chat: Chat, prompt: bool = False) -> str:
        return self.template.render(chat, self.tools, self.variables, prompt)

    def attempt(self, chat: Chat, prompt: bool = False) -> str | None:
        """Render a chat, or return None if the template rejects it."""
        try:
            return self(chat, prompt)
        except RecordError:
            return None

    def accepted(self, chat: Chat) -> tuple[Chat, str]:
        """Return the chat with its calls as the template wants them, and its text."""
        for shape in _shapes(chat):
            text = self.attempt(shape)
            if text is None:
                continue
            # A template that expects a string may print an object as Python does, not as JSON.
            arguments = (call["function"]["arguments"] for call in calls_of(shape))
            objects = (each for each in arguments if each and isinstance(each, dict))
            printed = next(map(str, objects), None)
            if printed and printed in text:
                with_strings = _with_string_arguments(shape)
                other = self.attempt(with_strings)
                if other is not None and other.count(printed) < text.count(printed):
                    return with_strings, other
            return shape, text
        return chat, self(chat)  # This raises the template's own complaint.

    def ignored_variables(self, chat: Chat, text: str) -> list[str]:
        """Return the names of the variables that the template does not read."""
        if not self.variables:
            return []
        read = self.template.variables_read(self.tools)
        if read is not None:
            return [name for name in self.variables if name not in read]

        def matters(name: str) -> bool:
            value = self.variables[name]
            changed = {name: not value if isinstance(value, bool) else None}
            other = replace(self, variables=self.variables | changed)
            if other.attempt(chat) != text:
                return True
            return other.attempt(chat[:-1], prompt=True) != self.attempt(chat[:-1], prompt=True)

        return [name for name in self.variables if not matters(name)]


def calls_of(chat: Chat) -> Iterator[dict[str, Any]]:
    return (call for message in chat for call in message.get("tool_calls", ()))


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Return a tool call with another name or other arguments."""
    return call | {"function": call["function"] | changes}


def with_calls_changed(
    message: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Return the message with `change` applied to each call that it has."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [change(call) for call in message["tool_calls"]]}


def shared_start(first: Any, second: Any) -> int:
    """Return the length of the common prefix of two strings or lists."""

    def differ_by(index: int) -> bool:
        return first[: index + 1] != second[: index + 1]

    # Bisecting leaves the comparisons to C, which is faster than a loop over the elements.
    return bisect.bisect_left(range(len(first)), True, key=differ_by)


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    if not longest_first:
        return MATCHES_NOTHING
    return re.compile("|".join(map(re.escape, longest_first)))


def _shapes(chat: Chat) -> Iterator[Chat]:
    """Yield the chat in each shape that a template may want.

    Some templates insist on ids for calls, and some on arguments that are a string.
    """
    yield chat
    if any(calls_of(chat)):
        yield _with_call_ids(chat)
        yield _with_string_arguments(chat)
        yield _with_string_arguments(_with_call_ids(chat))


def _with_parts(chat: Chat) -> Chat:
    def parts(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return [message | {"content": parts(message["content"])} for message in chat]


def _with_images(message: dict[str, Any]) -> dict[str, Any]:
    """Turn a message that has image tags into a list of parts."""
    pieces = IMAGE_TAG.split(message["content"])  # Texts and images take turns.
    if len(pieces) == 1:
        return message
    parts = [
        {"type": "image"} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece
    ]
    return message | {"content": parts}


def _with_string_arguments(chat: Chat) -> Chat:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return with_function(call, arguments=text)

    return [with_calls_changed(message, changed) for message in chat]


def _with_call_ids(chat: Chat) -> Chat:
    result = []
    waiting = []  # The ids of the calls that have no result yet.
    for number, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            waiting = [f"{number:06d}{place:03d}" for place in range(len(calls))]
            named = [call | {"id": name} for call, name in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": named}
        elif message["role"] == "tool" and waiting:
            message = message | {"tool_call_id": waiting.pop(0)}
        result.append(message)
    return result
