"""`mlxtune chat`: talk to a run's result, under the chat template that it was trained with."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mlxtune.config import Config
from mlxtune.data.columns import with_strings_as_trained
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.given import BatchReader
from mlxtune.data.splits import without_rows
from mlxtune.errors import InputError, OutOfMemoryError
from mlxtune.model.files import ModelFiles
from mlxtune.model.sampling import Sampling
from mlxtune.output.terminal import only_new_warnings
from mlxtune.text import printable
from mlxtune.training.tuned import OF_A_TEST, Tuned, base_of, loaded, settings_of

log = logging.getLogger(__name__)

_RESET, _QUIT = "/reset", "/quit"


def chat(arguments: argparse.Namespace, given: Config) -> None:
    sampling = Sampling(arguments.max_tokens, arguments.temp, arguments.nucleus, 0, given.seed)
    with only_new_warnings(but=OF_A_TEST):
        config = settings_of(arguments.run, given, cache_frozen=False)
        if "chat_template" not in given.model_fields_set:
            config = with_strings_as_trained(config)
        config = config.model_copy(update={"vision": True}) if arguments.images else config
        files = ModelFiles.of(config)
        config = config.model_copy(update={"max_seq_length": files.context, "objective": "sft"})
        config = base_of(config) if arguments.base else config
        data = without_rows(config, files)
        try:
            images = data.encoder.images.tags(arguments.images)
        except RecordError as error:
            raise InputError(f"--image: {error}") from None
        with loaded(config, files, data) as model:
            conversation = _Conversation(model, config, sampling, images)
            if arguments.prompt is None:
                conversation.hold()
            else:
                conversation.answer(arguments.prompt)


class _Conversation:
    """A model without a chat template continues each prompt, and remembers nothing.

    `images` are the tags that open each conversation.
    """

    def __init__(self, model: Tuned, config: Config, sampling: Sampling, images: str) -> None:
        self._images = images
        self._model, self._sampling, self._encoder = model, sampling, model.data.encoder
        self._reader = BatchReader(self._encoder, config.features)
        self._messages: list[dict[str, str]] = []
        self._shown = ""

    def hold(self) -> None:
        for line in _lines():
            if line.strip() == _QUIT:
                return
            if line.strip() == _RESET:
                self._messages.clear()
            elif line.strip():
                try:
                    self.answer(line)
                except (InputError, OutOfMemoryError) as error:
                    reason = str(error).removeprefix("prompts[0]: ")
                    log.warning("There is no answer: %s %s clears the history.", reason, _RESET)

    def answer(self, prompt: str) -> None:
        prompt = prompt if self._messages else self._images + prompt
        messages = [*self._messages, {"role": "user", "content": prompt}]
        tokens = self._reader.prompts(
            [messages if self._encoder.format.has_template or self._images else prompt]
        )
        self._shown, self._sampling = "", replace(self._sampling, seed=self._sampling.seed + 1)
        [sample] = self._model.answers(tokens, self._sampling, self._stream)
        self._show(sample.text + "\n")
        if sample.finish_reason == "length":
            log.warning("The answer was cut off. --max-tokens allows a longer one.")
        self._messages = [*messages, {"role": "assistant", "content": sample.text}]

    def _stream(self, answers: list[list[int]]) -> None:
        """The last tokens may be the start of a stop, or half a character, so those wait."""
        waiting = max(map(len, self._encoder.stops), default=1)
        self._show(self._encoder.tokenizer.decode(answers[0][:-waiting]).rstrip("\ufffd"))

    def _show(self, text: str) -> None:
        print(printable(text[len(self._shown) :]), end="", flush=True)
        self._shown = max(text, self._shown, key=len)


def _lines() -> Iterator[str]:
    if is_typed := bool(sys.stdin and sys.stdin.isatty()):
        with suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing and a history.
        print(f"{_RESET} starts a new conversation. {_QUIT} or Ctrl-D ends.", file=sys.stderr)
    try:
        while sys.stdin:
            yield input(">> " * is_typed)
    except UnicodeError:
        raise InputError("Standard input is not UTF-8 text. Save it as UTF-8.") from None
    except EOFError:
        return
