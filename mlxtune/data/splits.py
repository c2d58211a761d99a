"""The training, validation and test sets of a run."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.remembered import stored_config
from mlxtune.data.cache import temporary, tokenized
from mlxtune.data.classes import doubts, find_classes, labelled_rows
from mlxtune.data.columns import check_named_columns, check_no_bad_answers
from mlxtune.data.encode.images import Model
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.given_rows import as_jsonl
from mlxtune.data.held_out import (
    Locate,
    RunRows,
    divided,
    inherited_ledger,
    ledger_at,
    say_that_held_out_rows_are_tested,
    sets_to_score,
    share_held_out,
    unseen_by,
    warn_of_overlap,
)
from mlxtune.data.ledger import Ledger
from mlxtune.data.order import Epochs, EvaluationBatches, TrainingBatches
from mlxtune.data.read.sources import (
    GivenData,
    Part,
    Source,
    evaluation_parts,
    find_sources,
    training_sources,
)
from mlxtune.data.sets import RowSet
from mlxtune.data.stream import Stream, nothing_to_learn
from mlxtune.data.summary import Summary
from mlxtune.errors import InputError
from mlxtune.model.source import ModelSource
from mlxtune.objectives import Objective, objective_of
from mlxtune.text import count

_MOST_HELD_OUT_OF_A_STREAM = 1000
_NOT_CHATS = ("text", "token ids", "examples", "preference texts", "preference ids", "strings")


@dataclass(frozen=True)
class Splits:
    """The three sets, and the encoder that made their rows. One that is not needed is empty.

    `held_out` are the sets that `valid_fraction` took from the training rows. `earlier` has the
    rows of an adapter that the run continues. The test set `was_trained` if a run that is to be
    scored on it has trained on all its rows. A run that `has_no_data` leaves every prompt to its
    environment.
    """

    encoder: Encoder
    sources: list[Source]
    train: TrainingBatches
    valid: EvaluationBatches
    test: EvaluationBatches
    held_out: Sequence[RowSet] = ()
    earlier: Ledger | None = None
    was_trained: bool = False
    has_no_data: bool = False

    def ledger(self, keeps_validation_rows: bool = False) -> Ledger:
        """Return what a run stores of its rows. A stream's training rows are not among them."""
        ledger = Ledger.of(self.train.sets, self.held_out, self.earlier)
        if keeps_validation_rows:
            return replace(ledger, validation_rows=as_jsonl(self.valid.sets))
        return ledger

    def notes(self) -> dict[str, str]:
        """Return what the user should know about the stored rows, by key."""
        sets = [*self.train.sets, *self.valid.sets, *self.test.sets]
        return _notes([rows.store.summary for rows in sets], self.encoder)

    @property
    def are_chats(self) -> bool:
        """Whether most training rows are chats. If that is unknown, whether there is a template."""
        forms: Counter[str] = Counter()
        for rows in self.train.sets:
            forms += rows.store.summary.forms
        if not forms:
            return self.encoder.format.has_template
        not_chats = sum(forms[form] for form in _NOT_CHATS)
        return 2 * not_chats < forms.total()

    def model_for(self, model: Model, config: Config) -> Model:
        """Return the model in the form that takes these rows."""
        return self.encoder.images.model_for(model, config)

    def completed(self, config: Config) -> Config:
        """Return the config with what follows from the rows: `vision`, `classes` and `iters`."""
        config = self.encoder.images.completed(config)
        if config.is_classifier and not config.classes:
            config = config.model_copy(update={"classes": self.encoder.classes})
        if not config.epochs or not self.train.feeds:
            return config
        rows = sum(map(len, self.train.sets))
        iters = ceil(round(config.epochs * rows / config.batch_size, 6)) * config.num_iterations
        return config.model_copy(update={"iters": iters})

    def announce(self, config: Config) -> None:
        """Say how long the run is, and how much of its rows it learns."""
        if not self.train.sets or self.has_no_data:
            return
        rows = sum(map(len, self.train.sets))
        epochs = float(f"{config.iters / config.num_iterations * self.train.size / rows:.3g}")
        unit = "epoch" if epochs == 1 else "epochs"
        notices.inform(
            "run-length",
            f"The run has {count(config.iters, 'iteration')}, which is {epochs:,g} {unit} of"
            f" {count(rows, 'row')}. {self._what_is_learnt()}",
        )

    def _what_is_learnt(self) -> str:
        counts: Counter[str] = Counter()
        for rows in self.train.sets:
            counts += rows.store.summary.counts
        objective = self.encoder.objective
        labelled = counts["good"] + counts["bad"]
        if objective.has_labels and labelled:
            return f"{counts['good'] / labelled:.0%} of them are good."
        if completions := objective.completions_per_prompt:
            return f"The model writes {count(completions, 'completion')} for each."
        learnt = f"{counts['trained'] / counts['tokens']:.0%} of their tokens are trained."
        if counts["with_context"]:
            share = counts["with_context"] / counts["rows"]
            learnt += f" {share:.0%} of the rows have a teacher_context."
        return learnt

    @property
    def training_parts(self) -> list[Part]:
        return _parts_of(self.sources, "train")

    def doubts_about_classes(self) -> dict[str, str]:
        """Return what looks wrong about a classifier's training rows, by key. It reads them all."""
        if not self.encoder.classes or not self.training_parts:
            return {}
        return doubts(labelled_rows(self.training_parts, self.encoder), self.encoder.classes)

    def report_streams(self) -> None:
        """Give the notes of the streams, which are known only after they have been read."""
        self.train.finish_reading()
        for feed in self.train.feeds:
            if isinstance(feed, Stream):
                _give_notes(_notes([feed.summary], self.encoder))


