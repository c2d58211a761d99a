"""The training, validation and test sets of a run."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import TypeVar

from mlxtune.config import Config
from mlxtune.data.cache import temporary, tokenized
from mlxtune.data.columns import check_named_columns, check_no_bad_answers
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.held_out import (
    Locate,
    RunRows,
    divided,
    inherited_ledger,
    ledger_at,
    say_that_held_out_rows_are_tested,
    sets_to_score,
    share_held_out,
    warn_of_overlap,
    without_trained,
)
from mlxtune.data.ledger import Ledger
from mlxtune.data.order import Epochs, Evaluation, Training
from mlxtune.data.read.sources import GivenData, Part, Source, evaluation_parts, find_sources
from mlxtune.data.sets import RowSet
from mlxtune.data.stream import Stream, nothing_to_learn
from mlxtune.data.summary import Summary
from mlxtune.errors import InputError
from mlxtune.model.source import ModelSource
from mlxtune.objectives import Objective, objective_of
from mlxtune.text import count

log = logging.getLogger(__name__)

_MOST_HELD_OUT_OF_A_STREAM = 1000
_NOT_CHATS = ("text", "token ids", "examples", "preference texts", "preference ids", "strings")

Model = TypeVar("Model", bound=ModelSource)


@dataclass(frozen=True)
class Splits:
    """The three sets, and the encoder that made their rows. One that is not needed is empty.

    `held_out` are the sets that `valid_fraction` took from the training rows. `earlier` has the
    rows of an adapter that the run continues. The test set `was_trained` if a run that is to be
    scored on it has trained on all its rows.
    """

    encoder: Encoder
    sources: list[Source]
    train: Training
    valid: Evaluation
    test: Evaluation
    held_out: Sequence[RowSet] = ()
    earlier: Ledger | None = None
    was_trained: bool = False

    def ledger(self) -> Ledger:
        """What a run stores of its rows. A stream's training rows are not known beforehand."""
        return Ledger.of(self.train.sets, self.held_out, self.earlier)

    def notes(self) -> dict[str, str]:
        """What the user should know about the stored rows, by key."""
        sets = [*self.train.sets, *self.valid.sets, *self.test.sets]
        return _notes([rows.store.summary for rows in sets], self.encoder)

    @property
    def are_chats(self) -> bool:
        """Whether most training rows are, or if that is not known, whether there is a template."""
        forms = sum((rows.store.summary.forms for rows in self.train.sets), Counter[str]())
        plain = sum(n for form, n in forms.items() if form in _NOT_CHATS)
        return 2 * plain < forms.total() if forms else self.encoder.format.has_template

    def model_for(self, model: Model, config: Config) -> Model:
        """The model in the form that takes these rows."""
        image_registry = self.encoder.model.image_registry
        return model.for_images(config, image_registry) if image_registry else model

    def completed(self, config: Config) -> Config:
        """The config with what follows from the rows: `vision`, and its `epochs` as `iters`."""
        if self.encoder.model.image_registry:
            config = config.model_copy(update={"vision": True})
        elif config.image_processor_kwargs and config.trains:
            log.warning("image_processor_kwargs has no effect, because there are no images.")
        if not config.epochs or not self.train.feeds:
            return config
        rows = sum(map(len, self.train.sets))
        iters = ceil(round(config.epochs * rows / config.batch_size, 6)) * config.num_iterations
        return config.model_copy(update={"iters": iters})

    def announce(self, config: Config) -> None:
        """Say how long the run is, and how much of its rows it learns."""
        if not self.train.sets:
            return
        rows = sum(map(len, self.train.sets))
        counts = sum((each.store.summary.counts for each in self.train.sets), Counter[str]())
        epochs = float(f"{config.iters / config.num_iterations * self.train.size / rows:.3g}")
        learned = f"{counts['trained'] / counts['tokens']:.0%} of their tokens are trained."
        if completions := self.encoder.objective.completions_per_prompt:
            learned = f"The model writes {count(completions, 'completion')} for each."
        if self.encoder.objective.has_labels and counts["good"] + counts["bad"]:
            learned = f"{counts['good'] / (counts['good'] + counts['bad']):.0%} of them are good."
        log.info(
            "The run has %s, which is %s of %s. %s",
            count(config.iters, "iteration"),
            f"{epochs:,g} epoch{'s' * (epochs != 1)}",
            count(rows, "row"),
            learned,
        )

    def report_streams(self) -> None:
        """What a stored set says before training, a stream can only say afterwards."""
        self.train.finish_reading()
        for feed in self.train.feeds:
            if isinstance(feed, Stream):
                _give(_notes([feed.summary], self.encoder))


