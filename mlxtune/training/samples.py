"""`sample_prompts`: answer a few prompts as a run goes, so that one can read what it learns."""

import logging
from collections.abc import Callable, Sequence

from mlxtune import events
from mlxtune.config import EvaluationSettings
from mlxtune.data.cases import Case, cases_at
from mlxtune.data.given import BatchReader
from mlxtune.data.splits import Splits
from mlxtune.errors import InputError, OutOfMemoryError
from mlxtune.generation.sampler import Sample

log = logging.getLogger(__name__)


def sample_cases(settings: EvaluationSettings, data: Splits, reader: BatchReader) -> list[Case]:
    """A text is the user's message if the run trains on chats, and is otherwise continued."""
    if not (wanted := settings.sample_prompts):
        return []
    if isinstance(wanted, int):
        if not data.valid:
            raise InputError(
                f"sample_prompts: {wanted} takes prompts from the validation set, and there is"
                " none. Set valid_fraction, or give a list of prompts."
            )
        return cases_at(data.valid.drawn[:wanted])
    prompts = [
        [{"role": "user", "content": prompt}]
        if isinstance(prompt, str) and data.are_chats
        else prompt
        for prompt in wanted
    ]
    tokens = reader.prompts(prompts, "sample_prompts")
    return [Case("", *pair) for pair in zip(prompts, tokens, strict=True)]


def answered(
    cases: Sequence[Case], done: int, generate: Callable[[list[list[int]]], list[Sample]]
) -> list[events.SampleAnswer]:
    """Samples are not worth a run, so if they do not fit there are none."""
    try:
        samples = generate([case.tokens for case in cases])
    except OutOfMemoryError as error:
        log.warning("sample_prompts are not answered at iteration %d. %s", done, error)
        return []
    return [
        events.SampleAnswer(done, number, case.shown, sample.text, case.expected)
        for number, (case, sample) in enumerate(zip(cases, samples, strict=True), 1)
    ]