@dataclass(frozen=True)
class TrainerInputs:
    """What a trainer adds to its config: a program's `rows` and `objective`, and its files' place.

    Without an `objective`, the config's is used.
    """

    rows: GivenData = field(default_factory=dict)
    objective: Objective | None = None
    locate: Locate = Path


def load_splits(
    config: Config,
    model: ModelSource,
    inputs: TrainerInputs | None = None,
    *,
    tested: Config | None = None,
    gives_notes: bool = True,
) -> Splits:
    """Find, check and tokenize the sets that the config needs.

    Without any data there is no training set, as for a trainer that is handed its batches.

    For a test alone, `tested` has the settings that the adapter was trained with. Notes that a
    stored run has given already do not come again.
    """
    inputs = inputs or TrainerInputs()
    objective = inputs.objective or objective_of(config)
    rows = dict(inputs.rows)
    if rows.get("train") is None:
        rows["train"] = config.given_rows
    has_no_data = objective.has_environment and rows["train"] is None and not config.names_data
    if has_no_data and config.trains:
        rows["train"] = _empty_prompts(config)
    sources = find_sources(config, rows)
    if not config.run_record.began_in_format_1:
        _check_columns(config, sources, objective)
    if tested:
        ledger = ledger_at(config.adapter_path, inputs.locate)
    else:
        ledger = inherited_ledger(config, inputs.locate)
    load = partial(_splits, config, sources, tested, ledger)
    data = replace(_with_any_images(load, config, model, objective), has_no_data=has_no_data)
    if gives_notes:
        _give_notes(data.notes(), config)
        has_begun = config.resume and config.run_record.base.weights
        if config.trains and not has_begun:
            _warn_at_the_start(config, data)
    return data


def _empty_prompts(config: Config) -> list[dict[str, Any]]:
    """Return the rows of one update, to which an environment's `reset` adds the prompts."""
    if config.epochs or config.valid_fraction:
        raise InputError(
            "epochs and valid_fraction need data. Name some, with the columns that reset takes, or"
            " set only iters."
        )
    rows = config.batch_size * config.grad_accumulation_steps
    return [{"prompt": [{"role": "user", "content": ""}]}] * rows


def _parts_of(sources: list[Source], split: str) -> list[Part]:
    return [part for source in sources for part in source.parts.get(split, [])]


def _check_columns(config: Config, sources: list[Source], objective: Objective) -> None:
    files = [part for part in _parts_of(sources, "train") if not part.may_vary]
    check_named_columns(files, config.streaming)
    if objective.rows == "examples":
        for part in files:
            check_no_bad_answers([part], config.streaming)


def _with_any_images(
    load: Callable[[Encoder], Splits], config: Config, model: ModelSource, objective: Objective
) -> Splits:
    """Load with an encoder for text, and again with one for images if a row has one."""
    if config.vision is not True and not model.image_registry:
        encoder = Encoder(config, model, objective)
        try:
            return load(encoder)
        except InputError:
            if not encoder.images.were_met:
                raise
    return load(Encoder(config, model.for_images(config, model.image_registry), objective))


