"""How a run turns a request into the text that its model sees, and where an answer ends."""

import re
from functools import cached_property
from typing import Any

from mlxtune.config import Config
from mlxtune.config.record import FormatRecord
from mlxtune.data.encode import reasoning
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.messages import turn
from mlxtune.data.encode.template import Renderer, Template, own_template, read_template
from mlxtune.errors import InputError
from mlxtune.model.source import ModelSource

_CHATML_END = "<|im_end|>"
_REQUEST = "~request~"
_TAG = re.compile(r"<[^<>\s]{1,60}>|\[[A-Z/_]{1,40}\]")


class PromptFormat:
    """A chat template with its variables, the system prompt and the stop tokens.

    Training, every command and every export take them from here. `source` is the template's Jinja
    text if it is not the model's own. Without a template, a prompt is a string that is continued.
    """

    def __init__(self, config: Config, model: ModelSource, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._model_name = model.name
        self._stored = config.run_record.prompt_format
        self.is_turned_off = config.chat_template == "none"
        self.system_prompt = config.system_prompt
        self.variables = config.chat_template_kwargs
        self.answers_are_labels = config.is_classifier
        if self.is_turned_off and (self.system_prompt or self.variables):
            key = "system_prompt" if self.system_prompt else "chat_template_kwargs"
            raise InputError(
                f"{key} needs a chat template, and chat_template is none. Set one of them to null."
            )
        self.source = None if self.is_turned_off else self._other_template(config.chat_template)
        self.has_template = not self.is_turned_off and bool(
            self.source or tokenizer.has_chat_template
        )
        takes_images = bool(model.image_registry)
        self.template = Template(tokenizer, self.source, takes_images, self._stored.stop_tokens)
        self.adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]

    @property
    def key(self) -> list[Any]:
        """All of it that decides a row's tokens, apart from the tokenizer's files."""
        return [
            self.source,
            self.has_template,
            self.system_prompt,
            repr(self.variables),
            self.template.stop_tokens,
            self.strings_by_objective,
        ]

    @property
    def strings_by_objective(self) -> bool:
        """Whether the objective decides if strings get the template, as in a run of format 1."""
        return self._stored.strings_by_objective

    def record(self) -> FormatRecord:
        """Return what a run stores, beside its settings, to prompt in the same way again."""
        template = (self.source or own_template(self.tokenizer)) if self.has_template else None
        return FormatRecord(
            template=template,
            stop_tokens=self.template.stop_tokens,
            strings_by_objective=self.strings_by_objective,
        )

    def renderer(self, tools: Any = None, variables: dict[str, Any] | None = None) -> Renderer:
        """Return the template for one row, whose own `variables` win over the config's."""
        if self.is_turned_off:
            raise RecordError(
                "this row is a chat, but chat_template is none. Give the prompt and its answer as"
                " strings, or leave chat_template out."
            )
        if not self.has_template:
            raise RecordError(
                f"this row is a chat, but {self._model_name} has no chat template. Set"
                " chat_template to chatml or to a Jinja file, or use an instruct model."
            )
        variables = self.variables | (variables or {})
        self.template.check_variables(variables)
        return Renderer(self.template, tools, variables)

    def is_in_template(self, prompt: str) -> bool:
        """Tell whether a string has the template's markers, and does not just mention one."""
        opening, header = self._markers
        text = prompt.lstrip().removeprefix(self.tokenizer.bos_token or "").strip()
        starts_alike = bool(opening) and text.startswith(opening)
        if _TAG.search(header):
            return header in text or (starts_alike and bool(_TAG.match(opening)))
        return bool(header) and starts_alike and header in text  # As in "User: ... Assistant:".

    @cached_property
    def stops(self) -> list[list[int]]:
        """The runs of tokens that end an answer: the model's end tokens, and the template's marker.

        A base model that is trained under a template learns to stop at that marker.
        """
        stops = [[token] for token in self.template.stop_ids]
        marker = self.template.end_marker(self.variables) if self.has_template else None
        if marker and self._tokens(marker) not in stops:
            stops.append(self._tokens(marker))
        return stops

    @property
    def marker_of_several_tokens(self) -> str | None:
        """The template's end marker if it is no single token, as other programs need it to be."""
        return next((self.tokenizer.decode(stop) for stop in self.stops if len(stop) > 1), None)

    @cached_property
    def _markers(self) -> tuple[str, str]:
        """What the template's text starts with, and what it writes to ask for an answer."""
        render = Renderer(self.template, None, self.variables)
        asked = [turn("user", _REQUEST)]
        before, _, after = (render.attempt(asked, prompt=True) or "").partition(_REQUEST)
        closing = (render.attempt(asked) or "").partition(_REQUEST)[2]
        header = re.split(reasoning.TAGS, after.removeprefix(closing))[0].strip() or after.strip()
        before = before.lstrip().removeprefix(self.tokenizer.bos_token or "").strip()
        opening = _TAG.match(before) or re.match(r"\S*", before)
        return (opening[0] if opening else ""), header

    def _other_template(self, name: str | None) -> str | None:
        """Return the Jinja text that replaces the model's own template, if any does."""
        if source := self._stored.template:
            return None if not name and source == own_template(self.tokenizer) else source
        if not name:
            return None
        source = read_template(name)
        if name == "chatml" and self.tokenizer.eos_token and len(self._tokens(_CHATML_END)) > 1:
            # Other programs stop only at a single token, and this tokenizer has none for the tag.
            return source.replace(f'"{_CHATML_END}\\n"', 'eos_token ~ "\\n"')
        return source

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
