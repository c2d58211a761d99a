"""Answer rows in batches. A row that cannot be answered gets a note, and stops nothing."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.row_prompts import Prompt, RowPrompts, column_of_bare_text
from mlxtune.errors import InputError, OutOfMemoryError, WatchdogError
from mlxtune.generation.sample import Sample
from mlxtune.generation.sampler import Sampling
from mlxtune.prediction.answers import Answer
from mlxtune.prediction.classifier import Classifier
from mlxtune.session.session import Session

WINDOW_ROWS = 512  # So many are sorted by length, which leaves a batch little to pad.
BATCH_ROWS = 64
_BATCH_TOKENS = 2**16  # Long rows go in smaller batches, so that a stop loses little.


class InputRow(NamedTuple):
    """A row with its `number`, counted from 0, and the name that messages give it."""

    number: int
    origin: str
    fields: Mapping[Any, Any]

    @classmethod
    def of(cls, number: int, origin: str, entry: Any, features: Features) -> "InputRow":
        """Make a row of a record. A bare text or list of messages becomes its only column."""
        if entry is None or isinstance(entry, str):
            entry = {column_of_bare_text(features): entry}
        elif isinstance(entry, list) and all(isinstance(each, Mapping) for each in entry):
            entry = {features.chat_feature: entry}
        if not isinstance(entry, Mapping):
            raise InputError(f'{origin}: a row should be an object, such as {{"prompt": "..."}}.')
        return cls(number, origin, entry)


def check_some_prompt(rows: Iterable[InputRow], prompts: RowPrompts) -> None:
    """Refuse rows of which none can be answered, as when the prompt's column has another name."""
    problem = None
    for row in rows:
        try:
            prompts.read(row.fields, row.origin)
        except RecordError as error:
            problem = problem or f"{row.origin}: {error}"
        else:
            return
    if problem:
        raise InputError(f"No row has a prompt that can be answered. {problem}")


class Predictor:
    """Writes each row's most likely answer, or for a classifier chooses its most likely label."""

    def __init__(self, session: Session, prompts: RowPrompts, max_tokens: int) -> None:
        self._session = session
        self._prompts = prompts
        self._greedy = Sampling(
            max_tokens, temperature=0, top_p=1, top_k=0, seed=0, with_logprobs=False
        )
        classes = session.config.classes
        self._classifier = Classifier(session, classes) if classes else None

    def batches(self, rows: Iterable[InputRow]) -> Iterator[dict[int, Answer]]:
        """Yield answers by their rows' numbers. They are out of order only within a window.

        A window is a fixed range of numbers. So if the rows of the first batches are left out,
        the others come in the same batches as before, and are rounded alike.
        """
        for _, window in itertools.groupby(rows, lambda row: row.number // WINDOW_ROWS):
            prompts = {}
            unanswered = {}
            for row in window:
                try:
                    prompts[row.number] = self._prompts.read(row.fields, row.origin)
                except RecordError as error:
                    unanswered[row.number] = Answer(note=_sentence(str(error)))
            if unanswered:
                yield unanswered
            for numbers in _by_length(prompts):
                answers = self._answer_what_fits([prompts[number] for number in numbers])
                yield dict(zip(numbers, answers, strict=True))

    def _answer_what_fits(self, prompts: list[Prompt]) -> list[Answer]:
        """Answer a batch. A prompt that is too long for the memory budget gets a note."""
        try:
            return self._answer(prompts)
        except WatchdogError:
            raise
        except OutOfMemoryError as error:
            problem = str(error)
        if len(prompts) > 1:
            half = len(prompts) // 2
            return self._answer_what_fits(prompts[:half]) + self._answer_what_fits(prompts[half:])
        self._answer([Prompt(prompts[0].tokens[-1:])])  # If this fails, the row is not to blame.
        return [Answer(note=problem)]

    def _answer(self, prompts: list[Prompt]) -> list[Answer]:
        tokens = [prompt.tokens for prompt in prompts]
        if self._classifier:
            choices = self._classifier.choose(tokens)
            return [Answer(choice.label, choice.probability) for choice in choices]
        samples = self._session.sample(tokens, self._greedy)
        return [self._read(*pair) for pair in zip(samples, prompts, strict=True)]

    def _read(self, sample: Sample, prompt: Prompt) -> Answer:
        """Split what the model wrote into its content, its reasoning and its tool calls."""
        reply = sample.reply(prompt.tools)
        note = None
        if sample.finish_reason == "length":
            what = "The thought" if reply.is_thinking else "The answer"
            if len(sample.tokens) >= self._session.data.encoder.limit:
                note = f"{what} was cut off, because it fills the model's context."
            else:
                note = f"{what} was cut off at max_tokens, which is {self._greedy.max_tokens:,}."
        elif reply.is_thinking:
            note = "The model stopped before it ended its thought."
        return Answer(
            prediction=None if reply.is_thinking else sample.plain(reply.content),
            reasoning=sample.plain(reply.reasoning) or None,
            tool_calls=[vars(call) for call in reply.calls] or None,
            note=note,
        )


def _by_length(prompts: Mapping[int, Prompt]) -> Iterator[list[int]]:
    """Divide the prompts' numbers into batches, from the shortest prompts to the longest."""
    batch: list[int] = []
    for number in sorted(prompts, key=lambda number: len(prompts[number].tokens)):
        padded_tokens = (len(batch) + 1) * len(prompts[number].tokens)
        if batch and (len(batch) == BATCH_ROWS or padded_tokens > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


def _sentence(reason: str) -> str:
    """Make a sentence of a reason that was worded to follow a row's name."""
    first_word = reason.partition(" ")[0]
    return reason[:1].upper() + reason[1:] if first_word in ("the", "there", "this") else reason