def _splits(
    config: Config,
    sources: list[Source],
    tested: Config | None,
    ledger: Ledger | None,
    encoder: Encoder,
) -> Splits:
    """Tokenize the sets. `ledger` is that of the run that is tested, or of the one continued."""
    if config.is_classifier and not config.classes:
        encoder.classes = _classes_in_the_data(config, sources, encoder)
    valid = _stored_sets(encoder, sources, "valid")
    test = _stored_sets(encoder, sources, "test")
    train, held_out = _training(config, sources, ledger, encoder)
    valid += held_out
    has_validation = any(map(len, valid))

    if not config.trains:
        test = _test_without_training(config, test, tested, ledger, encoder)
    elif config.test:
        all_hold_out = all(share_held_out(config, source) for source in sources)
        if not test and has_validation and all_hold_out:
            test = valid
            say_that_held_out_rows_are_tested(test, config)
        warn_of_overlap(test, Ledger.of(train.sets, [], ledger))
    if config.test and not test and any(part.documents for part in _parts_of(sources, "train")):
        raise InputError(
            f"data: {sources[0].name} is read as documents, which have no test set. Train"
            " without test, and then name a file of rows to score in data."
        )
    if config.test and not test:
        raise _missing(sources[0].name, "test")
    if config.test and not any(map(len, test)):
        raise _nothing_to_learn(test[0])
    if config.trains and config.early_stopping_patience and not has_validation:
        raise InputError(
            f"early_stopping_patience needs a validation set. {_how_to_validate(config)}"
        )

    size = config.batch_size
    validation = EvaluationBatches(valid, size, size * config.val_batches, config.seed)
    testing = EvaluationBatches(test, size, size * config.test_batches, config.seed)
    return Splits(encoder, sources, train, validation, testing, held_out, ledger)


def _classes_in_the_data(
    config: Config, sources: list[Source], encoder: Encoder
) -> tuple[str, ...]:
    """Return what `classes: auto` stands for. An adapter that is continued keeps its classes."""
    if config.streaming:
        raise InputError(
            "classes is auto, but a stream is not read in advance. List the classes, as mlxtune"
            " init does."
        )
    if not config.trains:
        sources = training_sources(config) or sources
    parts = _parts_of(sources, "train") or _parts_of(sources, "test")
    if not parts:
        raise InputError("classes is auto, but there are no rows to take them from. List them.")
    place = config.resume_adapter_file
    adapter = stored_config(Path(place)) if place else None
    known = adapter.classes if adapter and adapter.classes else ()
    return find_classes(parts, encoder, known)


def _training(
    config: Config, sources: list[Source], earlier: Ledger | None, encoder: Encoder
) -> tuple[TrainingBatches, list[RowSet]]:
    """Return the training batches, and the sets that `valid_fraction` holds out of them."""
    group = 1
    # The sets of a mixture take turns within a batch, so sorting each would not help.
    if config.group_by_length and len(sources) == 1:
        group = config.batch_size * config.grad_accumulation_steps
    sources = [source for source in sources if "train" in source.parts]
    feeds: list[Epochs | Stream] = []
    held_out: list[RowSet] = []
    for source in sources:
        parts = source.parts["train"]
        if not parts:
            raise _missing(source.name, "train")
        share = share_held_out(config, source)
        if config.streaming:
            stream = Stream(parts, encoder, config, share, group)
            if encoder.images.are_wanted:  # Its first rows decide how the model is loaded.
                stream.first_rows()
            if share:
                held_out.append(_held_out_of_stream(stream, parts, encoder, config))
            feeds.append(stream)
        else:
            rows = _stored_set(encoder, parts)
            if not len(rows):
                raise _nothing_to_learn(rows)
            if share:
                rows, held = divided(rows, share, config, earlier)
                held_out.append(held)
            feeds.append(Epochs(rows, config.seed, group))
    weights = [source.weight for source in sources]
    return TrainingBatches(feeds, weights, config.batch_size), held_out


def _test_without_training(
    config: Config,
    named: list[RowSet],
    tested: Config | None,
    ledger: Ledger | None,
    encoder: Encoder,
) -> list[RowSet]:
    """Choose the sets to score the `tested` run on, or the base model if there is none."""
    place = config.adapter_path if tested else ""
    run = RunRows(place, tested or config, ledger, partial(_stored_set, encoder))
    test = sets_to_score(config, run, named)
    if test is not named:
        say_that_held_out_rows_are_tested(test, run.config)
    if tested and test:
        warn_of_overlap(test, run.ledger)
    return test


def load_held_out(
    config: Config, model: ModelSource, runs: Mapping[str, Config], most: int
) -> Splits:
    """Load a test set: the config's own, or its validation set, or the rows that a run held out.

    `runs` has the settings of the runs that will be scored, by their places. The first is the one
    whose held-out rows are taken. Rows that any has trained on are left out, unless all would be.
    The set has up to `most` rows, or all for -1.
    """
    load = partial(_held_out, config, runs, most)
    return _with_any_images(load, config, model, objective_of(config))


