"""Say what a template leaves out of a row, or would make the model misread."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import LostToTemplate, Refusal
from mlxtune.data.encode.locate import Marked, unused_prefix
from mlxtune.data.encode.template import Chat, Renderer, calls_of, with_function
from mlxtune.errors import near_miss

_CHATML = "chat_template: chatml renders them."
# Marks check the first three. An id only ties a result to its call, as their order also does.
_CHECKED_OR_UNSEEN = {"role", "content", "tool_calls", "weight", "tool_call_id"}
_FIELDS_CHECKED = 8


def notices(render: Renderer, chat: Chat, text: str, marked: Marked) -> Iterator[str]:
    """Sentences for the summary, each with a place for the `{rows}` that it applies to."""
    yield from _pieces(chat, marked)
    yield from _schemas_and_arguments(render, chat, text, marked)
    yield from _fields(render, chat, text)
    for name in render.ignored_variables(chat, text):
        if meant := near_miss(name, render.template.variables_read(render.tools) or ()):
            yield Refusal(
                f"The chat template does not read {name[:40]}, which chat_template_kwargs sets for"
                f" {{rows}}. Did you mean {meant}?"
            )
            continue
        yield (
            f"The chat template does not read {name[:40]}, which chat_template_kwargs sets for"
            " {rows}. Check its spelling against the template, or remove it."
        )
    for token in _control_tokens(render, chat):
        yield (
            f"The control token {token} is spelled inside a message in {{rows}}, and is read as"
            " that token and not as text. Remove it, unless that is what you want."
        )


def _pieces(chat: Chat, marked: Marked) -> Iterator[str]:
    if not marked.exact and not marked.anchors and not marked.dropped:
        yield (
            "What the chat template keeps of {rows} could not be checked, as it rejects or alters"
            " a marked copy. Read them with mlxtune data."
        )
    last_request = max((i for i, m in enumerate(chat) if m["role"] == "user"), default=-1)
    anchored = {anchor.piece.message for anchor in marked.anchors}
    for index, kind in marked.dropped:
        role = chat[index]["role"][:40]
        if kind == "call":
            yield LostToTemplate(
                f"The chat template leaves out the tool calls of {{rows}}. {_CHATML}"
            )
        elif kind == "reasoning" and index < last_request:
            yield (
                "The chat template leaves out the reasoning of earlier answers in {rows}. To train"
                f" it, add a row that ends with that answer, with {reasoning.OPEN} and"
                f" {reasoning.CLOSE} around its reasoning."
            )
        elif kind == "reasoning":
            yield LostToTemplate(
                "The chat template leaves out the reasoning of {rows}. To train it, put it at the"
                f" start of the answer's content, between {reasoning.OPEN} and {reasoning.CLOSE}."
                " Otherwise remove it."
            )
        elif kind == "text" and "tool_calls" in chat[index]:
            yield f"The chat template leaves out texts that come with a call in {{rows}}. {_CHATML}"
        elif kind == "text":
            notice = (
                f"The chat template leaves out {role} messages, or part of their text, in {{rows}}."
                f" {_CHATML}"
            )
            yield notice if index in anchored else LostToTemplate(notice)
    if marked.exact and any(
        m["role"] == "assistant" and not m["content"].strip() and "tool_calls" not in m
        for index, m in enumerate(chat)
        if index not in anchored
    ):
        yield "An empty answer in {rows} has no place in the chat template's text. Remove it."


def _schemas_and_arguments(
    render: Renderer, chat: Chat, text: str, marked: Marked
) -> Iterator[str]:
    """One more render, with a mark in each part of each schema, and in each call's arguments."""
    if not render.tools and not any(calls_of(chat)):
        return
    prefix, kinds = unused_prefix(text), dict[str, str]()

    def mark(kind: str) -> str:
        kinds[found := f"{prefix}{len(kinds)}~"] = kind
        return found

    def schema(tool: Any) -> Any:
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": schema(tool["function"])}
        tool = dict(tool)
        for key, kind in (("name", "tools"), ("description", "descriptions of the tools")):
            if tool.get(key) and isinstance(tool[key], str):
                tool[key] += mark(kind)
        parameters = tool.get("parameters")
        if isinstance(parameters, dict) and isinstance(known := parameters.get("properties"), dict):
            renamed = {f"{k}{mark('parameters of the tools')}": v for k, v in known.items()}
            tool["parameters"] = parameters | {"properties": renamed}
        return tool

    def call(real: dict[str, Any]) -> dict[str, Any]:
        arguments, kind = real["function"]["arguments"], "arguments of the calls"
        if isinstance(arguments, dict):
            arguments = {f"{key}{mark(kind)}": value for key, value in arguments.items()}
        elif isinstance(arguments, str):
            arguments += mark(kind)
        return with_function(real, arguments=arguments)

    announced = {index for index, kind in marked.dropped if kind == "call"}
    probe = [
        m | {"tool_calls": [*map(call, m["tool_calls"])]}
        if "tool_calls" in m and index not in announced
        else m
        for index, m in enumerate(chat)
    ]
    tools = render.tools and [*map(schema, render.tools)]
    if (rendered := replace(render, tools=tools).attempt(probe)) is None:
        return
    kept = {f"{prefix}{part.partition('~')[0]}~" for part in rendered.split(prefix)[1:]}
    lost = dict.fromkeys(kind for found, kind in kinds.items() if found not in kept)
    for kind in lost:
        if not (kind.endswith("of the tools") and "tools" in lost):
            notice = f"The chat template leaves out the {kind} of {{rows}}. {_CHATML}"
            yield notice if kind == "descriptions of the tools" else LostToTemplate(notice)


def _fields(render: Renderer, chat: Chat, text: str) -> Iterator[str]:
    """A field is dropped if the messages of a role are rendered the same without it."""
    fields = dict.fromkeys(
        (message["role"], key)
        for message in chat
        for key, value in message.items()
        if key not in _CHECKED_OR_UNSEEN
        and value not in ("", [], {})
        and not (key in reasoning.FIELDS and isinstance(value, str))
        and (message["role"], key) != ("tool", "name")  # Its call has the same name.
    )
    for role, key in [*fields][:_FIELDS_CHECKED]:
        bare = [{k: v for k, v in m.items() if (m["role"], k) != (role, key)} for m in chat]
        if render.attempt(bare) == text:
            yield (
                f"The chat template leaves out the field {str(key)[:40]} of {role[:40]} messages in"
                " {rows}. If the model should see it, move it into the content."
            )
    if len(fields) > _FIELDS_CHECKED:
        yield (
            f"The messages of {{rows}} have over {_FIELDS_CHECKED} extra fields, and the chat"
            " template may leave out more of them. Remove those that the model need not see."
        )


def _control_tokens(render: Renderer, chat: Chat) -> list[str]:
    written = json.dumps([chat, render.tools], ensure_ascii=False, default=str, skipkeys=True)
    return [*dict.fromkeys(render.template.control.findall(written))][:3]
