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
from mlxtune.data.encode import teacher_context
from mlxtune.data.encode.chats import render_chat
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Content, is_left_out, read_content
from mlxtune.data.encode.identity import identity_of, identity_of_tokens, with_columns
from mlxtune.data.encode.image_text import TokenAt
from mlxtune.data.encode.images import check_all_placed, images_for
from mlxtune.data.encode.labels import check_label
from mlxtune.data.encode.messages import Chat, holds_messages, is_empty_answer
from mlxtune.data.encode.pairs import Pair, read_pair
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.requests import Exchange, read_exchange
from mlxtune.data.encode.row_notices import Refusal, RowNotice
from mlxtune.data.encode.template import Renderer, shared_start
from mlxtune.data.read.text import MAX_ROW_CHARACTERS
from mlxtune.image_tokens import as_tokens, is_image
from mlxtune.model.source import ModelSource
from mlxtune.notices import Once
from mlxtune.objectives import Objective
from mlxtune.rows import Example, Identity, Row

_UNMASKED_IDS = RowNotice("train_on cannot mask the token ids of {rows}. Give labels too.")
_NO_ROOM = RowNotice("The prompt leaves no room for a completion in {rows}. Raise max_seq_length.")
_LITTLE_ROOM = RowNotice(
    "In {rows}, max_seq_length leaves less room than max_completion_length, so completions may be"
    " cut sooner."
)
_NOT_FOR_THE_TEACHER = RowNotice(
    "In {rows}, teacher_context takes the place of some tokens, such as a default system prompt."
    " The teacher never predicts those, so they are not trained."
)


@dataclass(frozen=True)
class Encoded:
    """A whole record as tokens, with a mask or a weight for each that says if it is `trained`.

    A pair is its chosen side, with the other as `rejected`. `remarks` are numbers that the set's
    summary adds up by their keys, and it counts the rows that have each of the `notices`.
    """

    form: str
    tokens: np.ndarray
    trained: np.ndarray
    remarks: dict[str, int] = field(default_factory=dict)
    rejected: "Encoded | None" = None
    notices: tuple[RowNotice, ...] = ()
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    case: str = ""
    identity: Identity | None = None
    for_teacher: Row | None = None

    @property
    def sides(self) -> list["Encoded"]:
        """Itself, and the rejected side if it is a pair."""
        return [self, self.rejected] if self.rejected else [self]


