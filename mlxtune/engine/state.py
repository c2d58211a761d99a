"""What a block carries from one tile to the next.

mlx-lm's blocks keep that state in their `cache` argument. The carriers here stand in for its
caches without writing in place, which makes the state an ordinary, differentiable input and
output of a block.
"""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as caches

from mlxtune.engine.attention import CausalMask
from mlxtune.engine.trees import Arrays


class UnsupportedError(Exception):
    """The model is built in a way that the engine cannot take apart."""


def visible(offset: int, window: int | None) -> int:
    """Count the earlier tokens that the token at `offset` can attend to."""
    return min(offset, window - 1) if window else offset


class KeysValues:
    """An attention cache for the tile that starts at `offset`, with an optional sliding window."""

    def __init__(self, offset: int, window: int | None) -> None:
        self.offset = offset
        self.window = window
        self.keys: mx.array | None = None
        self.values: mx.array | None = None

    def keys_and_values(self) -> tuple[mx.array | None, mx.array | None]:
        return self.keys, self.values

    def make_mask(
        self, width: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str:
        window = window_size or self.window
        earlier = visible(self.offset, self.window)
        passes_window = window and earlier + width > window
        if not return_array and not passes_window:
            return "causal"  # An array would take Metal off its fused attention.
        return CausalMask(width, earlier, window)()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        length = visible(self.offset, self.window) + keys.shape[-2]
        self.offset += keys.shape[-2]
        if self.keys is not None and self.values is not None:
            keys = mx.concatenate([self.keys, keys], axis=-2)
            values = mx.concatenate([self.values, values], axis=-2)
        self.keys, self.values = keys, values
        if length == keys.shape[-2]:
            return keys, values
        return keys[..., -length:, :], values[..., -length:, :]

    def resume(self, state: Arrays, slot: int) -> "KeysValues":
        """Return a copy that holds what `state` has for the block's cache number `slot`."""
        keys_name, values_name = self._names(slot)
        carrier = copy.copy(self)
        carrier.keys = state.get(keys_name)
        carrier.values = state.get(values_name)
        return carrier

    def carried(self, slot: int) -> Arrays:
        """Return what it holds, as the state for the next tile."""
        if self.keys is None or self.values is None:
            return {}
        keys_name, values_name = self._names(slot)
        return {keys_name: self.keys, values_name: self.values}

    def _names(self, slot: int) -> tuple[str, str]:
        stem = f"kv.{self.window or 0}.{slot}"
        return f"{stem}.k", f"{stem}.v"


class Recurrent(caches.ArraysCache):
    """The fixed-size state of a scan or a short convolution."""

    def resume(self, state: Arrays, slot: int) -> "Recurrent":
        carrier = Recurrent(len(self.cache))
        carrier.cache = [state.get(f"scan.{slot}.{i}") for i in range(len(self.cache))]
        return carrier

    def carried(self, slot: int) -> Arrays:
        # A convolution's state is a slice, which would pin the whole tile behind it.
        return {
            f"scan.{slot}.{i}": mx.contiguous(value)
            for i, value in enumerate(self.cache)
            if value is not None
        }


Carrier = KeysValues | Recurrent


def blank_carriers(model: nn.Module, offset: int) -> list[Any]:
    """Make the model's `cache` argument for a tile that starts at `offset`, with no arrays yet."""

    def stand_in(cache: Any) -> Any:
        match type(cache):
            case caches.KVCache | caches.ConcatenateKVCache:
                return KeysValues(offset, None)
            case caches.RotatingKVCache if not cache.keep:
                return KeysValues(offset, cache.max_size)
            case caches.ArraysCache:
                return Recurrent(len(cache.cache))
            case caches.CacheList:
                return [stand_in(part) for part in cache.caches]
        raise UnsupportedError(f"its {type(cache).__name__} cannot be carried between tiles")

    return [stand_in(cache) for cache in caches.make_prompt_cache(model)]


def for_lines(value: mx.array, lines: int) -> mx.array:
    """Repeat what a shared line left for each line that continues it. Their gradients add up."""
    return mx.broadcast_to(value, (lines, *value.shape[1:])) if value.shape[:1] == (1,) else value


def overwritten(state: Arrays) -> Arrays:
    """Return the part of a state that later tiles replace. Keys and values only grow."""
    return {name: value for name, value in state.items() if not name.startswith("kv.")}


def prefix(state: Arrays, tokens: int) -> Arrays:
    """Return views of the first `tokens` keys and values of a state that was never trimmed."""
    return {name: value[..., :tokens, :] for name, value in state.items() if name.startswith("kv.")}


def trimmed(state: Arrays) -> Arrays:
    """Drop the keys and values that have left their sliding window."""

    def trim(name: str, value: mx.array) -> mx.array:
        window = int(name.split(".")[1]) if name.startswith("kv.") else 0
        if not window:
            return value
        length = value.shape[-2]
        return mx.contiguous(value[..., length - visible(length, window) :, :])

    return {name: trim(name, value) for name, value in state.items()}
