"""Text that only the teacher sees, such as the passage that a question is about."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import TEACHER_CONTEXT, as_record
from mlxtune.data.encode.messages import Chat, text_of
from mlxtune.data.encode.record import is_blank
from mlxtune.data.encode.template import Renderer, shared_start
from mlxtune.rows import Example

_MARK = "¤"  # Added to a context, it shows where in a rendered chat the context ends.


def read(written: Mapping[Any, Any], features: Features, setting: str | None) -> str:
    """Return a record's own context, or else the `setting`. It is empty if both are blank."""
    own = as_record(written, features)[TEACHER_CONTEXT]
    contexts = ["" if is_blank(own) else text_of(own, TEACHER_CONTEXT), setting or ""]
    return next((context for context in contexts if context.strip()), "")


def as_paragraph(context: str) -> str:
    """Return the context as it stands in front of other text."""
    return f"{context}\n\n"


def with_context(messages: Chat, context: str) -> Chat:
    """Put the context first in the system message, so that rows which share it start alike."""
    if messages and messages[0]["role"] == "system":
        return _in_first_message(messages, context)
    return [{"role": "system", "content": context}, *messages]


def _in_first_message(messages: Chat, context: str) -> Chat:
    first, *rest = messages
    return [first | {"content": as_paragraph(context) + first["content"]}, *rest]


def placed(messages: Chat, context: str, render: Renderer, is_prompt: bool) -> tuple[Chat, str]:
    """Put the context into a chat where its template shows it, which needs no system role.

    Also returns a text that agrees with the rendered chat just up to the context's end.
    """
    messages = render.accepted(messages)[0]
    for place in (with_context, _in_first_message):
        chat = place(messages, context)
        marked_text = render.attempt(place(messages, context + _MARK), is_prompt)
        is_shown = marked_text != render.attempt(chat, is_prompt)
        if marked_text and is_shown and chat[0]["role"] != "assistant":
            return chat, marked_text
    raise RecordError(
        "the chat template shows the teacher_context neither in a system message nor in the first"
        " request. chat_template: chatml renders it."
    )


def after(context: list[int], example: Example, bos: int | None) -> Example:
    """Put a context's tokens in front of an example that is no chat, with one BOS at most."""
    start = int(context[0] == example.tokens[0] == bos)
    return Example(
        np.append(context, example.tokens[start:]),
        np.append(np.zeros(len(context), bool), example.weights[start:] != 0),
    )


def aligned(student: Example, teacher: Example) -> tuple[np.ndarray, np.ndarray]:
    """Return masks that train the same tokens in a chat without a context, and with it.

    Where more than answers is trained, that leaves out the stretch in which the two differ: the
    context, and a default system prompt that it replaces.
    """
    masks = student.weights != 0, teacher.weights != 0
    if np.array_equal(student.tokens[masks[0]], teacher.tokens[masks[1]]):
        return masks
    first, second = student.tokens.tolist(), teacher.tokens.tolist()
    same_end = shared_start(first[::-1], second[::-1])
    shortest = min(len(first), len(second))
    same_start = min(shared_start(first, second), shortest - same_end)
    places = [
        np.r_[:same_start, len(tokens) - same_end : len(tokens)] for tokens in (first, second)
    ]
    in_both = masks[0][places[0]] & masks[1][places[1]]
    for mask, own in zip(masks, places, strict=True):
        mask[:] = False
        mask[own] = in_both
    return masks


def check_room(length: int, completion_length: int, limit: int) -> None:
    """Refuse a row that has this `length` with its context, unless it fits with its completion."""
    needed = length + completion_length
    if needed > limit:
        added = (
            "teacher_context and max_completion_length" if completion_length else TEACHER_CONTEXT
        )
        raise RecordError(
            f"with {added}, the row has {needed:,} tokens, and max_seq_length is {limit:,}. Such a"
            " row is never cut. Raise max_seq_length, or shorten the context."
        )
