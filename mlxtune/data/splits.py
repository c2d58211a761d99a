"""Tokenize the training, validation and test sets, and account for every row."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlxtune.config import Config
from mlxtune.data.records import find_split, read_records
from mlxtune.data.rows import Row
from mlxtune.data.tokenize import Encoder, RecordError
from mlxtune.errors import InputError, some
from mlxtune.model.files import ModelFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """A set that the run does not need is empty."""

    train: Sequence[Row]
    valid: Sequence[Row]
    test: Sequence[Row]


def load_splits(
    config: Config,
    model: ModelFiles,
    train_data: Sequence[Any] | None = None,
    valid_data: Sequence[Any] | None = None,
) -> Splits:
    encode = Encoder(model.tokenizer(), config)
    # Learned position embeddings end somewhere, and MLX does not check an index.
    limit = min(config.max_seq_length, model.setting("n_positions") or config.max_seq_length)

    def load(split: str, given: Sequence[Any] | None, required: bool) -> list[Row]:
        records: Iterable[tuple[str, Any]]
        if given is not None:
            name = f"{split}_data"
            records = ((f"{name}[{i}]", given[i]) for i in range(len(given)))
        elif path := find_split(config.data, split):
            name = str(path)
            records = ((f"{path}:{line}", record) for line, record in read_records(path))
        elif required:
            raise InputError(f"data: {config.data} has no {split}.jsonl. Add that file.")
        else:
            return []
        rows = _rows(records, encode, limit, model.setting("vocab_size"))
        if required and not rows:
            raise InputError(
                f"{name} has no row with a token to learn. Add rows, or raise max_seq_length."
            )
        return rows

    train = load("train", train_data, required=True) if config.trains else []
    valid = []
    if config.trains and config.val_batches:
        if valid_data is not None or train_data is None or "data" in config.model_fields_set:
            valid = load("valid", valid_data, required=False)
        if not valid:
            log.warning("There is no validation set, so the run will not be validated.")
    return Splits(train, valid, load("test", None, required=True) if config.test else [])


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
