"""What one model makes of the rows: its losses, its answers, and their grades."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlxtune.commands.eval.uncertainty import Column
from mlxtune.config import Config
from mlxtune.data.cases import Case, cases_at
from mlxtune.data.splits import Splits
from mlxtune.errors import InputError
from mlxtune.generation.replies import Reply
from mlxtune.generation.sampler import Sample, Sampling
from mlxtune.graders import Grader
from mlxtune.graders.builtin import BUILT_IN
from mlxtune.model.files import ModelFiles
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.session.inference import inference_session
from mlxtune.text import count
from mlxtune.training.scoring import RowLosses, row_losses

log = logging.getLogger(__name__)

SHOWN_ROWS = 5
_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class Candidate:
    """A model to be measured, with the rows as its own tokenizer and chat template encode them."""

    name: str
    config: Config
    files: ModelFiles
    data: Splits


@dataclass(frozen=True)
class Measured:
    """`columns` has the loss, the objective's other figures, and each grader's scores."""

    candidate: Candidate
    losses: RowLosses
    columns: dict[str, Column]
    cases: list[Case]
    samples: list[Sample]


def measure(candidate: Candidate, graders: Sequence[Grader], max_tokens: int) -> Measured:
    """Without graders, it answers only the few rows that are shown."""
    name, data, greedy = candidate.name, candidate.data, Sampling(max_tokens, 0, 1, 0, 0)
    cases = cases_at(data.test.drawn[: None if graders else SHOWN_ROWS])
    _check_some_apply(graders, cases)
    samples, scores = list[Sample](), [list[float | None]() for _ in graders]
    with inference_session(candidate.config, candidate.files, data) as session:
        losses = (
            None if candidate.config.method.has_rewards else row_losses(session, f"Scoring {name}")
        )
        with ProgressBar(f"Answering with {name}", "rows", len(cases)) as bar:
            for start in range(0, len(cases), _PROMPTS_AT_ONCE):
                some = cases[start : start + _PROMPTS_AT_ONCE]
                samples += session.sample([case.tokens for case in some], greedy)
                for grader, own in zip(graders, scores, strict=True):
                    own += grader.score(some, samples[start:])
                bar.update(len(samples))
    if graders:
        _tell_of_unfinished(name, samples, max_tokens)
    if not losses:  # Prompts have no loss of their own, so it is minus the sum of their scores.
        totals = 0 - np.nansum(np.array(scores, float), axis=0)
        losses = RowLosses([case.origin for case in cases], {"loss": totals}, np.ones(len(cases)))
    columns = {name: Column(sums, losses.counts) for name, sums in losses.sums.items()}
    for grader, own in zip(graders, scores, strict=True):
        heading = f"{grader.name}_metric" if grader.name in losses.sums else grader.name
        columns[heading] = Column.of(own)
        if missing := own.count(None):
            log.warning("%s does not apply to %d of the %d rows.", grader.name, missing, len(own))
    return Measured(candidate, losses, columns, cases, samples)


def _check_some_apply(graders: Sequence[Grader], cases: Sequence[Case]) -> None:
    """Refuses built-in metrics that have nothing to compare with, before any model is loaded."""
    if not graders or not all(grader.is_built_in for grader in graders):
        return
    names = [grader.name for grader in graders]
    if all(BUILT_IN[name](Reply(), case) is None for name in names for case in cases):
        raise InputError(
            f"No row has an expected answer that {' or '.join(names)} can judge, starting with"
            f" {cases[0].origin}. Choose another --metric, or name other rows in --data."
        )


def _tell_of_unfinished(name: str, samples: Sequence[Sample], max_tokens: int) -> None:
    cut = [sample for sample in samples if sample.finish_reason == "length"]
    if cut:
        is_max_tokens = all(sample.weights.sum() == max_tokens for sample in cut)
        limits = "--max-tokens" if is_max_tokens else "--max-tokens and --max-seq-length"
        log.warning("%s did not finish %s within %s.", name, count(len(cut), "answer"), limits)
    if thinking := sum(sample.reply().is_thinking for sample in samples):
        log.warning(
            "%s was still thinking at the end of %s. An unfinished thought has no answer.",
            name,
            count(thinking, "row"),
        )
