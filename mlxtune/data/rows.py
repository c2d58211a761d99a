"""A row is tokens plus a weight for each token. A preference pair has a second, rejected side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# What stands between a stored pair's sides, by `scores_prompt`. No token is stored as these.
_SEPARATORS = (-(2**31), 1 - 2**31)


@dataclass(frozen=True)
class Row:
    """`weights[t]` is how much predicting `tokens[t]` counts. Nothing predicts the first.

    If a pair `scores_prompt`, the loss also gets the sum over its chosen side's other tokens.
    """

    tokens: np.ndarray
    weights: np.ndarray
    origin: str
    rejected: "Row | None" = None
    scores_prompt: bool = False

    @property
    def sides(self) -> list["Row"]:
        """Each is a sequence for the model to read."""
        if not self.rejected:
            return [self]
        return [Row(self.tokens, self.weights, self.origin), self.rejected]

    @property
    def length(self) -> int:
        return max(len(side.tokens) for side in self.sides)

    @property
    def size(self) -> int:
        """Its length as stored."""
        return sum(len(side.tokens) + 1 for side in self.sides) - 1

    @property
    def weight(self) -> float:
        return float(self.weights[1:].sum())

    @property
    def targets(self) -> int:
        return sum(int(np.count_nonzero(side[..., 1:])) for side in self.readings())

    def readings(self) -> list[np.ndarray]:
        """For each side, the weights of each sum that the loss wants, (sums, length)."""
        own = [side.weights[None] for side in self.sides]
        if not self.scores_prompt:
            return own
        return [np.vstack([own[0], own[0] == 0]), np.vstack([own[1], 0 * own[1]])]

    def to_bytes(self) -> bytes:
        """Four bytes a token: its id if it is trained, and else the complement of that."""
        signed = (np.where(side.weights > 0, side.tokens, ~side.tokens) for side in self.sides)
        separator = np.array(_SEPARATORS[self.scores_prompt], "<i4").tobytes()
        return separator.join(side.astype("<i4").tobytes() for side in signed)

    @classmethod
    def from_bytes(cls, stored: bytes, origin: str) -> "Row":
        signed = np.frombuffer(stored, "<i4")
        if signed[at := int(signed.argmin())] in _SEPARATORS:
            chosen, rejected = (
                cls.from_bytes(s, origin) for s in (stored[: 4 * at], stored[4 * at + 4 :])
            )
            return cls(
                chosen.tokens, chosen.weights, origin, rejected, bool(signed[at] == _SEPARATORS[1])
            )
        return cls(np.where(signed < 0, ~signed, signed), (signed >= 0).astype(np.float32), origin)


def sequences(rows: Sequence[Row]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The tokens and weights of all their sides, for the engine."""
    tokens = [side.tokens for row in rows for side in row.sides]
    return tokens, [weights for row in rows for weights in row.readings()]