def load_splits(
    config: Config,
    model: ModelSource,
    given: GivenData | None = None,
    tested: Config | None = None,
    *,
    objective: Objective | None = None,
    locate: Locate = Path,
    gives_notes: bool = True,
) -> Splits:
    """Without any data there is no training set, as for a trainer that is handed its batches.

    For a test alone, `tested` has the settings that the adapter was trained with. Notes that a
    stored run has given already do not come again.
    """
    objective, sources = objective or objective_of(config), find_sources(config, given or {})
    if not config.run_record.began_in_format_1:
        _check_columns(config, sources, objective)
    ledger = ledger_at(config.adapter_path, locate) if tested else inherited_ledger(config, locate)
    load = partial(_splits, config, sources, tested, ledger)
    data = _with_any_images(load, config, model, objective)
    if gives_notes:
        _give(data.notes(), config)
    if gives_notes and config.trains and not (config.resume and config.run_record.base.weights):
        _warn_at_the_start(config, data)
    return data


def _check_columns(config: Config, sources: list[Source], objective: Objective) -> None:
    parts = [part for source in sources for part in source.parts.get("train", [])]
    files = [part for part in parts if type(part.sequence) in (type(None), list, tuple)]
    check_named_columns(files, config.streaming)
    if objective.rows == "examples":
        for part in files:
            check_no_bad_answers([part], config.streaming)


def _with_any_images(
    load: Callable[[Encoder], Splits], config: Config, model: ModelSource, objective: Objective
) -> Splits:
    """The model is taken for a text model, until a row turns out to have an image."""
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
    """`ledger` is that of the run that is tested, or of the adapter that is continued."""
    stored = partial(_stored, encoder)
    # The sets of a mixture take turns within a batch, so sorting each would not help.
    grouped = config.group_by_length and len(sources) == 1
    group = config.batch_size * config.grad_accumulation_steps if grouped else 1
    feeds: list[Epochs | Stream] = []
    valid = [stored(s.parts["valid"]) for s in sources if s.parts.get("valid")]
    test = [stored(s.parts["test"]) for s in sources if s.parts.get("test")]
    held_out: list[RowSet] = []
    for source in (source for source in sources if "train" in source.parts):
        if not (parts := source.parts["train"]):
            raise _missing(source.name, "train")
        share = share_held_out(config, source)
        if config.streaming:
            stream = Stream(parts, encoder, config.seed, config.shuffle_buffer, share, group)
            feeds.append(stream)
            if encoder.images.are_wanted:  # Its first rows decide how the model is loaded.
                stream.first_rows()
            held_out += [_held_out_of(stream, parts, encoder, config)] if share else []
            continue
        if not len(rows := stored(parts)):
            raise _nothing_to_learn(rows)
        if share:
            rows, held = divided(rows, share, config, ledger)
            held_out.append(held)
        feeds.append(Epochs(rows, config.seed, group))
    valid += held_out

    size, seed = config.batch_size, config.seed
    train = Training(feeds, [source.weight for source in sources][: len(feeds)], size)
    if not config.trains:
        run = RunRows(config.adapter_path if tested else "", tested or config, ledger, stored)
        named, test = test, sets_to_score(config, run, test)
        if test is not named:
            say_that_held_out_rows_are_tested(test, run.config)
        if tested and test:
            warn_of_overlap(test, run.ledger)
    elif config.test:
        if not test and any(map(len, valid)) and all(share_held_out(config, s) for s in sources):
            test = valid
            say_that_held_out_rows_are_tested(test, config)
        warn_of_overlap(test, Ledger.of(train.sets, [], ledger))
    if config.test and not any(map(len, test)):
        raise _nothing_to_learn(test[0]) if test else _missing(sources[0].name, "test")
    if config.trains and config.early_stopping_patience and not any(map(len, valid)):
        raise InputError(f"early_stopping_patience needs a validation set. {_offer(config)}")
    validation = Evaluation(valid, size, size * config.val_batches, seed)
    testing = Evaluation(test, size, size * config.test_batches, seed)
    return Splits(encoder, sources, train, validation, testing, held_out, ledger)


