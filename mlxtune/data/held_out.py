"""Keep a score honest: find the rows that a run held out, and know those that it trained on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.stored import run_folder, same_place, settings_file
from mlxtune.data.ledger import Ledger, divide
from mlxtune.data.order import EvaluationBatches
from mlxtune.data.read.sources import Part, Source, training_sources
from mlxtune.data.sets import RowSet
from mlxtune.data_files import SPLIT_NAMES
from mlxtune.errors import InputError, first_line, format_list
from mlxtune.output import metrics
from mlxtune.places import ROWS_FILE
from mlxtune.text import count

Tokenize = Callable[[Sequence[Part]], RowSet]
Locate = Callable[[Path], Path]
"""Where this process finds a file of a run's folder. Among ranks, only the first need have it."""

_REMEDY = "Put the rows back as they were, or name a file of rows to score in --data."


def ledger_at(place: str, locate: Locate = Path) -> Ledger | None:
    """Read the ledger of the run at `place`. Runs of mlx-lm and of format 1 have none."""
    return Ledger.read(locate(run_folder(Path(place).expanduser()) / ROWS_FILE))


def inherited_ledger(config: Config, locate: Locate) -> Ledger | None:
    """Read the ledger that a run which continues an adapter starts from."""
    if not config.trains or not config.resume_adapter_file:
        return None
    own = ledger_at(config.adapter_path, locate) if config.resume else None
    return own or ledger_at(config.resume_adapter_file, locate)


def share_held_out(config: Config, source: Source) -> float:
    """Return the share of a source's training rows that a run validates on instead."""
    return 0 if source.parts.get("valid") or not config.val_batches else config.valid_fraction


def divided(
    rows: RowSet, share: float, config: Config, earlier: Ledger | None = None
) -> tuple[RowSet, RowSet]:
    """Return the rows that a run with these settings trains on, and those that it holds out."""
    if config.run_record.began_in_format_1 or config.streaming:
        return rows.divide_by_place(share, config.seed)
    return divide(rows, share, config.seed, earlier, by_class=config.is_classifier)


@dataclass
class RunRows:
    """The rows of the run at `place`, which was trained with `config`.

    Without a `stored` ledger, they are worked out from the run's data as it is now.
    """

    place: str
    config: Config
    stored: Ledger | None
    tokenize: Tokenize

    @cached_property
    def ledger(self) -> Ledger:
        if self.stored:
            return self.stored
        if self.config.streaming:  # A stream may be too long to read through.
            return Ledger.of([], [])
        try:
            trained, held = self._divided_anew(training_sources(self.config))
            return Ledger.of(trained, held)
        except InputError as error:
            notices.warn(
                "rows-not-compared",
                f"The rows could not be compared with those trained on: {first_line(error)}.",
            )
            return Ledger.of([], [])

    def held_out(self) -> list[RowSet]:
        """Find the rows that `valid_fraction` held out, wherever they stand in the run's data."""
        sources = training_sources(self.config, fetch=bool(self.config.valid_fraction))
        sources = [source for source in sources if share_held_out(self.config, source)]
        if not sources or (self.stored and not len(self.stored.held_out)):
            return []
        names = format_list([part.name for source in sources for part in source.parts["train"]])
        if not self.stored:
            _, held = self._divided_anew(sources)
            self._check_unchanged(held, names)
            return [rows for rows in held if len(rows)]
        sets = [self.tokenize(source.parts["train"]) for source in sources]
        held = [rows.where(self.stored.holds_out(rows.identities())) for rows in sets]
        found = sum(map(len, held))
        wanted = len(self.stored.held_out)
        if not found:
            raise InputError(
                f"{names} has no row left that {self.place} held out and never trained on."
                f" {_REMEDY}"
            )
        if found < wanted:
            notices.warn(
                "held-out-rows-missing",
                f"Only {found:,} of the {count(wanted, 'row')} that were held out can be scored."
                f" The others are no longer in {names}, or an earlier run has trained on them.",
            )
        return [rows for rows in held if len(rows)]

    def _divided_anew(self, sources: list[Source]) -> tuple[list[RowSet], list[RowSet]]:
        """Return the training sets and the held-out ones, divided as the run would have done."""
        trained, held = [], []
        for source in sources:
            rows = self.tokenize(source.parts["train"])
            if share := share_held_out(self.config, source):
                rows, rest = divided(rows, share, self.config)
                held.append(rest)
            trained.append(rows)
        return trained, held

    def _check_unchanged(self, held: list[RowSet], names: str) -> None:
        """Refuse rows that are not the ones that a run without a ledger held out.

        A run without a ledger still has a fingerprint of its validation set in its metrics.
        """
        config = self.config
        file = run_folder(Path(self.place)) / metrics.FILE
        if not self.place or config.streaming or not file.is_file():
            return
        starts = [event for event in metrics.read(file) if event.get("event") == "start"]
        known = starts[-1].get("validation_set") if starts else None
        if not known:
            return
        size = config.batch_size
        validated = EvaluationBatches(held, size, size * config.val_batches, config.seed)
        if validated.fingerprint() != known:
            raise InputError(
                f"{names} has changed since {settings_file(Path(self.place)).parent} was trained,"
                " or is tokenized in another way, and that run has no list of the rows that it"
                f" held out. {_REMEDY}"
            )


