"""Turn one record into tokens, and say which of them are trained."""

import bisect
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from mlxtune.config import DataSettings, Features
from mlxtune.data.encode.chats import render_chat
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Content, read_content
from mlxtune.data.encode.pairs import Pair, read_pair
from mlxtune.data.encode.template import Renderer, Template, read_template, shared_start
from mlxtune.data.read.text import MAX_ROW_CHARACTERS
from mlxtune.model.source import ModelSource
from mlxtune.objectives import Objective
from mlxtune.rows import Example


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


class Encoder:
    """Tokenizes records for one model and one objective."""

    def __init__(self, config: DataSettings, model: ModelSource, objective: Objective) -> None:
        self.limit = model.max_tokens(config.max_seq_length)
        self.packing = config.packing
        self.template_source = read_template(config.chat_template) if config.chat_template else None
        self.tokenizer = tokenizer = model.tokenizer()
        self._template = Template(tokenizer, self.template_source)
        self._memo: dict[Any, Any] = {}
        self.has_template = bool(self.template_source or tokenizer.has_chat_template)
        self._model, self._train_on = model, config.trained_turns
        self.objective, self.system_prompt = objective, config.system_prompt
        self._template_kwargs = config.chat_template_kwargs
        if objective.pairs:
            self._train_on = "all"  # A pair has an answer of its own.
        self.prefers_chats = self._train_on != "all"
        self._vocabulary = model.setting("vocab_size")
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.adds_bos = tokenizer.encode("a")[:1] == [self._bos]

    @cached_property
    def key(self) -> str:
        """All that decides the rows, apart from the records."""
        libraries = [version(name) for name in ("mlxtune", "mlx-lm", "transformers")]
        settings = [self.limit, self.packing, self._train_on, self.template_source, libraries]
        settings += [self.system_prompt, repr(self._template_kwargs)]
        settings += [self.objective.pairs, self.objective.scores_prompt, self.objective.appends_eos]
        text = json.dumps([*settings, self._model.tokenizer_fingerprint()])
        return hashlib.sha256(text.encode()).hexdigest()

    def __call__(self, record: Any, features: Features) -> Encoded:
        given = record if isinstance(record, tuple | list) else [record]
        if given and all(isinstance(each, Example) for each in given):
            return self._examples(given)
        if self.objective.pairs:
            pair = read_pair(record, features, self.system_prompt)
            found, content = self._pair(pair), pair.chosen
        else:
            content = read_content(record, features, self.prefers_chats, self.system_prompt)
            found = self._whole(content)
        return replace(found, notices=content.notices + found.notices)

    def prompt(self, request: Content) -> list[int]:
        """The tokens that an answer follows: a text as it is, or a chat under its template."""
        if request.tokens is not None:
            return self._whole(request).tokens.tolist()
        if request.messages:
            tokens = self._encode(self.prompt_text(request))[0]
        else:
            tokens = self.tokenizer.encode(_checked(request.text), verbose=False)
        return self._with_one_bos("", tokens, np.zeros(len(tokens), bool), {}).tokens.tolist()

    def prompt_text(self, request: Content) -> str:
        render = self._renderer(request)
        return render(render.accepted(request.messages)[0], prompt=True)

    def tokens_of(self, content: Content) -> list[int]:
        return self._whole(content).tokens.tolist()

    @cached_property
    def stops(self) -> list[list[int]]:
        """The runs of tokens that end an answer: the model's end tokens, and the template's marker.

        A base model that is trained under a template learns to stop at that marker.
        """
        stops = [[token] for token in self.tokenizer.eos_token_ids if token is not None]
        marker = self._template.end_marker(self._template_kwargs) if self.has_template else None
        tokens = self._encode(marker)[0] if marker else []
        return stops + [tokens] * bool(tokens and tokens not in stops)

    def answer_text(self, tokens: list[int]) -> str:
        """The text up to the first stop."""
        ends = (n for n in range(len(tokens)) for s in self.stops if tokens[n : n + len(s)] == s)
        return self.tokenizer.decode(tokens[: next(ends, None)])

    def check_vocabulary(self, tokens: np.ndarray) -> None:
        if self._vocabulary and (highest := tokens.max(initial=0)) >= self._vocabulary:
            piece = self.tokenizer.decode([int(highest)])
            raise RecordError(
                f"token {highest} ({piece}) is beyond the model's vocabulary of {self._vocabulary}."
                " Remove it, or use the tokenizer that belongs to the model."
            )

    def _examples(self, given: Sequence[Example]) -> Encoded:
        if len(given) != 1 + self.objective.pairs:
            wanted = "a pair of examples, (chosen, rejected)" * self.objective.pairs
            raise RecordError(f"this objective takes {wanted or 'one example'} for each row.")
        contents = (Content("examples", tokens=e.tokens, trained=e.weights) for e in given)
        first, *second = (
            replace(self._whole(content), extras=example.extras)
            for content, example in zip(contents, given, strict=True)
        )
        return replace(first, rejected=next(iter(second), None))

    def _pair(self, pair: Pair) -> Encoded:
        """As in TRL, both answers start where the prompt's own tokens stop matching either side."""
        prompt_length = len(pair.prompt.messages)
        sides = [self._whole(side, prompt_length) for side in (pair.chosen, pair.rejected)]
        if pair.chosen.tokens is not None:
            return replace(sides[0], rejected=sides[1])
        if self.objective.appends_eos and self._eos is not None:
            ends = ([] if side.tokens[-1] == self._eos else [self._eos] for side in sides)
            sides = [
                replace(
                    s,
                    tokens=np.append(s.tokens, end).astype(np.int32),
                    trained=np.append(s.trained, s.trained[-1:].repeat(len(end))),
                )
                for s, end in zip(sides, ends, strict=True)
            ]
        if (request := pair.prompt).messages:  # With its calls as the whole chat needs them.
            chat = self._renderer(pair.chosen).accepted(pair.chosen.messages)[0]
            request = replace(request, messages=chat[:prompt_length])
        prompt = self.prompt(request)
        start = min(shared_start(prompt, side.tokens.tolist()) for side in sides)
        if not request.messages:
            sides = [replace(s, trained=np.ones_like(s.trained)) for s in sides]
        chosen, rejected = (
            replace(s, trained=s.trained & (np.arange(len(s.tokens)) >= start)) for s in sides
        )
        remarks = chosen.remarks
        if not request.messages:
            unused, empty = int(self.has_template), int(not request.text.strip())
            remarks = remarks | {"template_unused": unused, "no_request": empty}
        notices = chosen.notices + rejected.notices
        return Encoded(request.form, chosen.tokens, chosen.trained, remarks, rejected, notices)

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
        has_ended = content.text.rstrip().endswith(self._template.stop_tokens)
        if self._eos is not None and tokens[-1:] != [self._eos] and not has_ended:
            tokens.append(self._eos)
        remarks = {"text_unmasked": int(self._train_on != "all")}
        trained = np.full(len(tokens), bool(content.text.strip()))
        return self._with_one_bos("text", tokens, trained, remarks)

    def _renderer(self, content: Content) -> Renderer:
        if not self.has_template:
            raise RecordError(
                f"this row is a chat, but {self._model.name} has no chat template. Set"
                " chat_template to chatml or to a Jinja file, or use an instruct model."
            )
        variables = (self._template_kwargs or {}) | content.template_kwargs
        self._template.check_variables(variables)
        return Renderer(self._template, content.tools, variables)

    def _chat(self, content: Content, prompt_length: int) -> Encoded:
        chat, train_on = content.messages, "pair" if prompt_length else self._train_on
        _checked("".join(message["content"] for message in chat))
        found = render_chat(self._renderer(content), chat, train_on, prompt_length, self._memo)
        tokens, token_at = self._encode(_checked(found.text))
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

        remarks = {
            "answers": len(answers),
            "no_request": int(any(m["role"] == "user" and not m["content"].strip() for m in chat)),
            "answers_masked": max(0, len(answers) - 1) * (train_on == "last"),
            "no_stop": int(found.has_other_marker),
        }
        encoded = self._with_one_bos(content.form, tokens, trained, remarks)
        return replace(encoded, notices=found.notices)

    def _encode(self, text: str) -> tuple[list[int], Callable[[int, bool], int]]:
        """The tokens, and a map from a place in the text to one in them, rounding down or up."""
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
        if self.adds_bos and tokens[:1] != [self._bos]:
            tokens, trained = [self._bos, *tokens], np.append(False, trained)
        if self.adds_bos:
            trained[0] = False  # Also where packing puts it in the middle of a row.
        return Encoded(form, np.array(tokens, np.int32), trained, remarks)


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
