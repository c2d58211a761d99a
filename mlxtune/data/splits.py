"""Tokenize the training, validation and test sets, and account for every row."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from mlxtune.config import Config
from mlxtune.data.demand import Demand
from mlxtune.data.order import Evaluation, Training
from mlxtune.data.records import find_split, read_records
from mlxtune.data.rows import Row, RowSet
from mlxtune.data.tokenize import Encoder, RecordError
from mlxtune.errors import InputError, some
from mlxtune.memory.climb import Shape
from mlxtune.model.files import ModelFiles

log = logging.getLogger(__name__)


GivenData = Mapping[str, Sequence[Any] | None]
"""Records that a Python caller passes in place of files, by split."""


@dataclass(frozen=True)
class Splits:
    """A set that the run does not need is empty."""

    train: Training
    valid: Evaluation
    test: Evaluation

    def demand(self, config: Config, done: int = 0) -> Demand:
        shapes = [shape for shape in (self.valid.shape, self.test.shape) if shape]
        score = Shape(*map(max, zip(*map(astuple, shapes), strict=True))) if shapes else None
        if not config.trains:
            return Demand(None, score)
        demand = self.train.demand(done, config.iters)
        assert demand.train
        validations = 2 + (config.iters - done) // config.steps_per_eval
        # Scoring a token takes less than half as long as training on it.
        scoring = 0.4 * (validations * self.valid.tokens + self.test.tokens)
        work = demand.longest_batches + scoring / demand.train.positions
        return replace(demand, score=score, longest_batches=work)


def load_splits(config: Config, model: ModelFiles, given: GivenData | None = None) -> Splits:
    given = given or {}
    encode = Encoder(model.tokenizer(), config)
    limit = model.max_tokens(config.max_seq_length)

    def load(split: str, required: bool) -> RowSet:
        records: Iterable[tuple[str, Any]]
        if (sequence := given.get(split)) is not None:
            name = f"{split}_data"
            records = ((f"{name}[{i}]", sequence[i]) for i in range(len(sequence)))
        elif path := find_split(config.data, split):
            name = str(path)
            records = ((f"{path}:{line}", record) for line, record in read_records(path))
        elif required:
            raise InputError(f"data: {config.data} has no {split}.jsonl. Add that file.")
        else:
            return RowSet([])
        rows = _rows(records, encode, limit, model.setting("vocab_size"))
        if required and not rows:
            raise InputError(
                f"{name} has no row with a token to learn. Add rows, or raise max_seq_length."
            )
        if sequence is None:
            return RowSet(rows)

        def again(row: Row) -> Row:
            tokens, weights = encode(sequence[int(row.origin[len(name) + 1 : -1])])
            return Row(tokens[:limit], weights[:limit], row.origin)

        return RowSet(rows, again)

    train = load("train", required=True) if config.trains else RowSet([])
    valid = RowSet([])
    if config.trains and config.val_batches:
        from_files = given.get("train") is None or "data" in config.model_fields_set
        if given.get("valid") is not None or from_files:
            valid = load("valid", required=False)
        if not valid:
            log.warning("There is no validation set, so the run will not be validated.")
    if config.trains and config.early_stopping_patience and not valid:
        raise InputError("early_stopping_patience needs a validation set. Add one, or remove it.")
    test = load("test", required=True) if config.test else RowSet([])
    size, seed = config.batch_size, config.seed
    return Splits(
        Training(train, size, seed),
        Evaluation(valid, size, config.val_batches, seed),
        Evaluation(test, size, config.test_batches, seed),
    )


def _rows(
    records: Iterable[tuple[str, Any]], encode: Encoder, limit: int, vocabulary: int | None
) -> list[Row]:
    rows, cut, skipped, lost = [], [], [], 0
    for origin, record in records:
        try:
            tokens, weights = encode(record)
        except RecordError as error:
            raise InputError(f"{origin}: {error}") from None
        if vocabulary and tokens.max(initial=0) >= vocabulary:
            raise InputError(
                f"{origin}: token {tokens.max()} is beyond the model's vocabulary of {vocabulary}."
                " Remove it, or use the tokenizer that belongs to the model."
            )
        if len(tokens) > limit:
            cut.append(origin)
            lost += len(tokens) - limit
        row = Row(tokens[:limit].copy(), weights[:limit].copy(), origin)
        if row.targets:
            rows.append(row)
        else:
            skipped.append(origin)
    if cut:
        log.warning("Rows cut to %d tokens, losing %d in all: %s.", limit, lost, some(cut))
    if skipped:
        log.warning("Rows skipped, with no token to learn: %s.", some(skipped))
    return rows
