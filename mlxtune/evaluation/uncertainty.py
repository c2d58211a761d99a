"""Means over rows, and how far their differences could be due to the choice of rows."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

_Z = 1.96  # The 97.5% point of the normal distribution.
_EXACT_T = {1: 12.71, 2: 4.30, 3: 3.18}  # By degrees of freedom, where the series is too rough.


class Figure(Protocol):
    """A `mean` over rows, and the `influence` of each row on it."""

    @property
    def mean(self) -> float: ...

    @property
    def influence(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Column:
    """A figure that is the sum of the rows' `values` over that of their `counts`.

    A row that was not judged has 0 in both.
    """

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, scores: list[float | None]) -> "Column":
        """Make a column of one score for each row, with None for a row that was not judged."""
        counts = np.array([score is not None for score in scores], float)
        return cls(np.array([score or 0.0 for score in scores]), counts)

    def among(self, other: "Column") -> "Column":
        """Leave out the rows that were not judged in the `other` column."""
        is_judged = other.counts > 0
        return Column(self.values * is_judged, self.counts * is_judged)

    @property
    def mean(self) -> float:
        return float(self.values.sum() / self.counts.sum()) if self.counts.any() else np.nan

    @property
    def influence(self) -> np.ndarray:
        """How much each row moves the mean, to first order."""
        return (self.values - self.mean * self.counts) / (self.counts.sum() or np.nan)


def difference(after: Column, before: Column) -> dict[str, float]:
    """Return the `mean` difference over the same rows, and the `margin` of its 95% interval.

    An accuracy's interval is not symmetric, so it also gets its `low` and `high` ends. Its margin
    is the distance to the end that lies towards 0.
    """
    change = after.mean - before.mean
    rows = int(np.count_nonzero(after.counts + before.counts))
    if rows < 2 or np.isnan(change):
        return {"mean": change, "margin": np.nan}
    if not _are_accuracies(after, before):
        margin = _t_quantile(rows - 1) * np.sqrt(_variance(after, before, rows))
        return {"mean": change, "margin": float(margin)}
    if np.array_equal(after.counts, before.counts):
        return _within_one(change, *_bonett_price(after.values - before.values, rows))
    return difference_of_shares(after, before, rows)  # The rows are not all pairs.


def difference_of_shares(after: Figure, before: Figure, rows: int) -> dict[str, float]:
    """Return what `difference` does, for any figure between 0 and 1, such as a macro F1.

    Two imagined rows keep a doubt where all real ones agree.
    """
    change = after.mean - before.mean
    if rows < 2:
        return {"mean": change, "margin": np.nan}
    margin = _t_quantile(rows - 1) * np.sqrt(_variance(after, before, rows) + 2 / (rows + 2) ** 2)
    return _within_one(change, change - margin, change + margin)


def _variance(after: Figure, before: Figure, rows: int) -> float:
    """Return the variance of the difference between two figures over the same rows."""
    with np.errstate(invalid="ignore"):
        return float(np.square(after.influence - before.influence).sum() * rows / (rows - 1))


def _within_one(change: float, low: float, high: float) -> dict[str, float]:
    low = max(-1.0, float(low))
    high = min(1.0, float(high))
    margin = change - low if change >= 0 else high - change
    return {"mean": change, "margin": margin, "low": low, "high": high}


def _are_accuracies(after: Column, before: Column) -> bool:
    """Tell whether all rows score 0 or 1. As GRPO's loss, such a score is 0 or -1."""
    values = {*after.values, *before.values}
    counts = {*after.counts, *before.counts}
    return counts <= {0, 1} and (values <= {0, 1} or values <= {0, -1})


def _bonett_price(changes: np.ndarray, rows: int) -> tuple[float, float]:
    """Return the interval of a difference between paired shares, after Bonett and Price.

    They add one imagined gain and one loss, or a few rows that all agree would leave no doubt.
    """
    gains = (np.count_nonzero(changes > 0) + 1) / (rows + 2)
    losses = (np.count_nonzero(changes < 0) + 1) / (rows + 2)
    centre = gains - losses
    margin = _Z * np.sqrt((gains + losses - centre**2) / (rows + 2))
    return centre - margin, centre + margin


def _t_quantile(freedom: int) -> float:
    """Return the 97.5% point of Student's t distribution, by Fisher's series."""
    first = (_Z**3 + _Z) / 4
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    return _EXACT_T.get(freedom, _Z + first / freedom + second / freedom**2)
