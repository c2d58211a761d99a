"""What a model has read of one sequence, which its next prompt goes on from."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache

from mlxtune.generation.shared_keys import Slots

Cache = list[Any]
"""One of mlx-lm's caches for each layer, or None for a layer whose keys are in a pool."""


class ConversationCache:
    """The cache of one sequence's `tokens`: its own `layers`, and its `slots` in a pool.

    While the sequence is in a batch, the batch has its layers and no tokens count as kept. So a
    failure leaves nothing half written.

    A chat template may write the last turn otherwise than it was sampled, as when it drops the
    reasoning. Plain attention's cache is then trimmed. A sliding window or a recurrent state cannot
    go back, so a copy of those is kept from where the history is `settled`: that is the number of
    the coming prompt's tokens that later prompts will start with too.
    """

    def __init__(self) -> None:
        self.settled = 0
        self.tokens: list[int] = []
        self.layers: Cache = []
        self.slots: Slots | None = None
        self.copied_at = 0
        self._copy: dict[int, Any] = {}  # By the number of the layer.

    @property
    def nbytes(self) -> int:
        """The size of all but its slots."""
        return bytes_of([*self.layers, *self._copy.values()])

    def clear(self) -> None:
        self.tokens = []
        self.layers = []
        self.slots = None
        self.drop_copy()

    def drop_copy(self) -> None:
        self._copy = {}
        self.copied_at = 0

    def make_copy(self) -> None:
        """Copy the layers that could not come back to this point."""
        self._copy = {
            number: copy.deepcopy(layer)
            for number, layer in enumerate(self.layers)
            if not can_be_trimmed(layer)
        }
        self.copied_at = len(self.tokens)

    def rewind(self, tokens: list[int]) -> None:
        """Keep as long a start of these tokens as can be had."""
        length = common_length(self.tokens, tokens)
        if length < len(self.tokens) and not all(map(can_be_trimmed, self.layers)):
            length = self.copied_at if self.copied_at <= length else 0
            for number, layer in self._copy.items():
                self.layers[number] = copy.deepcopy(layer)
        if not length:
            self.clear()
            return
        for layer in self.layers:
            if type(layer) is KVCache:
                layer.trim(len(self.tokens) - length)
        if self.slots:
            self.slots = self.slots.start(length)
        self.tokens = self.tokens[:length]


def can_be_trimmed(layer: Any) -> bool:
    return layer is None or type(layer) is KVCache


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both begin."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.array(first[:length]) != np.array(second[:length]))
    return int(differences[0]) if len(differences) else length


def arrays_of(layers: Cache) -> list[mx.array]:
    states = tree_flatten([layer.state for layer in layers if layer is not None])
    return list({id(x): x for _, x in states if isinstance(x, mx.array)}.values())


def bytes_of(layers: Cache) -> int:
    return sum(array.nbytes for array in arrays_of(layers))
