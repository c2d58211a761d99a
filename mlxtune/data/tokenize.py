"""Turn one record into tokens and weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mlxtune.config import Config
from mlxtune.errors import InputError, first_line


class RecordError(Exception):
    """What is wrong with a record and how to mend it. The caller knows where it is."""


class Encoder:
    """Reads `text`, `prompt` with `completion`, and `messages` with `tools`, as mlx-lm does."""

    def __init__(self, tokenizer: Any, config: Config) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.template = read_template(config.chat_template) if config.chat_template else None

    def __call__(self, record: Any) -> tuple[np.ndarray, np.ndarray]:
        config = self.config
        if not isinstance(record, Mapping):
            raise RecordError('a row should be an object, such as {"text": "..."}.')
        if config.prompt_feature in record and config.completion_feature in record:
            messages = [
                {"role": "user", "content": _text(record, config.prompt_feature)},
                {"role": "assistant", "content": _text(record, config.completion_feature)},
            ]
            tokens, start = self._chat(messages, record.get("tools"))
        elif config.chat_feature in record:
            tokens, start = self._chat(_messages(record, config.chat_feature), record.get("tools"))
        elif config.text_feature in record:
            tokens, start = self._plain(_text(record, config.text_feature)), 0
        else:
            raise RecordError(
                f"the row has the fields {', '.join(map(str, record)) or '(none)'}. It needs"
                f" {config.text_feature}, or {config.prompt_feature} and"
                f" {config.completion_feature}, or {config.chat_feature}."
            )
        return np.array(tokens, np.int32), (np.arange(len(tokens)) >= start).astype(np.float32)

    def _plain(self, text: str) -> list[int]:
        if self.config.mask_prompt:
            raise RecordError("plain text has no prompt to mask. Turn mask_prompt off.")
        tokens, end = self.tokenizer.encode(text, verbose=False), self.tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _chat(self, messages: list[Any], tools: Any) -> tuple[list[int], int]:
        tokens = self._render(messages, tools, False)
        if not self.config.mask_prompt or len(messages) == 1:
            return tokens, 0
        prompt = self._render(messages[:-1], tools, messages[-1]["role"] == "assistant")
        differences = (i for i, (a, b) in enumerate(zip(tokens, prompt, strict=False)) if a != b)
        return tokens, next(differences, len(prompt))

    def _render(self, messages: list[Any], tools: Any, open_answer: bool) -> list[int]:
        if not self.template and not self.tokenizer.has_chat_template:
            raise RecordError(
                f"this row is a chat, but {self.config.model} has no chat template. Set"
                " chat_template to chatml or to a Jinja file, or use an instruct model."
            )
        options = {"chat_template": self.template} if self.template else {}
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=open_answer, tokenize=False, **options
            )
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(
                f"the chat template rejects this row: {first_line(error)}. Change the row to suit."
            ) from None


def read_template(name: str) -> str:
    path = Path(__file__).with_name("chatml.jinja") if name == "chatml" else Path(name)
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"chat_template: {first_line(error)}. Name a UTF-8 Jinja file, or chatml."
        ) from None
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        _compile_jinja_template(template)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.message} Correct the template.") from None
    return template


def _text(record: Mapping[str, Any], key: str) -> str:
    value = record[key]
    if not isinstance(value, str):
        raise RecordError(f"{key} should be text in quotes, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeError:
        raise RecordError(f"{key} holds half of a \\u surrogate pair. Remove it.") from None
    return value


def _messages(record: Mapping[str, Any], key: str) -> list[Any]:
    messages = record[key]
    if not isinstance(messages, list) or not messages:
        raise RecordError(f"{key} should be a list of at least one message.")
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (message.get("content") is not None or message.get("tool_calls"))
        ):
            raise RecordError(f"message {number} needs a role, and content or tool_calls.")
    return messages
