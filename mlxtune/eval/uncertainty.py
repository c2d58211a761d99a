"""Means over rows, and how far their differences could be due to the choice of rows."""

from dataclasses import dataclass

import numpy as np

_Z = 1.96
_EXACT_T = {1: 12.71, 2: 4.30, 3: 3.18}  # By degrees of freedom, where the series is too rough.


@dataclass(frozen=True)
class Column:
    """A figure that is the sum of the rows' `values` over that of their `counts`.

    A row that was not judged has 0 in both.
    """

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, scores: list[float | None]) -> "Column":
        counts = np.array([score is not None for score in scores], float)
        return cls(np.array([score or 0.0 for score in scores]), counts)

    @property
    def mean(self) -> float:
        return float(self.values.sum() / self.counts.sum()) if self.counts.any() else np.nan

    @property
    def influence(self) -> np.ndarray:
        """How much each row moves the mean, to first order."""
        return (self.values - self.mean * self.counts) / (self.counts.sum() or np.nan)

    @property
    def is_binary(self) -> bool:
        return bool(np.isin([self.values, self.counts], (0, 1)).all())


def difference(after: Column, before: Column) -> dict[str, float]:
    """With the `margin` of its 95% confidence interval. Both are over the same rows, in pairs."""
    change, rows = after.mean - before.mean, np.count_nonzero(after.counts + before.counts)
    if rows < 2:
        return {"mean": change, "margin": np.nan}
    with np.errstate(invalid="ignore"):
        variance = np.square(after.influence - before.influence).sum() * rows / (rows - 1)
    if after.is_binary and before.is_binary:
        # One imagined row for each side, as Bonett and Price add, or a few rows that all agree
        # would seem to leave no doubt.
        variance += 2 / (rows + 2) ** 2
    return {"mean": change, "margin": float(_student(int(rows) - 1) * np.sqrt(variance))}


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t distribution, by Fisher's series."""
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    return _EXACT_T.get(freedom, _Z + first / freedom + second / freedom**2)
