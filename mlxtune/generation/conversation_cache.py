"""Keep a model's cache from one turn of a conversation to the next."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlxtune.generation import prefill


class ConversationCache:
    """The cache of the last prompt and its answer, which the next prompt goes on from.

    A chat template may write the last turn otherwise than it was sampled, as when it drops the
    reasoning. Plain attention's cache is then trimmed. A sliding window or a recurrent state cannot
    go back, so a copy of those is kept from where the history is `settled`: the caller sets that to
    the number of the coming prompt's tokens that later prompts will start with too.
    """

    def __init__(self, model: nn.Module) -> None:
        self.settled = 0
        self.needs_copy = not all(map(_can_be_trimmed, make_prompt_cache(model)))
        self.model = model
        self._tokens: list[int] = []
        self._cache: prefill.Cache = []
        self._copy: dict[int, Any] = {}  # By the number of the layer.
        self._copied_at = 0

    @property
    def nbytes(self) -> int:
        states = tree_flatten([layer.state for layer in (*self._cache, *self._copy.values())])
        arrays = {id(state): state for _, state in states if isinstance(state, mx.array)}
        return sum(array.nbytes for array in arrays.values())

    def clear(self) -> None:
        self._tokens, self._cache = [], []
        self._copy, self._copied_at = {}, 0

    def take(self, tokens: list[int], tile_tokens: int) -> prefill.Cache:
        """Return a cache of these tokens, and read only those that are new.

        Nothing counts as kept until `keep` is called, so a failure leaves nothing half written.
        """
        cache, known = self._take_shared_start(tokens)
        settled = min(self.settled, len(tokens))
        if self.needs_copy and settled >= known and settled > self._copied_at:
            self._copy = {}  # This frees the old one before the new one is read.
            prefill.read_on(self.model, cache, tokens[:settled], known, tile_tokens)
            self._copy = {
                number: copy.deepcopy(layer)
                for number, layer in enumerate(cache)
                if not _can_be_trimmed(layer)
            }
            self._copied_at = known = settled
        prefill.read_on(self.model, cache, tokens, known, tile_tokens)
        return cache

    def keep(self, cache: prefill.Cache, tokens: list[int]) -> None:
        """Take back the cache, which has these tokens by now."""
        mx.synchronize()  # Metal reports a failure only here.
        self._cache, self._tokens = cache, tokens

    def _take_shared_start(self, tokens: list[int]) -> tuple[prefill.Cache, int]:
        """Return a cache of as long a start of the tokens as can be had, and its length."""
        cache, kept = self._cache, self._tokens
        self._cache, self._tokens = [], []
        shared = 0
        while shared < min(len(kept), len(tokens)) and kept[shared] == tokens[shared]:
            shared += 1
        if shared < len(kept) and self.needs_copy:
            shared = self._copied_at if self._copied_at <= shared else 0
            for number, layer in self._copy.items():
                cache[number] = copy.deepcopy(layer)
        if not shared:
            self.clear()
            return make_prompt_cache(self.model), 0
        for layer in filter(_can_be_trimmed, cache):
            layer.trim(len(kept) - shared)
        return cache, shared


def _can_be_trimmed(layer: Any) -> bool:
    return type(layer) is KVCache