def sets_to_score(config: Config, run: RunRows, named: list[RowSet]) -> list[RowSet]:
    """Return the sets that `data` has `named`, or if those are the run's own, what it held out.

    The base model is scored on the rows that a run with its settings would hold out.
    """
    files = [part.name for rows in named for part in rows.store.parts]
    if not run.place and (not config.valid_fraction or any(map(_is_for_evaluation, files))):
        return named
    if files:
        sources = training_sources(run.config)
        learned = [part.name for source in sources for part in source.parts["train"]]
        is_same_data = any(same_place(file, other) for file in files for other in learned)
    else:
        is_same_data = _data_paths(config) == _data_paths(run.config)
    held = run.held_out() if is_same_data else []
    return held or named


def say_that_held_out_rows_are_tested(held: list[RowSet], training: Config) -> None:
    rows = sum(map(len, held))
    notices.warn(
        "held-out-rows-tested",
        f"There is no test set of its own, so the test scores the {rows:,} rows that"
        f" valid_fraction: {training.valid_fraction:g} holds out of training. They are also the"
        " validation set.",
    )


def unseen_by(sets: list[RowSet], ledgers: Mapping[str, Ledger]) -> tuple[list[RowSet], bool]:
    """Leave out the rows that any run has trained on. `ledgers` are by the runs' places.

    If a run has trained on all that are left, they stay, and the second result is true.
    """
    was_trained = False
    for place, ledger in ledgers.items():
        if unseen := _without_trained(sets, ledger, place):
            sets = unseen
        else:
            warn_of_overlap(sets, ledger, place)
            was_trained = True
    return sets, was_trained


def _without_trained(sets: list[RowSet], ledger: Ledger, run: str) -> list[RowSet] | None:
    """Return the rows that the run has not trained on, or None if it has trained on all."""
    were_trained = [ledger.has_trained(rows.identities()) for rows in sets]
    if all(mask.all() for mask in were_trained):
        return None
    if origins := _origins(sets, were_trained):
        rows_to_score = count(sum(map(len, sets)), "row")
        notices.warn(
            "trained-rows-left-out",
            f"{run} has trained on {len(origins):,} of the {rows_to_score} to score"
            f" ({format_list(origins)}), so those are left out.",
        )
    return [rows.where(~mask) for rows, mask in zip(sets, were_trained, strict=True)]


def warn_of_overlap(test: Sequence[RowSet], ledger: Ledger, run: str = "") -> None:
    """Warn if the `ledger` has any of the test rows as trained."""
    origins = _origins(test, [ledger.has_trained(rows.identities()) for rows in test])
    if not origins:
        return
    of_run = f" of {run}" if run else ""
    advice = "Name other rows in data, or hold some out with valid_fraction."
    if all(part.documents for rows in test for part in rows.store.parts):
        advice = "Name other rows in data."  # A passage that is held out is never learned.
    notices.warn(
        "test-rows-trained",
        f"{len(origins):,} of the {sum(map(len, test)):,} test rows are also training rows{of_run}"
        f" ({format_list(origins)}), so the test loss says little about new data. {advice}",
    )


def _origins(sets: Sequence[RowSet], masks: Sequence[np.ndarray]) -> list[str]:
    return [
        rows.origin(index)
        for rows, mask in zip(sets, masks, strict=True)
        for index in np.flatnonzero(mask).tolist()
    ]


def _is_for_evaluation(file: str) -> bool:
    return Path(file).stem in (*SPLIT_NAMES["valid"], *SPLIT_NAMES["test"])


def _data_paths(config: Config) -> list[Path]:
    return [Path(entry.path).resolve() for entry in config.hf_dataset or config.data_sets]
