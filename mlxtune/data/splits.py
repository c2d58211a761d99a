"""The training, validation and test sets of a run."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from mlxtune.config import Config
from mlxtune.data.cache import temporary, tokenized
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.held_out import (
    in_place_of_a_test_set,
    sets_of_a_test_alone,
    share_held_out,
    warn_of_overlap,
)
from mlxtune.data.order import Epochs, Evaluation, Training
from mlxtune.data.read.sources import GivenData, Part, Source, find_sources
from mlxtune.data.sets import RowSet
from mlxtune.data.stream import Stream, nothing_to_learn
from mlxtune.data.summary import Summary
from mlxtune.errors import InputError
from mlxtune.model.source import ModelSource
from mlxtune.objectives import Objective, objective_of

log = logging.getLogger(__name__)

_MOST_HELD_OUT_OF_A_STREAM = 1000


@dataclass(frozen=True)
class Splits:
    """The three sets, and the encoder that made their rows. One that is not needed is empty."""

    encoder: Encoder
    sources: list[Source]
    train: Training
    valid: Evaluation
    test: Evaluation

    def with_iters(self, config: Config) -> Config:
        """The config with its `epochs` as `iters`, which takes the number of rows."""
        if not config.epochs or not self.train.feeds:
            return config
        count = sum(len(feed.rows) for feed in self.train.feeds if isinstance(feed, Epochs))
        iters = ceil(round(config.epochs * count / config.batch_size, 6))
        log.info("%g epochs of %s rows are %d iterations.", config.epochs, f"{count:,}", iters)
        return config.model_copy(update={"iters": iters})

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
    sources = find_sources(config, given or {})
    encoder = Encoder(config, model, objective or objective_of(config))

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
        Evaluation(valid, size, config.val_batches, seed),
        Evaluation(test, size, config.test_batches, seed),
    )


def report(summaries: Sequence[Summary], encoder: Encoder) -> None:
    for notice in dict.fromkeys(n for summary in summaries for n in summary.notices(encoder.limit)):
        log.warning("%s", notice)


def _held_out_of(stream: Stream, parts: Sequence[Part], encoder: Encoder, config: Config) -> RowSet:
    count = max(0, config.val_batches) * config.batch_size or _MOST_HELD_OUT_OF_A_STREAM
    summary = Summary()
    rows = itertools.islice(stream.in_file_order(summary, held=True), count)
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