def _held_out(config: Config, runs: Mapping[str, Config], most: int, encoder: Encoder) -> Splits:
    stored = partial(_stored_set, encoder)
    parts = evaluation_parts(config)
    named = [stored(parts)] if parts else []
    known = [RunRows(place, run, ledger_at(place), stored) for place, run in runs.items()]
    sets = sets_to_score(config, known[0], named)
    if not sets:
        raise InputError(
            "The run held no rows out, and its data has no test or validation set. Name rows to"
            " score in --data."
        )
    if not any(map(len, sets)):
        raise _nothing_to_learn(sets[0])
    if sets is named:  # Otherwise they are from the training set, whose notes the run has given.
        _give_notes(_notes([rows.store.summary for rows in sets], encoder), config)
    sets, was_trained = unseen_by(sets, {run.place: run.ledger for run in known})
    test = EvaluationBatches(sets, config.batch_size, most, config.seed)
    return replace(_empty(config, encoder), test=test, was_trained=was_trained)


def without_rows(config: Config, model: ModelSource) -> Splits:
    """Return empty sets with an encoder, for a model that only answers prompts."""
    return _empty(config, Encoder(config, model, Objective()))


def _empty(config: Config, encoder: Encoder) -> Splits:
    no_rows = EvaluationBatches([], size=1, limit=0, seed=0)
    return Splits(
        encoder, [], TrainingBatches([], [], config.batch_size), valid=no_rows, test=no_rows
    )


def _stored_sets(encoder: Encoder, sources: list[Source], split: str) -> list[RowSet]:
    """Tokenize this split of each source that has it."""
    having_it = [source for source in sources if source.parts.get(split)]
    return [_stored_set(encoder, source.parts[split]) for source in having_it]


def _stored_set(encoder: Encoder, parts: Sequence[Part]) -> RowSet:
    return RowSet(tokenized(parts, encoder), encoder)


def _notes(summaries: Sequence[Summary], encoder: Encoder) -> dict[str, str]:
    """Join the notes of several sets. Of those that they share, the first stands for all."""
    notes: dict[str, str] = {}
    for summary in summaries:
        for key, note in summary.notes(encoder.limit).items():
            notes.setdefault(key, note)
    return notes


def _give_notes(notes: Mapping[str, str], config: Config | None = None) -> None:
    """Give the notes, except those that the run with this `config` has given already."""
    for key, note in notes.items():
        if not config or key not in config.run_record.notes:
            notices.warn(key, note)


def _nothing_to_learn(rows: RowSet) -> InputError:
    """Give the notes that say why all rows were skipped, and return the error to raise."""
    _give_notes(_notes([rows.store.summary], rows.encoder))
    return nothing_to_learn(rows.store.parts)


def _held_out_of_stream(
    stream: Stream, parts: Sequence[Part], encoder: Encoder, config: Config
) -> RowSet:
    wanted = _MOST_HELD_OUT_OF_A_STREAM
    if config.val_batches > 0:
        wanted = config.val_batches * config.batch_size
    summary = Summary()
    rows = itertools.islice(stream.in_file_order(summary, held=True), wanted)
    return RowSet(temporary(parts, rows, summary), encoder)


def _warn_at_the_start(config: Config, data: Splits) -> None:
    if not config.classes:  # Whoever has listed them has seen them.
        _give_notes(data.doubts_about_classes())
    lacks_validation = config.val_batches and data.train.feeds and not data.valid
    are_documents = all(part.documents for part in data.training_parts)
    if lacks_validation and are_documents and not config.valid_fraction:
        notices.inform(
            "documents-not-held-out",
            "No passage is held out for validation, since the model would not learn what it says.",
        )
    elif lacks_validation and not data.has_no_data:
        notices.warn(
            "no-validation-set",
            "There is no validation set, so the run will not be validated."
            f" {_how_to_validate(config)}",
        )
    if data.are_chats and (marker := data.encoder.format.marker_of_several_tokens):
        notices.warn(
            "long-end-marker",
            f"The chat template ends an answer with {marker}, which is not one token of this model."
            " mlxtune stops there, but other programs will need it as a stop string. To avoid that,"
            " end answers with {{ eos_token }} in the template.",
        )


def _how_to_validate(config: Config) -> str:
    if config.valid_fraction:
        return "There are too few different rows to hold any out; raise valid_fraction."
    return "valid_fraction: 0.1 holds out a tenth of the training rows for that, chosen by seed."


def _missing(name: str, split: str) -> InputError:
    return InputError(
        f"data: {name} has no {split} set. Add {split}.jsonl (or .json, .csv, .parquet or .txt),"
        " or name one file in data."
    )
