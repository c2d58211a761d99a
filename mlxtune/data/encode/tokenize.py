"""Turn one record into tokens, and say which of them are trained."""

import bisect
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mlxtune.config import Config, Features
from mlxtune.data.encode.chats import render_chat
from mlxtune.data.encode.errors import RecordError, Refusal
from mlxtune.data.encode.forms import Content, is_left_out, read_content
from mlxtune.data.encode.identity import identity_of, identity_of_tokens
from mlxtune.data.encode.image_text import TokenAt, encoded_with_images
from mlxtune.data.encode.images import Images
from mlxtune.data.encode.messages import holds_messages
from mlxtune.data.encode.pairs import Pair, read_pair
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.requests import Exchange, read_exchange
from mlxtune.data.encode.template import Chat, Renderer, shared_start
from mlxtune.data.read.text import MAX_ROW_CHARACTERS
from mlxtune.image_tokens import as_tokens, is_image
from mlxtune.model.source import ModelSource
from mlxtune.objectives import Objective
from mlxtune.rows import Example, Identity

_UNMASKED_IDS = "train_on cannot mask the token ids of {rows}. Give labels too."
_NO_ROOM = "The prompt leaves no room for a completion in {rows}. Raise max_seq_length."
_LITTLE_ROOM = (
    "In {rows}, max_seq_length leaves less room than max_completion_length, so completions may be"
    " cut sooner."
)


@dataclass(frozen=True)
class Encoded:
    """A whole record as tokens, with a mask or a weight for each that says if it is `trained`.

    `remarks` are things to count, and to tell the user about.
    Each of the `notices` is a sentence for the set's summary. The rows that have it are counted,
    and named in place of its `{rows}`, as in "3 rows (train.jsonl:1, 5, 9)".
    """

    form: str
    tokens: np.ndarray
    trained: np.ndarray
    remarks: dict[str, int] = field(default_factory=dict)
    rejected: "Encoded | None" = None
    notices: tuple[str, ...] = ()
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    case: str = ""
    identity: Identity | None = None


