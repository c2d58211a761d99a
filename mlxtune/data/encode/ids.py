"""Rows that are tokenized already: as transformers and TRL store them, or as we print them."""

from collections.abc import Callable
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
    """Other sets have `tokens` too, which are words. Ours come with `trained`."""
    return "input_ids" in record or ("tokens" in record and "trained" in record)


def read_ids(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """The tokens without their padding, and a weight for each."""
    key = "input_ids" if "input_ids" in record else "tokens"
    tokens = _numbers(record[key], key)
    if not ((tokens >= 0) & (tokens < 2**31)).all():
        raise RecordError(f"{key} holds a number that is no token id. Only labels may be -100.")

    def beside(name: str, read: Callable[[Any, str], np.ndarray] = _numbers) -> np.ndarray:
        if len(values := read(record[name], name)) != len(tokens):
            raise RecordError(
                f"{name} has {len(values):,} entries, but {key} has {len(tokens):,}. Give one for"
                " each token."
            )
        return values

    def mask(name: str) -> np.ndarray:
        if name not in record:
            return np.ones(len(tokens), bool)
        if not np.isin(values := beside(name), (0, 1)).all():
            raise RecordError(f"{name} should hold only 0 and 1.")
        return values == 1

    real, trained = mask("attention_mask"), np.all([mask(name) for name in _MASKS], axis=0)
    if "labels" in record:
        labels = beside("labels")
        trained &= labels != _IGNORED
        if len(wrong := np.flatnonzero(real & trained & (labels != tokens))):
            raise RecordError(
                f"labels differs from {key} at entry {wrong[0] + 1:,}. Each label is the token at"
                " its own place, or -100 to leave it untrained. Do not shift them."
            )
    if "weights" in record:
        trained = trained * beside("weights", _weights)
    return tokens[real].astype(np.int32), trained[real]


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _weights(value: Any, key: str) -> np.ndarray:
    values = value.tolist() if hasattr(value, "tolist") else parsed(value, key)
    if not isinstance(values, list | tuple) or not all(
        isinstance(each, int | float) and abs(each) < 1e30 for each in values
    ):
        raise RecordError(f"{key} should be a list of finite numbers.")
    return np.array(values, np.float32)


def _numbers(value: Any, key: str) -> np.ndarray:
    values = value.tolist() if hasattr(value, "tolist") else parsed(value, key)
    if not isinstance(values, list | tuple) or not all(map(_is_whole, values)):
        raise RecordError(f"{key} should be a list of whole numbers.")
    if len(values) > MAX_ROW_CHARACTERS or max(map(abs, values), default=0) >= 2**63:
        raise RecordError(
            f"{key} may hold {MAX_ROW_CHARACTERS:,} token ids at most. Check the row."
        )
    return np.array(values, np.int64)
