"""The marks with which other tools say that a row or a message is not to be trained."""

from typing import Any

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.record import is_blank

# Each mark, and what it means when it is true.
MARKS = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask"), True)
MARKS |= dict.fromkeys(("train", "training", "trainable"), True) | {"masked": False}
VERDICTS = ("label", "kto_tag")  # KTO's, on the answer of a whole row.
_SPAN_MARKS = ("train_detail", "training_detail")
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_OTHER_WEIGHT = (
    "In {rows}, a message has a weight other than 0 or 1, and is trained as if it were 1. Set 0 to"
    " leave it out, or repeat the row to make it count for more."
)


def amount(value: Any) -> float | None:
    """The number that a mark stands for, also as a table's cell holds it."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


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
