"""A row is tokens plus a weight for each token."""

import hashlib
from collections.abc import Callable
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


class RowSet:
    """Rows by index. Their sizes are known without reading them."""

    def __init__(self, rows: list[Row], fetch: Callable[[Row], Row] = lambda row: row) -> None:
        self._rows, self._fetch = rows, fetch
        self.lengths = np.array([len(row.tokens) for row in rows], np.int32)
        self.targets = np.array([row.targets for row in rows], np.int32)
        digest = hashlib.sha256()
        for row in rows:
            digest.update(row.tokens.tobytes() + row.weights.tobytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._fetch(self._rows[index])

    def origin(self, index: int) -> str:
        return self._rows[index].origin
