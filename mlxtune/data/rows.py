"""A row is tokens plus a weight for each token."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Row:
    """`weights[t]` is how much predicting `tokens[t]` counts. Nothing predicts the first."""

    tokens: np.ndarray
    weights: np.ndarray
    origin: str

    @property
    def weight(self) -> float:
        return float(self.weights[1:].sum())

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.weights[1:]))
