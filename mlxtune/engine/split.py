"""Take any mlx-lm model apart into stem, blocks and tail, while keeping its own forward.

Masks, scales and tails differ too much between architectures to be rebuilt here. Instead the
model is called as usual while its blocks are intercepted. MLX is lazy, so the parts of that
call which nobody asks for are never computed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from mlxtune.engine.state import Carrier, UnsupportedError, blank_carriers
from mlxtune.engine.trees import Arrays, trainable

_HIDDEN = object()  # Marks the place of the hidden state among a block's arguments.
_CONSTANT = mx.array | Carrier | str | int | float | None


@dataclass(frozen=True)
class Call:
    """One block on one tile: a function from (hidden, state) to (hidden, state)."""

    block: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    offset: int
    seed: int

    def __call__(self, hidden: mx.array, state: Arrays) -> tuple[mx.array, Arrays]:
        carriers: list[Carrier] = []

        def fill(leaf: Any) -> Any:
            if leaf is _HIDDEN:
                return mx.array(hidden)  # A second handle: some blocks assign in place.
            if isinstance(leaf, Carrier):
                carriers.append(leaf.resume(state, len(carriers)))
                return carriers[-1]
            return leaf

        args, kwargs = tree_map(fill, self.arguments)
        mx.random.seed(self.seed)  # A recomputation draws the same dropout masks.
        output = self.block(*args, **kwargs)
        if not isinstance(output, mx.array):
            raise UnsupportedError("its blocks return more than the hidden state")
        carried = [carrier.carried(slot) for slot, carrier in enumerate(carriers)]
        return output, {name: value for part in carried for name, value in part.items()}


class Split:
    """A model seen as `tail(blocks(stem(tokens)))`, with all its blocks or `only` some."""

    def __init__(self, model: nn.Module, only: Sequence[int] | None = None) -> None:
        self.model = model
        self._layers: list[nn.Module] = list(model.layers)
        self._chosen = range(len(self._layers)) if only is None else only
        paths = {id(module): path for path, module in model.named_modules()}
        self._prefixes = tuple(f"{paths[id(block)]}." for block in self._layers)
        self.blocks = [self._layers[index] for index in self._chosen]
        self.prefixes = [self._prefixes[index] for index in self._chosen]

    def outer_parameters(self) -> Arrays:
        """What trains outside the blocks: in the stem, the tail or, when tied, both."""
        return {k: v for k, v in trainable(self.model).items() if not k.startswith(self._prefixes)}

    def inner_parameters(self) -> Arrays:
        inside = tuple(self.prefixes)
        return {k: v for k, v in trainable(self.model).items() if k.startswith(inside)}

    def first_trained(self) -> int:
        """The backward pass ends at this block."""
        if self.outer_parameters():
            return 0
        return next((i for i, b in enumerate(self.blocks) if trainable(b)), len(self.blocks))

    def stem(
        self, tokens: np.ndarray, offset: int, carry: bool, seed: int
    ) -> tuple[mx.array, list[Call]]:
        """The lazy input of the first block for one tile, and the call that each block gets."""
        calls: list[Call] = []
        inputs: list[mx.array] = []

        def record(block: nn.Module, *args: Any, **kwargs: Any) -> mx.array:
            if len(calls) == len(self._layers) or block is not self._layers[len(calls)]:
                raise UnsupportedError("it does not call each block once, in order")
            hidden = inputs[-1] if inputs else _first_hidden([*args, *kwargs.values()], tokens)
            arguments = _mark((args, kwargs), hidden)
            calls.append(Call(block, arguments, offset, derive(seed, offset, len(calls))))
            if not inputs:
                # NaN, so that any use of a block's output that bypasses us fails the check.
                inputs.extend([hidden, mx.full(hidden.shape, mx.nan, hidden.dtype)])
            return inputs[-1]

        carriers = blank_carriers(self.model, offset) if carry else None
        mx.random.seed(derive(seed, offset))
        with _intercept(self._layers, record):
            self.model(mx.array(tokens), cache=carriers)
        if len(calls) < len(self._layers):
            raise UnsupportedError("it does not call each block once, in order")
        return inputs[0], [calls[index] for index in self._chosen]

    def tail(self, hidden: mx.array) -> mx.array:
        """Logits (n, vocabulary) from the last block's output at any n positions."""
        with _intercept(self._layers, lambda *_, **__: mx.array(hidden)[None]):
            return self.model(mx.zeros((1, hidden.shape[0]), mx.int32)).squeeze(0)


def derive(*numbers: int) -> int:
    """A seed for MLX from a few integers."""
    return hash(numbers) % 2**63


def _first_hidden(arguments: list[Any], tokens: np.ndarray) -> mx.array:
    for value in arguments:
        if isinstance(value, mx.array) and value.ndim > 2 and value.shape[:2] == tokens.shape:
            return value
    raise UnsupportedError("its hidden state is not laid out by row and position")


def _mark(arguments: Any, hidden: mx.array) -> Any:
    found = []

    def mark(leaf: Any) -> Any:
        if leaf is hidden:
            found.append(leaf)
            return _HIDDEN
        if not isinstance(leaf, _CONSTANT):
            raise UnsupportedError(f"its blocks share a {type(leaf).__name__}")
        return leaf

    marked = tree_map(mark, arguments)
    if not found:
        raise UnsupportedError("it changes the hidden state between blocks")
    return marked


@cache
def _intercepting(cls: type) -> type:
    def call(block: Any, *args: Any, **kwargs: Any) -> Any:
        return block.__dict__["_handler"](block, *args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call})


@contextmanager
def _intercept(blocks: list[nn.Module], handler: Callable[..., mx.array]) -> Iterator[None]:
    """Send calls of these blocks to `handler`.

    Each instance briefly gets a subclass of its own class, so attributes, `isinstance` and
    parameter names hold, and no class that other models use is touched.
    """
    classes: list[type] = [type(block) for block in blocks]
    try:
        for block, cls in zip(blocks, classes, strict=True):
            block.__dict__["_handler"] = handler
            object.__setattr__(block, "__class__", _intercepting(cls))
        yield
    finally:
        for block, cls in zip(blocks, classes, strict=True):
            object.__setattr__(block, "__class__", cls)
            block.__dict__.pop("_handler", None)