def load_held_out(
    config: Config, model: ModelSource, runs: Mapping[str, Config], most: int
) -> Splits:
    """As the test set: the config's own, or its validation set, or the rows that a run held out.

    `runs` has the settings of the runs that will be scored, by their places. The first is the one
    whose held-out rows are taken. Rows that any has trained on are left out, unless all would be.
    The set has up to `most` rows, or all for -1.
    """
    load = partial(_held_out, config, runs, most)
    return _with_any_images(load, config, model, objective_of(config))


def _held_out(config: Config, runs: Mapping[str, Config], most: int, encoder: Encoder) -> Splits:
    stored = partial(_stored, encoder)
    named = [stored(parts)] if (parts := evaluation_parts(config)) else []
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
        _give(_notes([rows.store.summary for rows in sets], encoder), config)
    was_trained = False
    for run in known:
        if unseen := without_trained(sets, run.ledger, run.place):
            sets = unseen
        else:
            warn_of_overlap(sets, run.ledger, run.place)
            was_trained = True
    test = Evaluation(sets, config.batch_size, most, config.seed)
    return replace(_empty(config, encoder), test=test, was_trained=was_trained)


def without_rows(config: Config, model: ModelSource) -> Splits:
    """For a model that only answers prompts."""
    return _empty(config, Encoder(config, model, Objective()))


def _empty(config: Config, encoder: Encoder) -> Splits:
    none = Evaluation([], 1, 0, 0)
    return Splits(encoder, [], Training([], [], config.batch_size), none, none)


def _stored(encoder: Encoder, parts: Sequence[Part]) -> RowSet:
    return RowSet(tokenized(parts, encoder), encoder)


def _notes(summaries: Sequence[Summary], encoder: Encoder) -> dict[str, str]:
    """Of notes that several sets share, the first stands for all."""
    notes: dict[str, str] = {}
    for summary in summaries:
        for key, note in summary.notes(encoder.limit).items():
            notes.setdefault(key, note)
    return notes


def _give(notes: Mapping[str, str], config: Config | None = None) -> None:
    for key, note in notes.items():
        if not config or key not in config.run_record.notes:
            log.warning("%s", note)


def _nothing_to_learn(rows: RowSet) -> InputError:
    """The notes say why the rows were skipped."""
    _give(_notes([rows.store.summary], rows.encoder))
    return nothing_to_learn(rows.store.parts)


def _held_out_of(stream: Stream, parts: Sequence[Part], encoder: Encoder, config: Config) -> RowSet:
    wanted = max(0, config.val_batches) * config.batch_size or _MOST_HELD_OUT_OF_A_STREAM
    summary = Summary()
    rows = itertools.islice(stream.in_file_order(summary, held=True), wanted)
    return RowSet(temporary(parts, rows, summary), encoder)


def _warn_at_the_start(config: Config, data: Splits) -> None:
    if config.val_batches and data.train.feeds and not data.valid:
        offer = _offer(config)
        log.warning("There is no validation set, so the run will not be validated. %s", offer)
    if data.are_chats and (marker := data.encoder.format.marker_of_several_tokens):
        log.warning(
            "The chat template ends an answer with %s, which is not one token of this model."
            " mlxtune stops there, but other programs will need it as a stop string. To avoid that,"
            " end answers with {{ eos_token }} in the template.",
            marker,
        )


def _offer(config: Config) -> str:
    if config.valid_fraction:
        return "There are too few different rows to hold any out; raise valid_fraction."
    return "valid_fraction: 0.1 holds out a tenth of the training rows for that, chosen by seed."


def _missing(name: str, split: str) -> InputError:
    return InputError(
        f"data: {name} has no {split} set. Add {split}.jsonl (or .json, .csv, .parquet or .txt),"
        " or name one file in data."
    )
