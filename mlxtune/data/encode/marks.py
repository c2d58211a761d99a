"""The marks with which other tools say that a row or a message is not to be trained."""

from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError, Refusal
from mlxtune.data.encode.record import Record, is_blank

# Each mark, and what it means when it is true.
MARKS = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask"), True)
MARKS |= dict.fromkeys(("train", "training", "trainable"), True) | {"masked": False}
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
    """The number that a mark stands for, also as a table's cell holds it."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def verdict(value: Any) -> bool | None:
    """Whether a label calls an answer good. None if it is no verdict."""
    word = str(value).strip().lower().replace("_", " ").replace("-", " ")
    if word in _GOOD or word in _BAD:
        return word in _GOOD
    number = amount(value)
    return bool(number) if number in (0, 1) else None


def is_truth_value(value: Any) -> bool:
    return str(value).lower() in ("true", "false")


def verdict_key(record: Record, features: Features) -> str | None:
    """The field that may hold a verdict on the record's answer."""
    taken = (features.completion_feature, features.prompt_feature, *features.unused_columns)
    keys = (key for key in (features.label_feature, *VERDICTS) if key in record)
    return next((key for key in keys if key.lower() not in map(str.lower, taken)), None)


def take_marks(fields: dict[str, Any], what: str, notices: list[str]) -> bool | None:
    """Removes a message's marks. Returns whether they let it train, or None if it has none."""
    for key in _SPAN_MARKS:
        if not is_blank(fields.get(key)):
            raise RecordError(
                f"{what} has {key}, but only whole messages can be left untrained. Remove it, or"
                " give the row as input_ids and labels."
            )
    verdicts = []
    for key in [key for key in fields if key in MARKS]:
        if is_blank(value := fields.pop(key)):
            continue
        if (number := amount(value)) is None or not number >= 0:
            raise RecordError(f"{key} in {what} should be true, false, 0 or 1.")
        verdicts.append(bool(number) == MARKS[key])
        notices += [_OTHER_WEIGHT] * (number not in (0, 1))
    return all(verdicts) if verdicts else None
