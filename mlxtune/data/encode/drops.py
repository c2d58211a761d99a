"""Say what a template leaves out of a row, or would make the model misread."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.locate import Marked, Piece, PieceKind, unused_prefix
from mlxtune.data.encode.messages import Chat, is_empty_answer, last_request
from mlxtune.data.encode.row_notices import LostToTemplate, Refusal, RowNotice
from mlxtune.data.encode.template import Renderer, calls_of, with_calls_changed, with_function
from mlxtune.errors import near_miss

_CHATML = "chat_template: chatml renders them."
# Marks check the first three. An id only ties a result to its call, as their order also does.
_CHECKED_OR_UNSEEN = {"role", "content", "tool_calls", "weight", "tool_call_id"}
_FIELDS_CHECKED = 8


class _ToolPart(Enum):
    """A part of a row's tools or calls that a template may leave out, and its name in a notice."""

    NAME = "tools"
    DESCRIPTION = "descriptions of the tools"
    PARAMETER = "parameters of the tools"
    ARGUMENT = "arguments of the calls"


def notices(render: Renderer, chat: Chat, text: str, marked: Marked) -> Iterator[RowNotice]:
    """Yield a notice for each thing that is lost when the `chat` is rendered as this `text`."""
    yield from _lost_pieces(chat, marked)
    yield from lost_tool_parts(render, chat, text, marked.dropped)
    yield from _lost_fields(render, chat, text)
    yield from _unread_variables(render, chat, text)
    for token in _control_tokens(render, chat):
        yield RowNotice(
            f"The control token {token} is spelled inside a message in {{rows}}, and is read as"
            " that token and not as text. Remove it, unless that is what you want."
        )


def _lost_pieces(chat: Chat, marked: Marked) -> Iterator[RowNotice]:
    """Yield notices for the texts, reasoning and calls whose marks are not in the text."""
    if not marked.exact and not marked.anchors and not marked.dropped:
        yield RowNotice(
            "What the chat template keeps of {rows} could not be checked, as it rejects or alters"
            " a marked copy. Read them with mlxtune data."
        )
    request = last_request(chat)
    anchored = {anchor.piece.message for anchor in marked.anchors}
    for index, kind in marked.dropped:
        if kind is PieceKind.CALL:
            yield LostToTemplate(
                f"The chat template leaves out the tool calls of {{rows}}. {_CHATML}"
            )
        elif kind is PieceKind.REASONING:
            yield _lost_reasoning(is_of_earlier_answer=index < request)
        elif kind is PieceKind.TEXT:
            yield _lost_text(chat[index], is_partly_kept=index in anchored)
    unanchored = [message for index, message in enumerate(chat) if index not in anchored]
    if marked.exact and any(map(is_empty_answer, unanchored)):
        yield RowNotice(
            "An empty answer in {rows} has no place in the chat template's text. Remove it."
        )


def _lost_reasoning(is_of_earlier_answer: bool) -> RowNotice:
    if is_of_earlier_answer:
        return RowNotice(
            "The chat template leaves out the reasoning of earlier answers in {rows}. To train"
            f" it, add a row that ends with that answer, with {reasoning.OPEN} and"
            f" {reasoning.CLOSE} around its reasoning."
        )
    return LostToTemplate(
        "The chat template leaves out the reasoning of {rows}. To train it, put it at the"
        f" start of the answer's content, between {reasoning.OPEN} and {reasoning.CLOSE}."
        " Otherwise remove it."
    )


def _lost_text(message: dict[str, Any], is_partly_kept: bool) -> RowNotice:
    if "tool_calls" in message:
        return RowNotice(
            f"The chat template leaves out texts that come with a call in {{rows}}. {_CHATML}"
        )
    role = message["role"][:40]
    notice = (
        f"The chat template leaves out {role} messages, or part of their text, in {{rows}}."
        f" {_CHATML}"
    )
    return RowNotice(notice) if is_partly_kept else LostToTemplate(notice)


