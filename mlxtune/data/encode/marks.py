"""The marks with which other tools say that a row or a message is not to be trained."""

import math
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.record import Record, is_blank
from mlxtune.data.encode.row_notices import Refusal, RowNotice

# Each mark, and whether a true value means that the row or the message is trained.
MARKS = {
    "weight": True,
    "loss_weight": True,
    "loss": True,
    "loss_mask": True,
    "step_loss_mask": True,
    "train": True,
    "training": True,
    "trainable": True,
    "masked": False,
}
VERDICTS = ("label", "kto_tag")  # KTO's, on the answer of a whole row.
_GOOD = ("good", "desirable", "up", "thumbs up", "like", "liked", "\N{THUMBS UP SIGN}")
_BAD = ("bad", "undesirable", "down", "thumbs down", "dislike", "disliked", "\N{THUMBS DOWN SIGN}")
_SPAN_MARKS = ("train_detail", "training_detail")
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_OTHER_WEIGHT = Refusal(
    "In {rows}, a message has a weight other than 0 or 1, but a message is trained whole or not at"
    " all. Set 0 or 1, or give the row as input_ids and weights."
)


def amount(value: Any) -> float | None:
    """Return the number that a mark stands for, even if it is text in a table's cell."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def verdict(value: Any) -> bool | None:
    """Tell whether a label calls an answer good. Return None if it is no verdict."""
    word = str(value).strip().lower().replace("_", " ").replace("-", " ")
    if word in _GOOD or word in _BAD:
        return word in _GOOD
    number = amount(value)
    return bool(number) if number in (0, 1) else None


def is_truth_value(value: Any) -> bool:
    """Tell whether a value is true or false, as opposed to a number or another word."""
    return str(value).lower() in ("true", "false")


def verdict_key(record: Record, features: Features) -> str | None:
    """Return the name of the field that may hold a verdict on the record's answer."""
    other_uses = (features.completion_feature, features.prompt_feature, *features.unused_columns)
    taken = {name.lower() for name in other_uses}
    for key in (features.label_feature, *VERDICTS):
        if key in record and key.lower() not in taken:
            return key
    return None


def take_marks(fields: dict[str, Any], what: str, notices: list[RowNotice]) -> bool:
    """Remove the marks from a message's `fields`, and tell whether they let it train."""
    for key in _SPAN_MARKS:
        if not is_blank(fields.get(key)):
            raise RecordError(
                f"{what} has {key}, but only whole messages can be left untrained. Remove it, or"
                " give the row as input_ids and labels."
            )
    trains = True
    for key in [key for key in fields if key in MARKS]:
        value = fields.pop(key)
        if is_blank(value):
            continue
        number = amount(value)
        if number is None or math.isnan(number) or number < 0:
            raise RecordError(f"{key} in {what} should be true, false, 0 or 1.")
        if bool(number) != MARKS[key]:
            trains = False
        if number not in (0, 1):
            notices.append(_OTHER_WEIGHT)
    return trains
