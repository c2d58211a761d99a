"""`sample_prompts`: answer a few prompts as a run goes, so that one can read what it learns."""

from collections.abc import Callable, Sequence
from typing import Any

from mlxtune import events, notices
from mlxtune.agents.episode import Episode
from mlxtune.config import EvaluationSettings
from mlxtune.data.batch_reader import BatchReader
from mlxtune.data.cases import Case, cases_at
from mlxtune.data.splits import Splits
from mlxtune.errors import InputError, OutOfMemoryError


def sample_cases(settings: EvaluationSettings, data: Splits, reader: BatchReader) -> list[Case]:
    """Return the prompts that `sample_prompts` gives, or takes from the validation set.

    A text is the user's message if the run trains on chats, and is otherwise continued.
    """
    wanted = settings.sample_prompts
    if not wanted:
        return []
    if isinstance(wanted, int):
        if not data.valid:
            raise InputError(
                f"sample_prompts: {wanted} takes prompts from the validation set, and there is"
                " none. Set valid_fraction, or give a list of prompts."
            )
        return cases_at(data.valid.drawn[:wanted])
    prompts = [_as_message(prompt) if data.are_chats else prompt for prompt in wanted]
    encoded = reader.prompts(prompts, "sample_prompts")
    return [Case("", prompt, tokens) for prompt, tokens in zip(prompts, encoded, strict=True)]


def _as_message(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt


def answer_cases(
    cases: Sequence[Case], done: int, generate: Callable[[Sequence[Case]], list[Episode]]
) -> list[events.SampleAnswer]:
    """Answer each case. If the answers do not fit in memory, warn and let the run go on."""
    try:
        episodes = generate(cases)
    except OutOfMemoryError as error:
        notices.warn(
            "samples-do-not-fit", f"sample_prompts are not answered at iteration {done}. {error}"
        )
        return []
    return [
        events.SampleAnswer(done, number, each.case.shown, each.text, each.case.expected)
        for number, each in enumerate(episodes, 1)
    ]