class _ToolMarks:
    """Puts a numbered mark into each part of a tool's schema, and into a call's arguments."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._parts: dict[str, _ToolPart] = {}

    def in_schema(self, tool: Any) -> Any:
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self.in_schema(tool["function"])}
        tool = dict(tool)
        for key, part in (("name", _ToolPart.NAME), ("description", _ToolPart.DESCRIPTION)):
            if tool.get(key) and isinstance(tool[key], str):
                tool[key] += self._new_mark(part)
        parameters = tool.get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            properties = self._in_keys(parameters["properties"], _ToolPart.PARAMETER)
            tool["parameters"] = parameters | {"properties": properties}
        return tool

    def in_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            arguments = self._in_keys(arguments, _ToolPart.ARGUMENT)
        elif isinstance(arguments, str):
            arguments += self._new_mark(_ToolPart.ARGUMENT)
        return with_function(call, arguments=arguments)

    def missing_from(self, text: str) -> list[_ToolPart]:
        """Return each kind of part of which the text lacks a mark."""
        numbers = (rest.partition("~")[0] for rest in text.split(self._prefix)[1:])
        kept = {f"{self._prefix}{number}~" for number in numbers}
        return list(dict.fromkeys(part for mark, part in self._parts.items() if mark not in kept))

    def _in_keys(self, values: dict[Any, Any], part: _ToolPart) -> dict[str, Any]:
        return {f"{key}{self._new_mark(part)}": value for key, value in values.items()}

    def _new_mark(self, part: _ToolPart) -> str:
        mark = f"{self._prefix}{len(self._parts)}~"
        self._parts[mark] = part
        return mark


def lost_tool_parts(
    render: Renderer, chat: Chat, text: str, dropped: Sequence[Piece] = ()
) -> Iterator[RowNotice]:
    """Render once more with marks in the tools and calls, and yield notices for those missing."""
    if not render.tools and not any(calls_of(chat)):
        return
    marks = _ToolMarks(unused_prefix(text))
    # A call that is dropped whole has its notice already.
    reported = {index for index, kind in dropped if kind is PieceKind.CALL}
    probe = [
        message if index in reported else with_calls_changed(message, marks.in_call)
        for index, message in enumerate(chat)
    ]
    if render.tools:
        render = replace(render, tools=[marks.in_schema(tool) for tool in render.tools])
    rendered = render.attempt(probe)
    if rendered is None:
        return
    lost = marks.missing_from(rendered)
    if _ToolPart.NAME in lost:  # Whole tools are missing, so their parts need no mention.
        lost = [part for part in lost if part in (_ToolPart.NAME, _ToolPart.ARGUMENT)]
    for part in lost:
        notice = f"The chat template leaves out the {part.value} of {{rows}}. {_CHATML}"
        yield RowNotice(notice) if part is _ToolPart.DESCRIPTION else LostToTemplate(notice)


def _lost_fields(render: Renderer, chat: Chat, text: str) -> Iterator[RowNotice]:
    """Yield a notice for each field without which the messages of a role render the same."""
    fields = dict.fromkeys(
        (message["role"], key)
        for message in chat
        for key, value in message.items()
        if key not in _CHECKED_OR_UNSEEN
        and value not in ("", [], {})
        and not (key in reasoning.FIELDS and isinstance(value, str))
        and (message["role"], key) != ("tool", "name")  # Its call has the same name.
    )
    for role, key in list(fields)[:_FIELDS_CHECKED]:
        if render.attempt(_without_field(chat, role, key)) == text:
            yield RowNotice(
                f"The chat template leaves out the field {str(key)[:40]} of {role[:40]} messages in"
                " {rows}. If the model should see it, move it into the content."
            )
    if len(fields) > _FIELDS_CHECKED:
        yield RowNotice(
            f"The messages of {{rows}} have over {_FIELDS_CHECKED} extra fields, and the chat"
            " template may leave out more of them. Remove those that the model need not see."
        )


def _without_field(chat: Chat, role: str, key: str) -> Chat:
    copy = [dict(message) for message in chat]
    for message in copy:
        if message["role"] == role:
            message.pop(key, None)
    return copy


def _unread_variables(render: Renderer, chat: Chat, text: str) -> Iterator[RowNotice]:
    for name in render.ignored_variables(chat, text):
        fact = (
            f"The chat template does not read {name[:40]}, which chat_template_kwargs sets for"
            " {rows}."
        )
        if meant := near_miss(name, render.template.variables_read(render.tools) or ()):
            yield Refusal(f"{fact} Did you mean {meant}?")
        else:
            yield RowNotice(f"{fact} Check its spelling against the template, or remove it.")


def _control_tokens(render: Renderer, chat: Chat) -> list[str]:
    """Return the first few control tokens that the row spells out."""
    written = json.dumps([chat, render.tools], ensure_ascii=False, default=str, skipkeys=True)
    return list(dict.fromkeys(render.template.control.findall(written)))[:3]
