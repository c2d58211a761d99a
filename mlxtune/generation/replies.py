"""Read what a model wrote, or what a row expects of it, as reasoning, content and tool calls.

It works on decoded text, so a tag may be one token or several, and may belong to any template.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from mlxtune.generation.tool_calls import Call, Tools, has_broken_call, split_calls

_THOUGHT_TAGS = {
    "<think>": "</think>",
    "<longcat_think>": "</longcat_think>",
    "<|think:start|>": "<|think:end|>",
    "<|channel>thought": "<channel|>",
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<thought>": "</thought>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
}
_ANSWER_TAGS = (
    "<|open|>response<|sep|>",
    "<|close|>response<|sep|>",
    "<|close|>message<|sep|>",
    "<|START_RESPONSE|>",
    "<|END_RESPONSE|>",
)

# gpt-oss and Muse write a series of messages. Each has a header with its channel or its recipient.
_START, _CHANNEL, _BODY = "<|start|>", "<|channel|>", "<|message|>"
_MESSAGE_BOUNDS = (_START, "<|end|>", "<|return|>", "<|call|>", "<|eom|>", "<|eot|>")
_MESSAGE_BOUND = re.compile("|".join(map(re.escape, _MESSAGE_BOUNDS)))
_CHANNEL_NAME = re.compile(re.escape(_CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")

_TAGS = (*_THOUGHT_TAGS, *_THOUGHT_TAGS.values(), *_ANSWER_TAGS, *_MESSAGE_BOUNDS, _CHANNEL, _BODY)
_TAG_STARTS = {tag[:length] for tag in _TAGS for length in range(1, len(tag))}
_LONGEST_TAG = max(map(len, _TAGS))


@dataclass(frozen=True)
class Reply:
    """The parts of an assistant's turn.

    `answer` is all that follows the `reasoning`, and consists of `content` and `calls`. A turn
    that ends while it `is_thinking` has none of the three. It `has_broken_call` if some of it is
    marked as a call but cannot be read as one. That text stays in the `content`.
    """

    reasoning: str = ""
    answer: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()
    is_thinking: bool = False
    has_broken_call: bool = False


def parse_reply(text: str, tools: Tools = None, is_cut: bool = False) -> Reply:
    """Split a turn into its parts. A text without any tags is the answer, exactly as it is.

    If the prompt has begun the turn, the text has to start with its `opening`. A text `is_cut` if
    its writer had more to say.
    """
    if _CHANNEL in text or _BODY in text:
        return _parse_messages(text, tools, is_cut)
    reasoning, answer = _split_thought(text, is_cut)
    if answer is None:
        return Reply(reasoning, is_thinking=True)
    for tag in _ANSWER_TAGS:
        answer = answer.replace(tag, "")
    content, calls = split_calls(answer, tools)
    is_broken = has_broken_call(content, tools)
    return Reply(reasoning, answer, content, tuple(calls), has_broken_call=is_broken)


def closes_thought(text: str) -> bool:
    """Tell whether a text has the end of a thought, which may be an empty one."""
    return any(tag in text for tag in _THOUGHT_TAGS.values())


def opening(prompt: str) -> str:
    """Return the tag or the header that the end of a prompt leaves open, or else nothing."""
    last_message = _MESSAGE_BOUND.split(prompt)[-1]
    if _CHANNEL in last_message:
        header, tag, _ = last_message.partition(_BODY)
        return header + tag
    for tag in _THOUGHT_TAGS:
        _, found, after = prompt.rpartition(tag)
        # The thought may have its first words already. A tag after it ends it, or ends the turn.
        has_begun = after.startswith("\n") and not re.search(r"[<\[◁]|\n\w+:\s*$", after)
        if found and (has_begun or not after.strip()):
            return tag
    return ""


def without_unfinished_tag(text: str) -> str:
    """Return a text that is still growing without the end that may yet become a tag or header."""
    for start in range(max(0, len(text) - _LONGEST_TAG), len(text)):
        if text[start:] in _TAG_STARTS:
            text = text[:start]
            break
    may_name_a_recipient = "to=".startswith(text.lstrip()[:3])
    if may_name_a_recipient and _BODY not in text:
        return ""
    return text


def _split_thought(text: str, is_cut: bool) -> tuple[str, str | None]:
    """Return the reasoning and the answer, which is None if a thought is still open."""
    places = [
        (text.index(tag), start, end)
        for start, end in _THOUGHT_TAGS.items()
        for tag in (start, end)
        if tag in text
    ]
    if not places:
        return "", text
    _, start, end = min(places)  # The first tag in the text tells which pair is in use.

    def without_tags(thought: str) -> str:
        return thought.replace(start, "").replace(end, "\n").strip()

    thought, closing_tag, answer = text.rpartition(end)
    if start in answer:
        # In a finished turn, a tag in the middle of a line is only being talked about.
        line_before_tag = answer.partition(start)[0].rpartition("\n")[2]
        if is_cut or not line_before_tag.strip():
            return without_tags(text), None
    if closing_tag:
        answer = answer.strip()
    return without_tags(thought), answer


def _parse_messages(text: str, tools: Tools, is_cut: bool) -> Reply:
    """Sort a series of messages into the parts of a reply, by their channels and recipients."""
    thoughts, remarks, finals, call_texts = [], [], [], []
    calls: list[Call] = []
    is_broken = False
    for header, body in _messages(text):
        channel = _named(_CHANNEL_NAME, header)
        recipient = _named(_RECIPIENT, header)
        is_call = recipient not in ("", "self", "user", "commentary")
        found = _calls_to(recipient, body, tools) if is_call else []
        if is_call and not found:
            is_broken = True
        if found:
            calls += found
            call_texts += [json.dumps(vars(call), ensure_ascii=False) for call in found]
        elif channel == "analysis" or recipient == "self":
            thoughts.append(body)
        elif is_call or "commentary" in (channel, recipient):
            remarks.append(body)
        else:
            finals.append(body)
    reasoning = "\n".join(thoughts).strip()
    if not finals and not calls and (is_cut or not remarks):
        return Reply(reasoning, is_thinking=True, has_broken_call=is_broken)
    content = "\n".join(finals or remarks).strip()
    answer = "\n".join([content, *call_texts]).strip()
    if not calls:
        content, calls = split_calls(content, tools)
    is_broken = is_broken or has_broken_call(content, tools)
    return Reply(reasoning, answer, content, tuple(calls), has_broken_call=is_broken)


def _messages(text: str) -> Iterator[tuple[str, str]]:
    """Yield each header and body. A new channel ends a body too, if the model forgets to."""
    for message in _MESSAGE_BOUND.split(text):
        header, *parts = message.split(_BODY)
        for part in parts:
            body, channel, rest = part.partition(_CHANNEL)
            yield header, body
            if channel:
                header = channel + rest


def _named(pattern: re.Pattern[str], header: str) -> str:
    found = pattern.search(header)
    return found[1] if found else ""


def _calls_to(recipient: str, body: str, tools: Tools) -> list[Call]:
    """Read a message to a function: gpt-oss writes its arguments, and Muse a call in tags."""
    call = Call.of({"name": recipient, "arguments": body})
    if call and body.strip():
        return [call]
    return split_calls(body, tools)[1]
