"""The further measures for a run that was to learn from documents, or from a teacher's context."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlxtune import errors, notices
from mlxtune.agents.environment import Environments
from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.data.columns import records_of
from mlxtune.data.encode.forms import TEACHER_CONTEXT
from mlxtune.data.read.sources import training_sources
from mlxtune.data.splits import without_rows
from mlxtune.documents.folder import is_documents
from mlxtune.errors import InputError
from mlxtune.evaluation.candidates import Candidate
from mlxtune.evaluation.general_ability import EverydayAnswers
from mlxtune.evaluation.measure import Measured
from mlxtune.evaluation.uncertainty import Column
from mlxtune.evaluation.with_context import WithContext, context_of, measure_with_context
from mlxtune.graders import Grader
from mlxtune.model.adapter_files import read_config
from mlxtune.session.inference import inference_session

_RECORDS_LOOKED_AT = 100


@dataclass(frozen=True)
class Baselines:
    """What the base model does `with_context`, its `everyday` answers, and its loss on those."""

    with_context: WithContext | None
    everyday: EverydayAnswers
    general_loss: Column | None


def is_about_knowledge(runs: Sequence[Candidate], cases: Sequence[Case]) -> bool:
    """Tell whether the rows to score have a context, or a run was trained on such or documents."""
    if any(context_of(case, runs[0].config) for case in cases):
        return True
    as_trained = [read_config(Path(run.config.adapter_path)) for run in runs]
    return any(_names_documents(config) or _had_contexts(config) for config in as_trained)


def measure_baselines(
    base: Measured,
    graders: Sequence[Grader],
    max_tokens: int,
    environments: Environments,
    given: Config,
) -> Baselines:
    """Load the base model once more, for prompts that may be longer than any training row.

    They may fill the model's context, unless `max_seq_length` is among the `given` settings.
    """
    candidate = base.candidate
    changes: dict[str, object] = {"cache_frozen": False}
    if "max_seq_length" not in given.model_fields_set:
        changes["max_seq_length"] = max(candidate.files.context, candidate.config.max_seq_length)
    config = candidate.config.model_copy(update=changes)
    data = without_rows(config, candidate.data.encoder.model)
    with inference_session(config, candidate.files, data) as session:
        with_context = measure_with_context(session, base, graders, max_tokens, environments)
        everyday = EverydayAnswers.of_the_base(session)
        return Baselines(with_context, everyday, everyday.losses(session))


def ask_for_questions(run: Candidate) -> None:
    """Say what to score instead, if the rows to score are passages of documents."""
    if not _names_documents(run.config):
        return
    data = "--data" if errors.on_command_line else "data"
    notices.warn(
        "documents-are-no-questions",
        "The loss on the documents' own text does not show whether the model can answer questions"
        f" about them. For that, name a file of questions in {data}: one that mlxtune questions has"
        ' written, or your own with rows such as {"question": "...", "answers": ["..."]}.',
    )


def _names_documents(config: Config) -> bool:
    return config.names_data and any(is_documents(entry.path) for entry in config.data_sets)


def _had_contexts(config: Config) -> bool:
    """Tell whether a run had a `teacher_context`, as far as its data is still at hand."""
    if config.teacher_context:
        return True
    with suppress(InputError):
        parts = [part for source in training_sources(config) for part in source.parts["train"]]
        records = records_of(parts, _RECORDS_LOOKED_AT)
        return any(TEACHER_CONTEXT in record for _, record, _ in records)
    return False
