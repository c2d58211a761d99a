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

    def to_bytes(self) -> bytes:
        """Four bytes a token: its id if it is trained, and else the complement of that."""
        return np.where(self.weights > 0, self.tokens, ~self.tokens).astype("<i4").tobytes()

    @classmethod
    def from_bytes(cls, stored: bytes, origin: str) -> "Row":
        signed = np.frombuffer(stored, "<i4")
        return cls(np.where(signed < 0, ~signed, signed), (signed >= 0).astype(np.float32), origin)
