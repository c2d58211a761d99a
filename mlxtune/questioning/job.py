"""Bring a file of questions up to date with a folder of documents, one passage at a time."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import IO, Any

from mlxtune import errors, notices
from mlxtune.atomic import lock, writable
from mlxtune.config import Config, load_config
from mlxtune.data.batch_reader import EntryError
from mlxtune.data.splits import without_rows
from mlxtune.device import system
from mlxtune.device.signals import Signals
from mlxtune.documents.folder import read_passages
from mlxtune.documents.passage import Passage
from mlxtune.errors import InputError, MlxtuneError
from mlxtune.model.files import ModelFiles
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.output.terminal import only_new_warnings, printing_notices, silence
from mlxtune.places import cache_folder
from mlxtune.questioning import filters
from mlxtune.questioning.asking import QUESTIONS_PER_FACT, write_questions
from mlxtune.questioning.questions_file import QuestionsFile, Record, digest, passage_of
from mlxtune.questioning.summary import QuestionsSummary
from mlxtune.session.inference import inference_session
from mlxtune.session.session import Session
from mlxtune.text import count, one_line


def questions(
    *,
    output: str | os.PathLike[str],
    per_fact: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> QuestionsSummary:
    """Do what `mlxtune questions` does, and return its summary.

    Args:
        output: A `.jsonl` file. If it has questions already, only what is missing is added.
        per_fact: The questions to try for each fact.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.
        settings: `model`, `data` (a folder of documents, or one), and others such as `seed`.

    Raises:
        InputError: A setting is wrong, or the output is about something else.
        MlxtuneError: No question was good enough to keep.
    """
    if per_fact is not None and (not isinstance(per_fact, int) or per_fact < 1):
        raise InputError(f"per_fact should be a whole number from 1 up, not {per_fact!r}.")
    with silence() if quiet else printing_notices():
        summary = update_questions(load_config(settings), os.fspath(output), per_fact)
        notices.inform("questions-written", str(summary))
        return summary


def update_questions(given: Config, output: str, per_fact: int | None) -> QuestionsSummary:
    """Write questions about the passages that have none. Only then is the model loaded."""
    if not {"model", "data"} <= given.model_fields_set or len(given.data_sets) != 1:
        both = "--model and --data" if errors.on_command_line else "model and data"
        raise InputError(f"questions needs a model and one folder of documents. Pass {both}.")
    path = _output_path(output)
    data = given.data_sets[0].path
    file = QuestionsFile(path.resolve() if path.is_symlink() else path)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (
        Signals(),
        system.awake(),
        tempfile.TemporaryFile("w+", encoding="utf-8", dir=cache_folder()) as scratch,
    ):
        passages = _Passages(data, scratch)
        job = _Job(file, QuestionsSummary(path, passages=len(passages.sources)))
        with _locked(file.path):
            file.check_belongs_to(passages.sources, data)
            if missing := job.tidy(passages.sources):
                with only_new_warnings(), _session_for_asking(given) as session:
                    per_fact = per_fact or QUESTIONS_PER_FACT
                    job.ask(session, passages.among(missing), len(missing), per_fact)
    if not job.summary.rows:
        raise MlxtuneError(str(job.summary))
    return job.summary


class _Passages:
    """The documents' different passages, read once and kept in a `scratch` file.

    `sources` has the document of each, by the passage's digest.
    """

    def __init__(self, data: str, scratch: IO[str]) -> None:
        self._scratch = scratch
        self.sources: dict[int, str] = {}
        for passage in read_passages(data):
            key = digest(passage.with_title)
            if key not in self.sources:
                self.sources[key] = passage.source
                print(json.dumps(astuple(passage)), file=scratch)

    def among(self, wanted: set[int]) -> Iterator[Passage]:
        self._scratch.seek(0)
        for key, line in zip(self.sources, self._scratch, strict=True):
            if key in wanted:
                yield Passage(*json.loads(line))


class _Job:
    """Changes the `file`, and counts the changes in the `summary`."""

    def __init__(self, file: QuestionsFile, summary: QuestionsSummary) -> None:
        self._file = file
        self.summary = summary
        self._questions: set[int] = set()
        self._done: set[int | None] = set()

    def tidy(self, sources: dict[int, str]) -> set[int]:
        """Leave only the rows that fit the documents, and return the passages to ask about."""
        file, summary = self._file, self.summary
        interrupted = file.remove_torn_line()
        summary.outdated = file.set_aside(sources)
        if summary.outdated:
            notices.warn(
                "questions-outdated",
                f"Moved {count(summary.outdated, 'question')} to {file.outdated}: their passages"
                " have changed, are gone or cannot be read. They come back if the passages do.",
            )
        summary.restored = file.bring_back(sources)
        if summary.restored:
            notices.inform(
                "questions-restored",
                f"Brought back {count(summary.restored, 'question')} from {file.outdated}.",
            )
        file.follow_renames(sources)
        for row in file.rows():
            summary.rows += 1
            self._done.add(passage_of(row))
            self._questions.update(map(_question_digest, _questions_in(row)))
        return {key for key in sources if key not in self._done or key == interrupted}

    def ask(self, session: Session, passages: Iterable[Passage], total: int, per_fact: int) -> None:
        summary = self.summary
        notices.inform(
            notices.PROGRESS,
            f"Trying {count(per_fact, 'question')} for each fact, in {total:,} of"
            f" {count(summary.passages, 'passage')}.",
        )
        try:
            with ProgressBar("Writing questions", "passages", total) as bar:
                for passage in passages:
                    self._ask_about(session, passage, per_fact)
                    bar.update(summary.asked)
        except BaseException:
            if summary.kept:
                notices.warn(
                    "progress-saved",
                    f"{summary.asked:,} of {count(total, 'passage')} are done, and saved in"
                    f" {summary.output}. The same command continues from there.",
                )
            raise

    def _ask_about(self, session: Session, passage: Passage, per_fact: int) -> None:
        summary = self.summary
        try:
            written = write_questions(session, passage, per_fact)
        except EntryError as error:
            raise InputError(
                f"The model cannot be asked about {_name_of(passage)}: {error.reason}"
            ) from None
        summary.dropped += written.dropped
        pairs = []
        for question, answer in written.pairs:
            key = _question_digest(question)
            if key in self._questions:
                summary.dropped[filters.REPEATED] += 1
            else:
                self._questions.add(key)
                pairs.append((question, answer))
        if pairs:
            self._file.append(passage, pairs)
        elif digest(passage.with_title) not in self._done:
            summary.without_questions.append(_name_of(passage))
        summary.asked += 1
        summary.kept += len(pairs)
        summary.rows += len(pairs)


def _output_path(name: str) -> Path:
    flag = "--output" if errors.on_command_line else "output"
    path = writable(flag, name)
    if path.suffix.lower() != ".jsonl" or (path.exists() and not path.is_file()):
        raise InputError(f"{flag}: {path} should be a file whose name ends in .jsonl.")
    return path


@contextmanager
def _locked(output: Path) -> Iterator[None]:
    """Keep other runs out. The lock is a file of its own, since the output gets replaced."""
    path = output.with_name(f".{output.name}.lock")
    with path.open("ab") as file:
        lock(file, output)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _session_for_asking(given: Config) -> AbstractContextManager[Session]:
    """Load the model without an adapter. One that can think is told to answer at once."""
    files = ModelFiles.of(given)
    variables: dict[str, Any] = {"enable_thinking": False}
    if files.setting("model_type") == "gpt_oss":  # It always thinks, but can be brief.
        variables["reasoning_effort"] = "low"
    has_template = given.chat_template or files.tokenizer().has_chat_template
    if given.chat_template == "none" or not has_template:
        raise InputError(
            f"{files.name} has no chat template, so it cannot be asked for questions. Use an"
            " instruct model, with its own template."
        )
    changes = {
        "adapter_path": "",
        "train": False,
        "test": False,
        "resume": False,
        "cache_frozen": False,
        "max_seq_length": files.context,
        "chat_template_kwargs": variables | given.chat_template_kwargs,
    }
    config = given.model_copy(update=changes)
    return inference_session(config, files, without_rows(config, files))


def _questions_in(row: Record) -> Iterator[str]:
    """Yield what the user says in a row. Training judges the rows that have another form."""
    messages = row.get("messages")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"role": "user", "content": str(question)}:
                yield question


def _question_digest(question: str) -> int:
    return digest(" ".join(filters.words(question)))


def _name_of(passage: Passage) -> str:
    return f'{passage.source} ("{one_line(passage.text, 40)}")'