class Encoder:
    """Tokenizes records for one model and one objective."""

    def __init__(self, config: Config, model: ModelSource, objective: Objective) -> None:
        self.limit = model.max_tokens(config.max_seq_length)
        self.packing = config.packing
        self.tokenizer = tokenizer = model.tokenizer()
        self.format = PromptFormat(config, model, tokenizer)
        self.images = Images(model, config.vision is not False)
        self._memo: dict[Any, Any] = {}
        self.model, self.objective, self._train_on = model, objective, config.trained_turns
        self._room = config.max_completion_length if objective.completions_per_prompt else 0
        if objective.rows != "examples":
            self._train_on = "all"  # Such a row says itself which its answer is.
        self.prefers_chats = self._train_on != "all"
        self._asks_for_masks = self.prefers_chats and bool(config.train_on or config.mask_prompt)
        self._keeps_refused_rows = config.run_record.began_in_format_1
        self._vocabulary = model.setting("vocab_size")
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id

    @property
    def stops(self) -> list[list[int]]:
        return self.format.stops

    @cached_property
    def key(self) -> str:
        """All that decides the rows, apart from the records."""
        libraries = [version(name) for name in ("mlxtune", "mlx-lm", "transformers")]
        settings = [self.limit, self.packing, self._train_on, self._asks_for_masks, libraries]
        settings += [self.format.key, self._keeps_refused_rows]
        settings += [self.objective.pairs, self.objective.scores_prompt, self.objective.appends_eos]
        settings += [self.objective.has_labels, self._room, self.images.key]
        text = json.dumps([*settings, self.model.tokenizer_fingerprint()])
        return hashlib.sha256(text.encode()).hexdigest()

    def check_notices(self, found: Encoded, origin: str) -> None:
        """Raise the error of a notice that says that the row would not train as it was meant."""
        for notice in found.notices:
            if isinstance(notice, Refusal) and not self._keeps_refused_rows:
                raise notice.error(f"{origin}: {notice.replace('{rows}', 'this row', 1)}")

    def __call__(self, record: Any, features: Features, folder: Path = Path()) -> Encoded:
        """The relative paths of its images start at `folder`."""
        about_images = self.images.notices(record, features)
        record, images = self.images.taken_out(record, features, folder)
        found = self._record(record, features)
        if about_images:
            found = replace(found, notices=about_images + found.notices)
        if not images or not len(found.tokens):
            return found
        if self.objective.needs_teacher:
            raise RecordError("a teacher cannot be shown images. Use another objective.")
        sides = [side.tokens for side in (found, found.rejected) if side]
        return replace(found, notices=found.notices + self.images.account_for(images, sides))

    def _record(self, record: Any, features: Features) -> Encoded:
        given = record if isinstance(record, tuple | list) else [record]
        if given and all(isinstance(each, Example) for each in given):
            return self._examples(given)
        if self._room or self.objective.has_labels:
            exchange = read_exchange(record, features, self.format)
            found = (self._to_complete if self._room else self._labelled)(exchange, features)
            identity = identity_of([exchange.whole or exchange.prompt], exchange.prompt)
            return replace(found, identity=identity)
        if self.objective.pairs:
            pair = read_pair(record, features, self.format)
            found, content = self._pair(pair), pair.chosen
            identity = identity_of([pair.chosen, pair.rejected], pair.prompt)
        else:
            content = read_content(record, features, self.format, self.prefers_chats)
            found, identity = self._example(content), identity_of([content])
        return replace(found, notices=content.notices + found.notices, identity=identity)

    def _example(self, content: Content) -> Encoded:
        if content.answer_start is None:
            found = self._whole(content)
            if self._asks_for_masks and content.form == "token ids" and found.trained[1:].all():
                return replace(found, notices=(_UNMASKED_IDS,) if len(found.tokens) else ())
            return found
        prompt = Content(content.form, content.text[: content.answer_start])
        [found] = self._answers(prompt, [content]) if self.prefers_chats else [self._whole(content)]
        has_answer = bool(content.text[content.answer_start :].strip())
        return replace(found, form=content.form, trained=found.trained & has_answer)

    def prompt(self, request: Content) -> list[int]:
        """The tokens that an answer follows: a text as it is, or a chat under its template."""
        if request.tokens is not None:
            return self._whole(request).tokens.tolist()
        if request.messages:
            tokens = self._encode_chat(self.prompt_text(request), request.messages)[0]
        else:
            tokens = self.tokenizer.encode(_checked(request.text), verbose=False)
        return self._with_one_bos("", tokens, np.zeros(len(tokens), bool), {}).tokens.tolist()

    def prompt_text(self, request: Content) -> str:
        render = self._renderer(request)
        return render(render.accepted(request.messages)[0], prompt=True)

    def answer_of(self, request: Content, whole: Content) -> tuple[str, list[dict[str, Any]]]:
        """The text of the message that follows the `request` in a chat, and its tool calls."""
        answer = whole.messages[len(request.messages)]
        if not (calls := [call["function"] for call in answer.get("tool_calls", ())]):
            return answer["content"], []
        # Only the template knows how they are written.
        written = self._whole(replace(whole, messages=[*request.messages, answer])).tokens.tolist()
        return self.answer_text(written[shared_start(self.prompt(request), written) :]), calls

    def answer_text(self, tokens: list[int]) -> str:
        """The text up to the first stop."""
        ends = (n for n in range(len(tokens)) for s in self.stops if tokens[n : n + len(s)] == s)
        return self.tokenizer.decode(tokens[: next(ends, None)])

    def check_vocabulary(self, tokens: np.ndarray) -> None:
        self.images.check_known(tokens)
        highest = tokens[~is_image(tokens)].max(initial=0)
        if self._vocabulary and highest >= self._vocabulary:
            piece = self.tokenizer.decode([int(highest)])
            raise RecordError(
                f"token {highest} ({piece}) is beyond the model's vocabulary of {self._vocabulary}."
                " Remove it, or use the tokenizer that belongs to the model."
            )

    def _examples(self, given: Sequence[Example]) -> Encoded:
        if self._room:
            raise RecordError('this objective takes prompts, such as {"prompt": "..."}.')
        if len(given) != self.objective.examples_in_a_row:
            wanted = "a pair of examples, (chosen, rejected)" * self.objective.pairs
            raise RecordError(f"this objective takes {wanted or 'one example'} for each row.")
        contents = (Content("examples", tokens=e.tokens, trained=e.weights) for e in given)
        first, *second = (
            replace(self._whole(content), extras=example.extras)
            for content, example in zip(contents, given, strict=True)
        )
        identity = identity_of_tokens([example.tokens for example in given])
        return replace(first, rejected=next(iter(second), None), identity=identity)

    def _pair(self, pair: Pair) -> Encoded:
        if pair.chosen.tokens is not None:
            return replace(self._whole(pair.chosen), rejected=self._whole(pair.rejected))
        chosen, rejected = self._answers(pair.prompt, [pair.chosen, pair.rejected])
        return replace(chosen, rejected=rejected, notices=chosen.notices + rejected.notices)

    def _labelled(self, exchange: Exchange, features: Features) -> Encoded:
        if not exchange.whole and (key := features.completion_feature) in exchange.record.fields:
            raise RecordError(f"{key} should be text, not null. Fill it in, or remove the row.")
        if not exchange.whole:
            raise RecordError(
                f"the row has the fields {exchange.record.names()}. kto needs an answer too. Add"
                " completion, or end the messages with the assistant's."
            )
        label, [found] = exchange.label(features), self._answers(exchange.prompt, [exchange.whole])
        trained = found.trained & (not is_left_out(exchange.record))
        remarks = found.remarks | {"good" if label else "bad": 1}
        notices, extras = (
            (*exchange.record.notices(features), *found.notices),
            {"label": np.array(label)},
        )
        return replace(found, trained=trained, remarks=remarks, notices=notices, extras=extras)

    def _to_complete(self, exchange: Exchange, features: Features) -> Encoded:
        """Fields that are not read are for the rewards. Without a `case`, a row is skipped."""
        request, record = exchange.prompt, exchange.record
        tokens, notices = as_tokens(self.prompt(request)), record.remarks
        self.check_vocabulary(tokens)
        found = Encoded(request.form, tokens, np.zeros(len(tokens), bool), self._remarks(request))
        if len(tokens) >= self.limit:
            notices.append(_NO_ROOM)
        if is_left_out(record) or not 0 < len(tokens) < self.limit:
            return Encoded(found.form, tokens[:0], tokens[:0], notices=tuple(notices))
        notices += [_LITTLE_ROOM] * (len(tokens) + self._room > self.limit)
        expected, calls = exchange.expected(), list[dict[str, Any]]()
        if exchange.whole and "tool_calls" in exchange.answer:
            expected, calls = self.answer_of(request, exchange.whole)

        def as_text(value: Any) -> str:
            notices.append(
                f"In {{rows}}, rewards get a value of type {type(value).__name__} as text."
            )
            return str(value)

        is_text = not holds_messages(record.peek(features.prompt_feature) or [])
        columns = {key: value for key, value in record.written.items() if isinstance(key, str)}
        case: dict[str, Any] = {"prompt": request.messages or request.text, "expected": expected}
        case |= {"calls": calls, "columns": columns, "is_text": is_text or not request.messages}
        return replace(found, case=json.dumps(case, default=as_text), notices=tuple(notices))

    def _answers(self, request: Content, wholes: Sequence[Content]) -> list[Encoded]:
        """As in TRL, they all start where the prompt's own tokens stop matching any of them."""
        prompt_length = len(request.messages)
        sides = [self._whole(whole, prompt_length) for whole in wholes]
        if self.objective.appends_eos and self._eos is not None:
            ends = ([] if side.tokens[-1] == self._eos else [self._eos] for side in sides)
            sides = [
                replace(
                    s,
                    tokens=as_tokens([*s.tokens, *end]),
                    trained=np.append(s.trained, s.trained[-1:].repeat(len(end))),
                )
                for s, end in zip(sides, ends, strict=True)
            ]
        if request.messages:  # With its calls as the whole chat needs them.
            chat = self._renderer(wholes[0]).accepted(wholes[0].messages)[0]
            request = replace(request, messages=chat[:prompt_length])
        else:
            sides = [replace(s, trained=np.ones_like(s.trained)) for s in sides]
        prompt = self.prompt(request)
        start = min(shared_start(prompt, side.tokens.tolist()) for side in sides)
        return [
            replace(
                side,
                form=request.form,
                trained=side.trained & (np.arange(len(side.tokens)) >= start),
                remarks=side.remarks | self._remarks(request),
            )
            for side in sides
        ]

    def _remarks(self, request: Content) -> dict[str, int]:
        return {} if request.messages else {"no_request": int(not request.text.strip())}

    def _whole(self, content: Content, prompt_length: int = 0) -> Encoded:
        """A side of a pair has a `prompt_length`, in messages."""
        if content.tokens is not None and content.trained is not None:
            found = Encoded(content.form, content.tokens, content.trained)
        else:
            found = self._chat(content, prompt_length) if content.messages else self._plain(content)
        self.check_vocabulary(found.tokens)
        return found

    def _plain(self, content: Content) -> Encoded:
        tokens = self.tokenizer.encode(_checked(content.text), verbose=False)
        has_ended = content.text.rstrip().endswith(self.format.template.stop_tokens)
        if self._eos is not None and tokens[-1:] != [self._eos] and not has_ended:
            tokens.append(self._eos)
        remarks = {"text_unmasked": int(self._asks_for_masks and content.answer_start is None)}
        trained = np.full(len(tokens), bool(content.text.strip()))
        return self._with_one_bos("text", tokens, trained, remarks)

    def _renderer(self, content: Content) -> Renderer:
        return self.format.renderer(content.tools, content.template_kwargs)

    def _chat(self, content: Content, prompt_length: int) -> Encoded:
        chat, train_on = content.messages, "pair" if prompt_length else self._train_on
        _checked("".join(message["content"] for message in chat))
        found = render_chat(self._renderer(content), chat, train_on, prompt_length, self._memo)
        tokens, token_at, of_images = self._encode_chat(_checked(found.text), chat)
        if found.ends_open and self._eos is not None and tokens[-1:] != [self._eos]:
            tokens.append(self._eos)

        answers = [message for message in chat if message["role"] == "assistant"]
        trained = np.zeros(len(tokens), bool)
        if prompt_length or not answers or any(map(_says_something, answers)):
            for ranges, value in ((found.trained, True), (found.masked, False)):
                for start, end in ranges:
                    last = len(tokens) if end == len(found.text) else token_at(end, True)
                    trained[token_at(start, False) : last] = value
                    if last > self.limit:
                        break  # The row ends here.
        trained[of_images] = False

        remarks = {
            "answers": len(answers),
            "no_request": int(any(m["role"] == "user" and not m["content"].strip() for m in chat)),
            "answers_masked": max(0, len(answers) - 1) * (train_on == "last"),
        }
        encoded = self._with_one_bos(content.form, tokens, trained, remarks)
        return replace(encoded, notices=found.notices + self.images.empty_places(chat))

    def _encode_chat(self, text: str, chat: Chat) -> tuple[list[int], TokenAt, np.ndarray]:
        if image_registry := self.model.image_registry:
            return encoded_with_images(text, chat, image_registry, self._encode)
        return *self._encode(text), np.zeros(0, int)

    def _encode(self, text: str) -> tuple[list[int], TokenAt]:
        inner, options = self.tokenizer._tokenizer, {"add_special_tokens": False, "verbose": False}
        if not getattr(inner, "is_fast", False):
            tokens = inner.encode(text, **options)
            return tokens, lambda at, _: shared_start(inner.encode(text[:at], **options), tokens)
        found = inner(text, return_offsets_mapping=True, **options)
        ends = [end for _, end in found["offset_mapping"]]

        def token_at(place: int, up: bool) -> int:
            if up and (covering := bisect.bisect_left(ends, place)) < len(ends):
                place = ends[covering]
            return bisect.bisect_right(ends, place)

        return found["input_ids"], token_at

    def _with_one_bos(
        self, form: str, tokens: list[int], trained: np.ndarray, remarks: dict[str, int]
    ) -> Encoded:
        while len(tokens) > 2 and tokens[0] == tokens[1] == self._bos:
            tokens, trained = tokens[1:], trained[1:]
        if self.format.adds_bos and tokens[:1] != [self._bos]:
            tokens, trained = [self._bos, *tokens], np.append(False, trained)
        if self.format.adds_bos:
            trained[0] = False  # Also where packing puts it in the middle of a row.
        return Encoded(form, as_tokens(tokens), trained, remarks)


def _says_something(answer: dict[str, Any]) -> bool:
    return bool(answer["content"].strip()) or "tool_calls" in answer


def _checked(text: str) -> str:
    if len(text) > MAX_ROW_CHARACTERS:
        raise RecordError(f"a row may hold {MAX_ROW_CHARACTERS:,} characters. Split it.")
    try:
        text.encode()
    except UnicodeError:
        raise RecordError("a text holds half of a \\u surrogate pair. Remove it.") from None
    return text
