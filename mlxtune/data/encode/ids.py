"""Rows that are tokenized already: as transformers and TRL store them, or as we print them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.messages import parsed
from mlxtune.data.encode.record import Record
from mlxtune.data.read.text import MAX_ROW_CHARACTERS

_MASKS = ("trained", "completion_mask", "assistant_masks", "loss_mask")
FIELDS = ("input_ids", "tokens", "labels", "attention_mask", "weights", *_MASKS)
_IGNORED = -100


def has_ids(record: Record) -> bool:
    """Tell whether a record is tokenized already.

    Other sets have `tokens` too, which are words. Ours come with `trained`.
    """
    return "input_ids" in record or ("tokens" in record and "trained" in record)


def read_ids(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens without their padding, and a weight for each."""
    key = "input_ids" if "input_ids" in record else "tokens"
    tokens = _whole_numbers(record[key], key)
    if not ((tokens >= 0) & (tokens < 2**31)).all():
        raise RecordError(f"{key} holds a number that is no token id. Only labels may be -100.")

    def per_token(name: str, read: Callable[[Any, str], np.ndarray]) -> np.ndarray:
        values = read(record[name], name)
        if len(values) != len(tokens):
            raise RecordError(
                f"{name} has {len(values):,} entries, but {key} has {len(tokens):,}. Give one for"
                " each token."
            )
        return values

    def mask(name: str) -> np.ndarray:
        if name not in record:
            return np.ones(len(tokens), bool)
        values = per_token(name, _whole_numbers)
        if not np.isin(values, (0, 1)).all():
            raise RecordError(f"{name} should hold only 0 and 1.")
        return values == 1

    is_real = mask("attention_mask")
    trained = np.all([mask(name) for name in _MASKS], axis=0)
    if "labels" in record:
        labels = per_token("labels", _whole_numbers)
        trained &= labels != _IGNORED
        wrong = np.flatnonzero(is_real & trained & (labels != tokens))
        if len(wrong):
            raise RecordError(
                f"labels differs from {key} at entry {wrong[0] + 1:,}. Each label is the token at"
                " its own place, or -100 to leave it untrained. Do not shift them."
            )
    if "weights" in record:
        trained = trained * per_token("weights", _weights)
    return tokens[is_real].astype(np.int32), trained[is_real]


def _weights(value: Any, key: str) -> np.ndarray:
    values = _list_of(value, key, _is_finite, "finite numbers")
    return np.array(values, np.float32)


def _whole_numbers(value: Any, key: str) -> np.ndarray:
    values = _list_of(value, key, _is_whole, "whole numbers")
    if len(values) > MAX_ROW_CHARACTERS or max(map(abs, values), default=0) >= 2**63:
        raise RecordError(
            f"{key} may hold {MAX_ROW_CHARACTERS:,} token ids at most. Check the row."
        )
    return np.array(values, np.int64)


def _list_of(value: Any, key: str, is_valid: Callable[[Any], bool], what: str) -> Sequence[Any]:
    values = value.tolist() if hasattr(value, "tolist") else parsed(value, key)
    if not isinstance(values, list | tuple) or not all(map(is_valid, values)):
        raise RecordError(f"{key} should be a list of {what}.")
    return values


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())
