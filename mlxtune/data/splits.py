"""The training, validation and test sets of a run."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from mlxtune.config import Config
from mlxtune.data.cache import temporary, tokenized
from mlxtune.data.demand import Demand, Share, everything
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
from mlxtune.memory.climb import Shape
from mlxtune.model.files import ModelFiles

log = logging.getLogger(__name__)

_MOST_HELD_OUT_OF_A_STREAM = 1000
_ROWS_SAMPLED_OF_A_STREAM = 256


@dataclass(frozen=True)
class Splits:
    """A set that the run does not need is empty. `config` has `epochs` turned into `iters`."""

    config: Config
    encoder: Encoder
    sources: list[Source]
    train: Training
    valid: Evaluation
    test: Evaluation

    def demand(self, done: int = 0, share: Share = everything) -> Demand:
        config = self.config
        shapes = [shape for shape in (self.valid.shape(share), self.test.shape(share)) if shape]
        score = Shape.covering(shapes) if shapes else None
        if not config.trains:
            return Demand(None, score)
        demand = self.train.demand(done, config.iters, share)
        demand = demand or self._demand_of_streams(done, share)
        assert demand.train
        validations = 2 + (config.iters - done) // config.steps_per_eval
        # Scoring a token takes less than half as long as training on it.
        scoring = 0.4 * (validations * self.valid.tokens + self.test.tokens)
        work = demand.longest_batches + scoring / demand.train.positions
        return replace(demand, score=score, longest_batches=work)

    def _demand_of_streams(self, done: int, share: Share) -> Demand:
        """Going by their first rows. The run makes a new plan when a longer one comes."""
        config, streams = self.config, [f for f in self.train.feeds if isinstance(f, Stream)]
        count = min(config.shuffle_buffer, _ROWS_SAMPLED_OF_A_STREAM)
        samples = (itertools.islice(stream.in_file_order(Summary()), count) for stream in streams)
        lengths = [(row.length, row.origin) for sample in samples for _, row in sample]
        longest, origin = max(lengths, default=(2, ""))
        if longest < self.encoder.limit:
            log.info("The plan goes by the stream's first rows. A longer row gets a new plan.")
        work = (config.iters - done) * sum(n for n, _ in lengths) / longest / max(1, len(lengths))
        demand = Demand.at_most(config, longest, share)
        return replace(demand, longest_rows=(origin,), longest_batches=work)

    def report_streams(self) -> None:
        """What a stored set says before training, a stream can only say afterwards."""
        self.train.finish_reading()
        for feed in self.train.feeds:
            if isinstance(feed, Stream):
                report([feed.summary], self.encoder)


def load_splits(
    config: Config, model: ModelFiles, given: GivenData | None = None, tested: Config | None = None
) -> Splits:
    """For a test alone, `tested` has the settings that the adapter was trained with."""
    sources = find_sources(config, given or {})
    encoder = Encoder(config, model)

    def stored(parts: Sequence[Part]) -> RowSet:
        return RowSet(tokenized(parts, encoder), encoder)

    # The sets of a mixture take turns within a batch, so sorting each would not help.
    grouped = config.group_by_length and len(sources) == 1
    group = config.batch_size * config.grad_accumulation_steps if grouped else 1
    feeds: list[Epochs | Stream] = []
    valid = [stored(s.parts["valid"]) for s in sources if s.parts.get("valid")]
    test = [stored(s.parts["test"]) for s in sources if s.parts.get("test")]
    summaries = [rows.store.summary for rows in valid + test]
    for source in sources if config.trains else []:
        if not (parts := source.parts["train"]):
            raise _missing(source.name, "train")
        hold_out = share_held_out(config, source)
        if config.streaming:
            feeds.append(stream := Stream(parts, encoder, config, hold_out, group))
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
    if config.epochs and config.trains:
        count = sum(len(feed.rows) for feed in feeds if isinstance(feed, Epochs))
        config = config.model_copy(update={"iters": ceil(round(config.epochs * count / size, 6))})
        log.info(
            "%g epochs of %s rows are %d iterations.", config.epochs, f"{count:,}", config.iters
        )
    return Splits(
        config,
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
    if config.val_batches:
        log.warning("There is no validation set, so the run will not be validated. %s", offer)


def _missing(name: str, split: str) -> InputError:
    return InputError(
        f"data: {name} has no {split} set. Add {split}.jsonl (or .json, .csv, .parquet or .txt),"
        " or name one file in data."
    )
