"""Turn a chat into text, and say which stretches of it are trained."""

from dataclasses import dataclass
from typing import Any

from mlxtune.data.encode import drops, reasoning
from mlxtune.data.encode.locate import Marked, locate
from mlxtune.data.encode.spans import Span, Turns
from mlxtune.data.encode.template import Chat, Renderer, shared_start

_RESTORED = (
    "The chat template strips the reasoning of the last answer in {rows}. It was put back between"
    f" {reasoning.OPEN} and {reasoning.CLOSE}. Remove it from the rows if it should not be learnt."
)
_UNSTOPPED = (
    "In {rows}, the chat template ends an answer without a token at which generation stops, so that"
    " answer does not teach the model to stop. If it should, add a row that ends with that answer,"
    " or add the token that closes it to eos_token_id in the model's config.json."
)


@dataclass(frozen=True)
class Rendered:
    """A chat's text, with the `trained` ranges of its characters, less the `masked` ones.

    It `ends_open` if its last answer needs the model's end token.
    """

    text: str
    trained: list[tuple[int, int]]
    masked: list[tuple[int, int]]
    ends_open: bool
    notices: tuple[str, ...]


def render_chat(
    render: Renderer, chat: Chat, train_on: str, prompt_length: int, memo: dict[Any, Any]
) -> Rendered:
    """`train_on` may also be `pair`, for the answers after the first `prompt_length` messages."""
    chat, text = render.accepted(chat)
    marked, notices = locate(render, chat, text), []
    if (kept := _with_reasoning(render, chat, marked)) != chat:
        chat, text = kept, render(kept)
        marked, notices = locate(render, chat, text), [_RESTORED]
    notices += drops.notices(render, chat, text, marked)

    turns, last = Turns(render, chat, text, marked, memo), len(chat) - 1
    closing, stop = turns.habits.closing, turns.missing_stop()
    ends_in_answer = chat[last]["role"] == "assistant"
    has_ended = (text + stop).rstrip().endswith(render.template.stop_tokens)
    ends_open = ends_in_answer and not closing.strip() and not has_ended
    has_other_marker = bool(closing.strip()) and not render.template.stop.search(closing)
    unwanted = {index for index, message in enumerate(chat) if message.get("weight") == 0}
    whole = train_on == "all" or (train_on == "last" and not last)
    by_turn = not whole and (train_on != "last" or ends_in_answer)
    spans = [*turns.spans()] if by_turn or unwanted else []
    size = len(text) + len(stop)
    if spans and spans[-1].message == last and (stop or ends_open):
        spans[-1] = spans[-1]._replace(end=size, stops=True)

    if by_turn:
        first = {"assistant": 0, "last": last, "pair": prompt_length}[train_on]
        wanted = [s for s in spans if s.message >= first and s.message not in unwanted]
        if not has_other_marker and not all(span.stops for span in wanted):
            notices.append(_UNSTOPPED)
        trained, masked = [(span.start, span.end) for span in wanted], []
        ends_row = wanted and wanted[-1].message == marked.anchors[-1].piece.message == last
        if train_on != "assistant" and ends_row:  # To the row's end, as in mlx-lm and TRL.
            trained[-1] = trained[-1][0], size
    else:
        start = 0 if whole else shared_start(render(chat[:-1]), text)
        trained = [] if not whole and last in unwanted else [(start, size)]
        masked = _masked(chat, marked, spans, unwanted)
    notes = tuple(dict.fromkeys(notices))
    return Rendered(text + stop, trained, masked, ends_open, notes)


def _with_reasoning(render: Renderer, chat: Chat, marked: Marked) -> Chat:
    """Keep the reasoning that follows the last request, which the model has to write itself."""
    stripped = {index for index, kind in marked.dropped if kind == "reasoning"}
    if not stripped:
        return chat
    request = max((i for i, m in enumerate(chat) if m["role"] == "user"), default=-1)
    knows_tags = bool(render.template.added.fullmatch(reasoning.CLOSE))
    return [
        reasoning.hidden(message, knows_tags)
        if index > request and index in stripped and message["role"] == "assistant"
        else message
        for index, message in enumerate(chat)
    ]


def _masked(
    chat: Chat, marked: Marked, spans: list[Span], unwanted: set[int]
) -> list[tuple[int, int]]:
    """The whole turn of an unwanted answer, and the text of any other unwanted message."""
    ranges = [(span.start, span.end) for span in spans if span.message in unwanted]
    for a, b in zip(marked.anchors, marked.anchors[1:], strict=False):
        index = a.piece.message
        if index == b.piece.message and index in unwanted and chat[index]["role"] != "assistant":
            ranges.append((a.place, b.place))
    return sorted(ranges)
