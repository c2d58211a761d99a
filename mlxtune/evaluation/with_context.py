"""What tuning is to catch up with: the base model with each row's passage in its prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlxtune import notices
from mlxtune.agents.environment import Environments
from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.data.encode import teacher_context
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Content, as_record, with_chat_settings
from mlxtune.data.gold_answers import gold_answers
from mlxtune.data.question_rows import is_about_a_passage
from mlxtune.errors import InputError, format_list
from mlxtune.evaluation.measure import Measured, answer
from mlxtune.evaluation.uncertainty import Column, difference
from mlxtune.graders import Grader
from mlxtune.output.knowledge import WITH_CONTEXT
from mlxtune.session.session import Session
from mlxtune.text import count


def context_of(case: Case, config: Config) -> str:
    """Return the row's `teacher_context`, or else the run's. It is empty if neither has one."""
    with _naming_the_row(case):
        return teacher_context.read(case.columns, config.features, config.teacher_context)


@dataclass(frozen=True)
class WithContext:
    """The `answers` by the numbers of their rows, and the metrics' `columns` over all rows.

    A row has no answer and no score if it has no context, or is among those that are `too_long`.
    """

    answers: dict[int, str]
    columns: dict[str, Column]
    too_long: list[str]

    def entry(self, base: Measured) -> dict[str, Any]:
        """Describe it as `--json` does, beside the base model without the passages."""
        answered = [base.cases[number] for number in self.answers]
        return {
            "rows": len(answered),
            "rows_too_long": len(self.too_long),
            "rows_written_by_a_model": sum(map(_was_written_by_a_model, answered)),
            "metrics": {name: column.mean for name, column in self.columns.items()},
            "against_base": {
                name: difference(column, base.columns[name].among(column))
                for name, column in self.columns.items()
            },
        }

    def gap_closed(self, tuned: Measured, base: Measured) -> dict[str, float]:
        """Return for each metric the tuned model's gain, as a share of what the passages gain."""
        shares = {}
        for name, column in self.columns.items():
            before = base.columns[name].among(column).mean
            gain = tuned.columns[name].among(column).mean - before
            gap = column.mean - before
            shares[name] = gain / gap if gap > 0 else np.nan
        return shares


def measure_with_context(
    session: Session,
    base: Measured,
    graders: Sequence[Grader],
    max_tokens: int,
    environments: Environments,
) -> WithContext | None:
    """Have the base model answer the rows that have a context. Return None if there are none."""
    limit = session.data.encoder.limit
    cases: dict[int, Case] = {}
    too_long = []
    for number, case in enumerate(base.cases):
        if context := context_of(case, base.candidate.config):
            informed = _with_context_in_prompt(case, context, session)
            if len(informed.tokens) < limit:
                cases[number] = informed
            else:
                too_long.append(case.origin)
    if too_long:
        notices.warn(
            "context-too-long",
            f"{WITH_CONTEXT} leaves out {count(len(too_long), 'row')} ({format_list(too_long)}),"
            f" where the prompt and its teacher_context leave no room for an answer in {limit:,}"
            " tokens. Raise --max-seq-length if the model allows more, or shorten the context.",
        )
    if not cases:
        return None
    fitting = list(cases.values())
    answered = answer(session, WITH_CONTEXT, fitting, graders, max_tokens, environments)
    columns = {}
    for name, scores in zip(base.metrics, answered.scores, strict=True):
        by_row = dict(zip(cases, scores, strict=True))
        columns[name] = Column.of([by_row.get(number) for number in range(len(base.cases))])
    return WithContext(dict(zip(cases, answered.answers, strict=True)), columns, too_long)


def _with_context_in_prompt(case: Case, context: str, session: Session) -> Case:
    """Put the context where a teacher gets it."""
    encoder = session.data.encoder
    with _naming_the_row(case):
        if isinstance(case.prompt, str):
            request = Content("strings", teacher_context.as_paragraph(context) + case.prompt)
        else:
            record = as_record(case.columns, session.config.features)
            request = Content("messages", messages=case.prompt)
            request = with_chat_settings(request, record, system_prompt=None, wrap_tools=True)
            render = encoder.format.renderer(request.tools, request.template_kwargs)
            chat, _ = teacher_context.placed(case.prompt, context, render, is_prompt=True)
            request = replace(request, messages=chat)
        tokens = encoder.prompt(request)
    return replace(case, prompt=request.messages or request.text, tokens=tokens)


@contextmanager
def _naming_the_row(case: Case) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        raise InputError(f"{case.origin}: {error}") from None


def _was_written_by_a_model(case: Case) -> bool:
    return is_about_a_passage(case.columns) and not gold_answers(case.columns)
