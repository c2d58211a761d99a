"""What is predicted for a row, and the columns that it is written to."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlxtune import notices
from mlxtune.errors import format_list
from mlxtune.text import count

_SHOWN_ROWS = 5


@dataclass(frozen=True)
class Answer:
    """A row's result. The `note` says why there is no `prediction`, or why it is incomplete."""

    prediction: str | None = None
    probability: float | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    note: str | None = None

    def filled(self) -> dict[str, Any]:
        """Return the parts that it has."""
        return {part: value for part, value in vars(self).items() if value is not None}


class AddedColumns:
    """The columns that predicting adds to rows that have the columns `taken`.

    Reasoning, tool calls and notes get a column only if some answer has them, so `count` has to
    see every answer before any is written. If a name is taken, all of ours get a number.
    """

    def __init__(self, taken: Collection[Any], is_classifier: bool) -> None:
        self._parts = {"prediction", "probability"} if is_classifier else {"prediction"}
        self._names = _free_names(taken, is_classifier)
        self._unanswered = _SomeRows()
        self._incomplete = _SomeRows()
        if self._names["prediction"] != "prediction":
            notices.warn(
                "column-taken",
                "The rows have a column with the name of one that is added. It stays as it is, and"
                f" the answers go to {self._names['prediction']}.",
            )

    @property
    def names(self) -> dict[str, str]:
        """The column for each part of an answer that is written."""
        return {part: name for part, name in self._names.items() if part in self._parts}

    def count(self, answer: Answer, origin: str) -> None:
        self._parts.update(answer.filled())
        if answer.note:
            rows = self._unanswered if answer.prediction is None else self._incomplete
            rows.add(origin, answer.note)

    def cells(self, answer: Answer) -> dict[str, Any]:
        return {name: getattr(answer, part) for part, name in self.names.items()}

    def warn_of_notes(self) -> None:
        """Say which rows have no prediction, or an incomplete one."""
        kinds = (
            ("rows-unanswered", "no prediction", self._unanswered),
            ("answer-cut", "an incomplete prediction", self._incomplete),
        )
        for key, what, rows in kinds:
            if rows.total:
                notices.warn(
                    key,
                    f"There is {what} for {count(rows.total, 'row')}"
                    f" ({format_list(rows.origins, _SHOWN_ROWS, rows.total)}). The column"
                    f" {self._names['note']} has each reason. The first: {rows.first_note}",
                )


class _SomeRows:
    """Counts rows, and remembers the first few."""

    def __init__(self) -> None:
        self.total = 0
        self.origins: list[str] = []
        self.first_note = ""

    def add(self, origin: str, note: str) -> None:
        self.total += 1
        self.first_note = self.first_note or note
        if len(self.origins) < _SHOWN_ROWS:
            self.origins.append(origin)


def _free_names(taken: Collection[Any], is_classifier: bool) -> Mapping[str, str]:
    """Name a column for each part of an answer. Spreadsheets and SQL ignore a name's case."""
    lowered = {str(name).strip().lower() for name in taken}
    parts = [field.name for field in fields(Answer)]
    if not is_classifier:
        parts.remove("probability")
    for number in itertools.count(1):
        suffix = f"_{number}" if number > 1 else ""
        names = {part: f"prediction{suffix}_{part}" for part in parts}
        names |= {part: part + suffix for part in ("prediction", "probability") if part in parts}
        if lowered.isdisjoint(names.values()):
            break
    return names