class Encoder:
    """Tokenizes records for one model and one objective.

    With `classes: auto`, whoever reads the training rows sets `classes` before any is tokenized.
    """

    def __init__(self, config: Config, model: ModelSource, objective: Objective) -> None:
        self.model = model
        self.objective = objective
        self.limit = model.max_tokens(config.max_seq_length)
        self.packing = config.packing
        self.classes = config.classes
        self.tokenizer = model.tokenizer()
        self.format = PromptFormat(config, model, self.tokenizer)
        self.images = images_for(model, config)
        # Any other kind of row says itself which its answer is.
        self._train_on = config.trained_turns if objective.rows == "examples" else "all"
        self.prefers_chats = self._train_on != "all"
        self._asks_for_masks = self.prefers_chats and bool(config.train_on or config.mask_prompt)
        self._completion_length = config.max_completion_length if objective.rows == "prompts" else 0
        self._teacher_context = config.teacher_context
        self._keeps_refused_rows = config.run_record.began_in_format_1
        self._vocabulary = model.setting("vocab_size")
        self._bos = self.tokenizer.bos_token_id
        self._eos = self.tokenizer.eos_token_id
        self.memo: dict[Any, Any] = {}  # What has been learnt about the chat template.
        self.notes = Once()  # For what holds of many rows, and is found only as they are used.

    @property
    def stops(self) -> list[list[int]]:
        """The runs of tokens that end an answer."""
        return self.format.stops

    @cached_property
    def key(self) -> str:
        """A digest of all that decides the rows, apart from the records."""
        facts = [
            self.limit,
            self.packing,
            self._train_on,
            self._asks_for_masks,
            [version(name) for name in ("mlxtune", "mlx-lm", "transformers")],
            self.format.key,
            self._keeps_refused_rows,
            self.objective.pairs,
            self.objective.scores_prompt,
            self.objective.appends_eos,
            self.objective.has_labels,
            self._completion_length,
            self.images.key,
            self.model.tokenizer_fingerprint(),
        ]
        if self.classes:
            facts.append(self.classes)
        if self.objective.has_environment:
            facts.append("environment")
        if self.objective.needs_teacher:
            facts.append({"teacher_context": self._teacher_context})
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def check_notices(self, found: Encoded, origin: str) -> None:
        """Raise the error of a notice that says that the row would not train as it was meant."""
        if self._keeps_refused_rows:
            return
        for notice in found.notices:
            if isinstance(notice, Refusal):
                raise notice.error(f"{origin}: {notice.about('this row')}")

    def __call__(self, record: Any, features: Features, folder: Path = Path()) -> Encoded:
        """Tokenize a record, uncut. The relative paths of its images start at `folder`."""
        about_images = self.images.record_notices(record, features)
        record, images = self.images.taken_out(record, features, folder)
        found = self._record(record, features)
        if about_images:
            found = replace(found, notices=about_images + found.notices)
        if not images or not len(found.tokens):
            return found
        if self.objective.needs_teacher:
            raise RecordError("a teacher cannot be shown images. Use another objective.")
        check_all_placed(images, [side.tokens for side in found.sides])
        return replace(found, notices=found.notices + self.images.image_notices(images))

    def label_of(self, record: Any, features: Features, folder: Path) -> tuple[str, Identity]:
        """Return the label and the identity of a classifier's record, without tokenizing it."""
        record, _ = self.images.taken_out(record, features, folder)
        content = read_content(record, features, self.format, self.prefers_chats)
        return _label(content), identity_of([content])

    def _record(self, record: Any, features: Features) -> Encoded:
        """Tokenize a record as the kind of row that the objective takes."""
        given = record if isinstance(record, tuple | list) else [record]
        if given and all(isinstance(each, Example) for each in given):
            found = self._given_examples(given)
            return self._with_context(found, Content(found.form), self._context({}, features))
        kind = self.objective.rows
        if kind in ("prompts", "labelled"):
            needs_prompt = not self.objective.has_environment
            exchange = read_exchange(record, features, self.format, needs_prompt)
            if kind == "prompts":
                found = self._to_complete(exchange, features)
                found = self._with_context(found, exchange.prompt, self._context(record, features))
            else:
                found = self._labelled(exchange, features)
            identity = identity_of([exchange.whole or exchange.prompt], exchange.prompt)
            if self.objective.has_environment:
                identity = with_columns(identity, exchange.record.written)
            return replace(found, identity=identity)
        if kind == "pairs":
            pair = read_pair(record, features, self.format)
            content = pair.chosen
            found = self._pair(pair)
            identity = identity_of([pair.chosen, pair.rejected], pair.prompt)
        else:
            content = read_content(record, features, self.format, self.prefers_chats)
            if self.classes:
                check_label(_label(content), self.classes)
            found = self._example(content)
            found = self._with_context(found, content, self._context(record, features))
            identity = identity_of([content])
        return replace(found, notices=content.notices + found.notices, identity=identity)

    def _example(self, content: Content) -> Encoded:
        if content.answer_start is None:
            found = self._whole(content)
            if self._asks_for_masks and content.form == "token ids":
                is_unmasked = len(found.tokens) > 0 and found.trained[1:].all()
                if is_unmasked:
                    return replace(found, notices=(_UNMASKED_IDS,))
            return found
        if self.prefers_chats:
            prompt = Content(content.form, content.text[: content.answer_start])
            [found] = self._answers(prompt, [content])
        else:
            found = self._whole(content)
        has_answer = bool(content.text[content.answer_start :].strip())
        return replace(found, form=content.form, trained=found.trained & has_answer)

    def _context(self, record: Any, features: Features) -> str:
        """Return the text that only the teacher sees with this record, which may be empty."""
        if not self.objective.needs_teacher:
            return ""
        return teacher_context.read(record, features, self._teacher_context)

    def _with_context(self, found: Encoded, content: Content, context: str) -> Encoded:
        """Add the row as the teacher reads it to what was `found` for this `content`."""
        if not context or not (found.trained.any() or found.case):
            return found
        if self.packing and found.form == "text":
            raise RecordError(
                "packing joins texts into one row, so none can have a teacher_context. Set"
                " packing: false."
            )
        if content.messages:
            longer, context_length = self._chat_with_context(content, _checked(context))
            trained, trained_for_teacher = teacher_context.aligned(
                Example(found.tokens, found.trained), Example(longer.tokens, longer.trained)
            )
            notices = found.notices + longer.notices
            if trained.sum() < found.trained[1:].sum():
                notices += (_NOT_FOR_THE_TEACHER,)
            found = replace(found, trained=trained, notices=notices)
            example = Example(longer.tokens, trained_for_teacher)
        else:
            start = self.prompt(Content("text", teacher_context.as_paragraph(context)))
            self.check_vocabulary(as_tokens(start))
            context_length = len(start)
            example = teacher_context.after(start, Example(found.tokens, found.trained), self._bos)
        length = max(len(found.tokens), len(example.tokens))
        teacher_context.check_room(length, self._completion_length, self.limit)
        return replace(found, for_teacher=Row((example,), "", context_length=context_length))

    def _chat_with_context(self, content: Content, context: str) -> tuple[Encoded, int]:
        """Tokenize a chat or a prompt with the context, and count the tokens up to its end."""
        render = self._renderer(content)
        is_prompt = self.objective.rows == "prompts"
        chat, marked_text = teacher_context.placed(content.messages, context, render, is_prompt)
        content = replace(content, messages=chat)
        if is_prompt:
            tokens = as_tokens(self.prompt(content))
            self.check_vocabulary(tokens)
            found = Encoded(content.form, tokens, np.zeros(len(tokens), bool))
        else:
            found = self._whole(content)
        marked = self._as_prompt(self._tokenize(marked_text)[0])
        return found, shared_start(marked, found.tokens.tolist())

    def prompt(self, request: Content) -> list[int]:
        """Return the tokens that an answer follows: a text as it is, or a chat in its template."""
        if request.tokens is not None:
            return self._whole(request).tokens.tolist()
        if request.messages:
            return self.rendered_prompt(self.prompt_text(request), request.messages)
        return self._as_prompt(self.tokenizer.encode(_checked(request.text), verbose=False))

    def rendered_prompt(self, text: str, chat: Chat) -> list[int]:
        """Tokenize what the template has written for a chat, with the chat's images."""
        return self._as_prompt(self.images.tokenize(text, chat, self._tokenize)[0])

    def _as_prompt(self, tokens: list[int]) -> list[int]:
        return self._with_one_bos("", tokens, np.zeros(len(tokens), bool), {}).tokens.tolist()

    def prompt_text(self, request: Content) -> str:
        """Render a chat up to where its answer starts."""
        render = self._renderer(request)
        return render(render.accepted(request.messages)[0], prompt=True)

    def answer_of(self, request: Content, whole: Content) -> tuple[str, list[dict[str, Any]]]:
        """Return the text of the message that follows the `request`, and its tool calls."""
        answer = whole.messages[len(request.messages)]
        calls = [call["function"] for call in answer.get("tool_calls", ())]
        if not calls:
            return answer["content"], []
        # Only the template knows how they are written.
        written = self._whole(replace(whole, messages=[*request.messages, answer])).tokens.tolist()
        return self.answer_text(written[shared_start(self.prompt(request), written) :]), calls

    def answer_text(self, tokens: list[int]) -> str:
        """Decode the tokens up to the first stop."""
        for end in range(len(tokens)):
            if any(tokens[end : end + len(stop)] == stop for stop in self.stops):
                return self.tokenizer.decode(tokens[:end])
        return self.tokenizer.decode(tokens)

    def check_vocabulary(self, tokens: np.ndarray) -> None:
        """Refuse tokens that the model does not know."""
        self.images.check_known(tokens)
        highest = tokens[~is_image(tokens)].max(initial=0)
        if self._vocabulary and highest >= self._vocabulary:
            piece = self.tokenizer.decode([int(highest)])
            raise RecordError(
                f"token {highest} ({piece}) is beyond the model's vocabulary of {self._vocabulary}."
                " Remove it, or use the tokenizer that belongs to the model."
            )

    def _given_examples(self, given: Sequence[Example]) -> Encoded:
        """Check the examples that a program has tokenized itself."""
        if self.objective.rows == "prompts":
            raise RecordError('this objective takes prompts, such as {"prompt": "..."}.')
        if len(given) != self.objective.examples_in_a_row:
            wanted = (
                "a pair of examples, (chosen, rejected)" if self.objective.pairs else "one example"
            )
            raise RecordError(f"this objective takes {wanted} for each row.")
        sides = []
        for example in given:
            self.check_vocabulary(example.tokens)
            sides.append(
                Encoded("examples", example.tokens, example.weights, extras=example.extras)
            )
        rejected = sides[1] if len(sides) == 2 else None
        identity = identity_of_tokens([example.tokens for example in given])
        return replace(sides[0], rejected=rejected, identity=identity)

    def _pair(self, pair: Pair) -> Encoded:
        if pair.chosen.tokens is not None:
            return replace(self._whole(pair.chosen), rejected=self._whole(pair.rejected))
        chosen, rejected = self._answers(pair.prompt, [pair.chosen, pair.rejected])
        return replace(chosen, rejected=rejected, notices=chosen.notices + rejected.notices)

    def _labelled(self, exchange: Exchange, features: Features) -> Encoded:
        """Tokenize an answer that is labelled good or bad."""
        record = exchange.record
        if not exchange.whole:
            key = features.completion_feature
            if key in record.fields:
                raise RecordError(f"{key} should be text, not null. Fill it in, or remove the row.")
            raise RecordError(
                f"the row has the fields {record.names()}. kto needs an answer too. Add"
                " completion, or end the messages with the assistant's."
            )
        label = exchange.label(features)
        [found] = self._answers(exchange.prompt, [exchange.whole])
        is_trained = not is_left_out(record)
        return replace(
            found,
            trained=found.trained & is_trained,
            remarks=found.remarks | {"good" if label else "bad": 1},
            notices=record.final_notices(features) + found.notices,
            extras={"label": np.array(label)},
        )

    def _to_complete(self, exchange: Exchange, features: Features) -> Encoded:
        """Tokenize a prompt that the model is to complete. One without a `case` is skipped.

        Fields that are not read get no notice, since they are for the rewards.
        """
        request, record = exchange.prompt, exchange.record
        tokens = as_tokens(self.prompt(request))
        self.check_vocabulary(tokens)
        if len(tokens) >= self.limit:
            record.notices.append(_NO_ROOM)
        if is_left_out(record) or not 0 < len(tokens) < self.limit:
            return Encoded(request.form, tokens[:0], tokens[:0], notices=tuple(record.notices))
        if len(tokens) + self._completion_length > self.limit:
            record.notices.append(_LITTLE_ROOM)
        case = self._case(exchange, features)
        return Encoded(
            request.form,
            tokens,
            trained=np.zeros(len(tokens), bool),
            remarks=self._remarks(request),
            notices=tuple(record.notices),
            case=case,
        )

    def _case(self, exchange: Exchange, features: Features) -> str:
        """Write what the rewards get to know of a record, as the JSON of a `Case`."""
        request, record = exchange.prompt, exchange.record
        expected = exchange.expected()
        calls: list[dict[str, Any]] = []
        if exchange.whole and "tool_calls" in exchange.answer:
            expected, calls = self.answer_of(request, exchange.whole)

        def as_text(value: Any) -> str:
            kind = type(value).__name__
            record.notices.append(
                RowNotice(f"In {{rows}}, rewards get a value of type {kind} as text.")
            )
            return str(value)

        prompt = record.peek(features.prompt_feature)
        is_text = bool(prompt) and not holds_messages(prompt)
        case = {
            "prompt": request.messages or request.text,
            "expected": expected,
            "calls": calls,
            "columns": {
                key: value for key, value in record.written.items() if isinstance(key, str)
            },
            "is_text": is_text or not request.messages,
        }
        return json.dumps(case, default=as_text)

    def _answers(self, request: Content, wholes: Sequence[Content]) -> list[Encoded]:
        """Tokenize one or two `wholes`, and train only what follows the `request` in each.

        As in TRL, all answers start where the prompt's own tokens stop matching any of them.
        """
        prompt_length = len(request.messages)
        sides = [self._whole(whole, prompt_length) for whole in wholes]
        if self.objective.appends_eos and self._eos is not None:
            sides = [self._ending_in_eos(side) for side in sides]
        if request.messages:  # With its calls as the whole chat needs them.
            chat = self._renderer(wholes[0]).accepted(wholes[0].messages)[0]
            request = replace(request, messages=chat[:prompt_length])
        else:
            sides = [replace(side, trained=np.ones_like(side.trained)) for side in sides]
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

    def _ending_in_eos(self, side: Encoded) -> Encoded:
        """Add the end token if it is missing. It is trained if the token before it is."""
        if side.tokens[-1] == self._eos:
            return side
        tokens = as_tokens([*side.tokens, self._eos])
        return replace(side, tokens=tokens, trained=np.append(side.trained, side.trained[-1]))

    def _remarks(self, request: Content) -> dict[str, int]:
        return {} if request.messages else {"no_request": int(not request.text.strip())}

    def _whole(self, content: Content, prompt_length: int = 0) -> Encoded:
        """Tokenize a content of any form. A side of a pair has a `prompt_length`, in messages."""
        if content.tokens is not None and content.trained is not None:
            found = Encoded(content.form, content.tokens, content.trained)
        elif content.messages:
            found = self._chat(content, prompt_length)
        else:
            found = self._plain(content)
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
        chat = content.messages
        train_on = "pair" if prompt_length else self._train_on
        _checked("".join(message["content"] for message in chat))
        found = render_chat(self._renderer(content), chat, train_on, prompt_length, self.memo)
        text = _checked(found.text)
        tokens, token_at, image_places = self.images.tokenize(text, chat, self._tokenize)
        if found.ends_open and self._eos is not None and tokens[-1:] != [self._eos]:
            tokens.append(self._eos)

        answers = [message for message in chat if message["role"] == "assistant"]
        trained = np.zeros(len(tokens), bool)
        if prompt_length or not answers or not all(map(is_empty_answer, answers)):
            for ranges, is_trained in ((found.trained, True), (found.masked, False)):
                for start, end in ranges:
                    last = len(tokens) if end == len(text) else token_at(end, True)
                    trained[token_at(start, False) : last] = is_trained
                    if last > self.limit:
                        break  # The row ends here.
        trained[image_places] = False

        requests = [message["content"] for message in chat if message["role"] == "user"]
        remarks = {
            "answers": len(answers),
            "no_request": int(any(not request.strip() for request in requests)),
            "answers_masked": max(0, len(answers) - 1) if train_on == "last" else 0,
        }
        encoded = self._with_one_bos(content.form, tokens, trained, remarks)
        return replace(encoded, notices=found.notices + self.images.chat_notices(chat))

    def _tokenize(self, text: str) -> tuple[list[int], TokenAt]:
        """Tokenize a rendered chat, and return a way to find a character's token too."""
        inner = self.tokenizer._tokenizer
        options = {"add_special_tokens": False, "verbose": False}
        if not getattr(inner, "is_fast", False):
            tokens = inner.encode(text, **options)

            def token_after_prefix(place: int, round_up: bool) -> int:
                return shared_start(inner.encode(text[:place], **options), tokens)

            return tokens, token_after_prefix

        found = inner(text, return_offsets_mapping=True, **options)
        ends = [end for _, end in found["offset_mapping"]]

        def token_at(place: int, round_up: bool) -> int:
            if round_up:
                covering = bisect.bisect_left(ends, place)
                if covering < len(ends):
                    place = ends[covering]
            return bisect.bisect_right(ends, place)

        return found["input_ids"], token_at

    def _with_one_bos(
        self, form: str, tokens: list[int], trained: np.ndarray, remarks: dict[str, int]
    ) -> Encoded:
        """Make the tokens start with one untrained BOS, if the tokenizer adds one to a text."""
        while len(tokens) > 2 and tokens[0] == tokens[1] == self._bos:
            tokens, trained = tokens[1:], trained[1:]
        if self.format.adds_bos and tokens[:1] != [self._bos]:
            tokens, trained = [self._bos, *tokens], np.append(False, trained)
        if self.format.adds_bos:
            trained[0] = False  # Also where packing puts it in the middle of a row.
        return Encoded(form, as_tokens(tokens), trained, remarks)


def _label(content: Content) -> str:
    """Return the answer of a classifier's row. It is empty if the row is left out."""
    if content.tokens is not None and not len(content.tokens):
        return ""
    if content.answer is None:
        raise RecordError(
            "classes is set, but this row has no answer that could be its label. Name the column of"
            " the texts in prompt_feature, and that of the labels in completion_feature."
        )
    return content.answer


def _checked(text: str) -> str:
    """Return the text, unless it is too long or cannot be tokenized."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise RecordError(f"a row may hold {MAX_ROW_CHARACTERS:,} characters. Split it.")
    try:
        text.encode()
    except UnicodeError:
        raise RecordError("a text holds half of a \\u surrogate pair. Remove it.") from None
    return text
