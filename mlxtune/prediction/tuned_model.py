"""`mlxtune.load`: a run's result, loaded for use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn

from mlxtune.config import Config
from mlxtune.config.named_code import note_single_answers
from mlxtune.config.sources import load_config_for_inference
from mlxtune.data.batch_reader import BatchReader
from mlxtune.data.read.python_rows import Rows, as_sequence
from mlxtune.data.row_prompts import RowPrompts
from mlxtune.data.splits import without_rows
from mlxtune.engine.seeds import derive_seed
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.output.terminal import only_new_warnings, printing_notices, silence
from mlxtune.prediction.answers import AddedColumns, Answer
from mlxtune.prediction.predictor import InputRow, Predictor, check_some_prompt
from mlxtune.session.generating import Generating
from mlxtune.session.inference import load_session, settings_for_answering
from mlxtune.session.session import Session


def load(run: str | os.PathLike[str], *, quiet: bool = False, **settings: Any) -> "TunedModel":
    """Load a run's base model with its adapter, and with the prompt format of its training.

    Args:
        run: The run's folder, or a save within it such as `best`.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.
        settings: Those that differ from the run's, such as `memory_budget` or `system_prompt`.

    Raises:
        InputError: The run, its model or a setting is wrong.
        OutOfMemoryError: The model does not fit in the budget.
    """
    with _printing(quiet):
        place = os.fspath(run)
        config, files = settings_for_answering(
            place, load_config_for_inference(place, settings, {})
        )
        note_single_answers(config)
        return TunedModel(load_session(config, files, without_rows(config, files)), quiet)


class TunedModel(Generating):
    """A model with its adapter, which `load` returns. It stays in memory until it is dropped.

    MLX's limits are changed only while one of its methods runs.
    """

    def __init__(self, session: Session, quiet: bool) -> None:
        self._session = session
        self._quiet = quiet
        self._seeds_drawn = 0

    @property
    def config(self) -> Config:
        """The run's settings, with those that `load` was given."""
        return self._session.config

    @property
    def model(self) -> nn.Module:
        return self._session.model

    @property
    def tokenizer(self) -> Any:
        return self._session.data.encoder.tokenizer

    @property
    def session(self) -> Session:
        """What runs the rows. It is for mlxtune's own use, and may change in any release."""
        return self._session

    def predict(self, rows: Rows, *, max_tokens: int = 256) -> list[dict[Any, Any]]:
        """Return a copy of each row with its `prediction`, as `mlxtune predict` writes it.

        A row is a record with the columns of a prompt, a text, or a list of messages.
        """
        with self._public_call():
            entries = as_sequence(rows, "rows")
            numbered = [
                InputRow.of(number, f"rows[{number}]", entries[number], self.config.features)
                for number in range(len(entries))
            ]
            prompts = RowPrompts(self._session.data.encoder, self.config)
            check_some_prompt(numbered, prompts)
            taken = {name for row in numbered for name in row.fields}
            columns = AddedColumns(taken, is_classifier=bool(self.config.classes))
            answers: dict[int, Answer] = {}
            with ProgressBar("Predicting", "rows", len(numbered)) as bar:
                for batch in Predictor(self._session, prompts, max_tokens).batches(numbered):
                    answers |= batch
                    bar.update(len(answers))
            for row in numbered:
                columns.count(answers[row.number], row.origin)
            columns.warn_of_notes()
        return [{**row.fields, **columns.cells(answers[row.number])} for row in numbered]

    @property
    def _reader(self) -> BatchReader:
        return BatchReader(self._session.data.encoder, self.config.features)

    def _fresh_seed(self) -> int:
        self._seeds_drawn += 1
        return derive_seed(self.config.seed, self._seeds_drawn)

    @contextmanager
    def _public_call(self) -> Iterator[None]:
        with _printing(self._quiet):
            yield


@contextmanager
def _printing(quiet: bool) -> Iterator[None]:
    """Print warnings and progress, or if `quiet` nothing."""
    with silence() if quiet else printing_notices(), only_new_warnings():
        yield
