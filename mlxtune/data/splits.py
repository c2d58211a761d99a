"""The training, validation and test sets of a run."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import TypeVar

from mlxtune.config import Config
from mlxtune.data.cache import temporary, tokenized
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.held_out import (
    divided,
    in_place_of_a_test_set,
    sets_of_a_test_alone,
    share_held_out,
    warn_of_overlap,
)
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
    """The three sets, and the encoder that made their rows. One that is not needed is empty."""

    encoder: Encoder
    sources: list[Source]
    train: Training
    valid: Evaluation
    test: Evaluation

    @property
    def are_chats(self) -> bool:
        """Whether most training rows are, or if that is not known, whether there is a template."""
        forms = sum((rows.store.summary.forms for rows in self.train.sets), Counter[str]())
        plain = sum(n for form, n in forms.items() if form in _NOT_CHATS)
        return 2 * plain < forms.total() if forms else self.encoder.has_template

    def model_for(self, model: Model, config: Config) -> Model:
        """The model in the form that takes these rows."""
        album = self.encoder.model.album
        return model.for_images(config, album) if album else model

    def completed(self, config: Config) -> Config:
        """The config with what follows from the rows: `vision`, and its `epochs` as `iters`."""
        if self.encoder.model.album:
            config = config.model_copy(update={"vision": True})
        elif config.image_processor_kwargs:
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
                report([feed.summary], self.encoder)


def load_splits(
    config: Config,
    model: ModelSource,
    given: GivenData | None = None,
    tested: Config | None = None,
    objective: Objective | None = None,
) -> Splits:
    """Without any data there is no training set, as for a trainer that is handed its batches.

    For a test alone, `tested` has the settings that the adapter was trained with.
    """
    load = partial(_splits, config, find_sources(config, given or {}), tested)
    return _with_any_images(load, config, model, objective or objective_of(config))


def _with_any_images(
    load: Callable[[Encoder], Splits], config: Config, model: ModelSource, objective: Objective
) -> Splits:
    """The model is taken for a text model, until a row turns out to have an image."""
    if config.vision is not True and not model.album:
        encoder = Encoder(config, model, objective)
        try:
            return load(encoder)
        except InputError:
            if not encoder.images.were_met:
                raise
    return load(Encoder(config, model.for_images(config, model.album), objective))


def _splits(
    config: Config, sources: list[Source], tested: Config | None, encoder: Encoder
) -> Splits:
    def stored(parts: Sequence[Part]) -> RowSet:
        return RowSet(tokenized(parts, encoder), encoder)

    # The sets of a mixture take turns within a batch, so sorting each would not help.
    grouped = config.group_by_length and len(sources) == 1
    group = config.batch_size * config.grad_accumulation_steps if grouped else 1
    feeds: list[Epochs | Stream] = []
    valid = [stored(s.parts["valid"]) for s in sources if s.parts.get("valid")]
    test = [stored(s.parts["test"]) for s in sources if s.parts.get("test")]
    summaries = [rows.store.summary for rows in valid + test]
    for source in (source for source in sources if "train" in source.parts):
        if not (parts := source.parts["train"]):
            raise _missing(source.name, "train")
        hold_out = share_held_out(config, source)
        if config.streaming:
            stream = Stream(parts, encoder, config.seed, config.shuffle_buffer, hold_out, group)
            feeds.append(stream)
            if encoder.images.are_wanted:  # Its first rows decide how the model is loaded.
                stream.first_rows()
            valid += [_held_out_of(stream, parts, encoder, config)] if hold_out else []
            continue
        rows = stored(parts)
        summaries.insert(len(feeds), rows.store.summary)
        if not len(rows):
            report(summaries, encoder)
            raise nothing_to_learn(parts)
        if hold_out:
            rows, held = rows.divide(hold_out, config.seed)
            valid.append(held)
        feeds.append(Epochs(rows, config.seed, group))
    report(summaries, encoder)
    if not config.trains:
        test = sets_of_a_test_alone(config, tested, test, stored)
    elif config.test:
        if not test and any(map(len, valid)) and all(share_held_out(config, s) for s in sources):
            test = in_place_of_a_test_set(valid, config)
        warn_of_overlap(test, [feed.rows for feed in feeds if isinstance(feed, Epochs)])
    _check_evaluation(config, sources, sum(map(len, valid)), sum(map(len, test)))

    size, seed = config.batch_size, config.seed
    return Splits(
        encoder,
        sources,
        Training(feeds, [source.weight for source in sources][: len(feeds)], size),
        Evaluation(valid, size, size * config.val_batches, seed),
        Evaluation(test, size, size * config.test_batches, seed),
    )


def load_held_out(
    config: Config,
    model: ModelSource,
    run: Config,
    most: int,
    other: tuple[str, Config] | None = None,
) -> Splits:
    """As the test set: the config's own, or its validation set, or the rows that `run` held out.

    It has up to `most` rows, or all for -1. A warning names those that the run trained on, and
    those that an `other` run of this name and config did.
    """
    load = partial(_held_out, config, run, most, other)
    return _with_any_images(load, config, model, objective_of(config))


def _held_out(
    config: Config, run: Config, most: int, other: tuple[str, Config] | None, encoder: Encoder
) -> Splits:
    def stored(parts: Sequence[Part]) -> RowSet:
        return RowSet(tokenized(parts, encoder), encoder)

    own = [stored(parts)] if (parts := evaluation_parts(config)) else []
    report([rows.store.summary for rows in own], encoder)
    sets = sets_of_a_test_alone(config, run, own, stored)
    if not any(map(len, sets)):
        raise (
            nothing_to_learn(parts)
            if parts
            else InputError(
                "The run held no rows out, and its data has no test or validation set. Name rows to"
                " score in --data."
            )
        )
    if other and other[1] is not run and not other[1].streaming:
        warn_of_overlap(sets, divided(other[1], stored)[0], other[0])
    return replace(
        _empty(config, encoder), test=Evaluation(sets, config.batch_size, most, config.seed)
    )


def without_rows(config: Config, model: ModelSource) -> Splits:
    """For a model that only answers prompts."""
    return _empty(config, Encoder(config, model, objective_of(config)))


def _empty(config: Config, encoder: Encoder) -> Splits:
    none = Evaluation([], 1, 0, 0)
    return Splits(encoder, [], Training([], [], config.batch_size), none, none)


def report(summaries: Sequence[Summary], encoder: Encoder) -> None:
    for notice in dict.fromkeys(n for summary in summaries for n in summary.notices(encoder.limit)):
        log.warning("%s", notice)


def _held_out_of(stream: Stream, parts: Sequence[Part], encoder: Encoder, config: Config) -> RowSet:
    wanted = max(0, config.val_batches) * config.batch_size or _MOST_HELD_OUT_OF_A_STREAM
    summary = Summary()
    rows = itertools.islice(stream.in_file_order(summary, held=True), wanted)
    return RowSet(temporary(parts, rows, summary), encoder)


def _check_evaluation(config: Config, sources: list[Source], valid: int, test: int) -> None:
    if config.test and not test:
        parts = [part for source in sources for part in source.parts.get("test", [])]
        raise nothing_to_learn(parts) if parts else _missing(sources[0].name, "test")
    if not config.trains or valid:
        return
    offer = "valid_fraction: 0.1 holds out a tenth of the training rows for that, chosen by seed."
    if config.valid_fraction:
        offer = "There are too few rows to hold any out; raise valid_fraction."
    if config.early_stopping_patience:
        raise InputError(f"early_stopping_patience needs a validation set. {offer}")
    if config.val_batches and any("train" in source.parts for source in sources):
        log.warning("There is no validation set, so the run will not be validated. %s", offer)


def _missing(name: str, split: str) -> InputError:
    return InputError(
        f"data: {name} has no {split} set. Add {split}.jsonl (or .json, .csv, .parquet or .txt),"
        " or name one file in data."
    )
