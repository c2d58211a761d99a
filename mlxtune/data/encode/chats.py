"""Turn a chat into text, and say which stretches of it are trained."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mlxtune.data.encode import drops, reasoning
from mlxtune.data.encode.locate import Marked, PieceKind, locate
from mlxtune.data.encode.messages import Chat, last_request
from mlxtune.data.encode.row_notices import RowNotice
from mlxtune.data.encode.spans import Span, Turns
from mlxtune.data.encode.template import Renderer, shared_start

_RESTORED = RowNotice(
    "The chat template strips the reasoning of the last answer in {rows}. It was put back between"
    f" {reasoning.OPEN} and {reasoning.CLOSE}. Remove it from the rows if it should not be learnt."
)
_UNSTOPPED = RowNotice(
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
    notices: tuple[RowNotice, ...]


def render_chat(
    render: Renderer, chat: Chat, train_on: str, prompt_length: int, memo: dict[Any, Any]
) -> Rendered:
    """Render a chat, and find the characters that `train_on` trains.

    `train_on` may also be `pair`, for the answers after the first `prompt_length` messages.
    """
    chat, text = render.accepted(chat)
    marked = locate(render, chat, text)
    notices = []
    restored = _with_reasoning(render, chat, marked)
    if restored != chat:
        chat = restored
        text = render(chat)
        marked = locate(render, chat, text)
        notices.append(_RESTORED)
    notices += drops.notices(render, chat, text, marked)

    # How the text ends: a final call may lack its stop token, and a final answer any ending.
    turns = Turns(render, chat, text, marked, memo)
    closing = turns.habits.closing
    stop = turns.missing_stop()
    size = len(text) + len(stop)
    last = len(chat) - 1
    ends_in_answer = chat[last]["role"] == "assistant"
    has_ended = (text + stop).rstrip().endswith(render.template.stop_tokens)
    ends_open = ends_in_answer and not closing.strip() and not has_ended

    # Spans are looked for only if needed, since some templates do not allow it.
    unwanted = {index for index, message in enumerate(chat) if message.get("weight") == 0}
    trains_all = train_on == "all" or (train_on == "last" and len(chat) == 1)
    trains_answers = not trains_all and (train_on != "last" or ends_in_answer)
    spans = list(turns.spans()) if trains_answers or unwanted else []
    if spans and spans[-1].message == last and (stop or ends_open):
        spans[-1] = spans[-1]._replace(end=size, stops=True)

    if trains_answers:
        first = {"assistant": 0, "last": last, "pair": prompt_length}[train_on]
        wanted = [span for span in spans if span.message >= first and span.message not in unwanted]
        has_other_marker = bool(closing.strip()) and not render.template.stop.search(closing)
        if not has_other_marker and not all(span.stops for span in wanted):
            notices.append(_UNSTOPPED)
        ends_row = bool(wanted) and wanted[-1].message == marked.anchors[-1].piece.message == last
        if train_on != "assistant" and ends_row:  # To the row's end, as in mlx-lm and TRL.
            wanted[-1] = wanted[-1]._replace(end=size)
        trained = [(span.start, span.end) for span in wanted]
        masked = []
    else:  # All trains, or a last message that is no answer.
        start = 0 if trains_all else shared_start(render(chat[:-1]), text)
        trained = [(start, size)] if trains_all or last not in unwanted else []
        masked = _masked(chat, marked, spans, unwanted)
    return Rendered(text + stop, trained, masked, ends_open, tuple(dict.fromkeys(notices)))


def _with_reasoning(render: Renderer, chat: Chat, marked: Marked) -> Chat:
    """Keep the reasoning that follows the last request, which the model has to write itself."""
    stripped = {index for index, kind in marked.dropped if kind is PieceKind.REASONING}
    if not stripped:
        return chat
    request = last_request(chat)
    knows_tags = bool(render.template.added.fullmatch(reasoning.CLOSE))
    restored = list(chat)
    for index in stripped:
        if index > request and chat[index]["role"] == "assistant":
            restored[index] = reasoning.hidden(chat[index], move_fields=knows_tags)
    return restored


def _masked(
    chat: Chat, marked: Marked, spans: list[Span], unwanted: set[int]
) -> list[tuple[int, int]]:
    """Return the whole turn of each unwanted answer, and the text of other unwanted messages."""
    ranges = [(span.start, span.end) for span in spans if span.message in unwanted]
    for anchor, following in pairwise(marked.anchors):
        index = anchor.piece.message
        is_within_message = index == following.piece.message
        if is_within_message and index in unwanted and chat[index]["role"] != "assistant":
            ranges.append((anchor.place, following.place))
    return sorted(ranges)
