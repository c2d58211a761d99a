"""A padded batch, and how it is cut into tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

# Metal's attention has no backward for 8 queries or fewer, and one token is the decoding path.
MIN_WIDTH = 9


@dataclass(frozen=True)
class Batch:
    """Three arrays of shape (rows, width). Position t reads `inputs` and predicts `targets`."""

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    @classmethod
    def pad(cls, tokens: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> Self:
        """Join rows of any lengths. Padding is on the right, so a causal model needs no mask."""
        shape = (len(tokens), max(MIN_WIDTH + 1, *map(len, tokens)))
        ids, scales = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for row, (row_tokens, row_weights) in enumerate(zip(tokens, weights, strict=True)):
            ids[row, : len(row_tokens)] = row_tokens
            scales[row, : len(row_tokens)] = row_weights
        return cls(ids[:, :-1], ids[:, 1:], scales[:, 1:])

    @property
    def rows(self) -> int:
        return self.inputs.shape[0]

    @property
    def width(self) -> int:
        return self.inputs.shape[1]

    def tiles(self, tile_tokens: int) -> list["Batch"]:
        edges = tile_edges(self.rows, self.width, tile_tokens)
        return [
            Batch(self.inputs[:, a:b], self.targets[:, a:b], self.weights[:, a:b])
            for a, b in pairwise(edges)
        ]


def tile_edges(rows: int, width: int, tile_tokens: int) -> list[int]:
    """Cut along time. A tile spans all rows, and a remainder too short to run joins the last."""
    stride = max(MIN_WIDTH, tile_tokens // rows)
    return [*range(0, width - MIN_WIDTH + 1, stride), width]
