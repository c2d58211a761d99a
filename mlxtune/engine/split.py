"""Take any mlx-lm model apart into stem, blocks and tail, while keeping its own forward.

Masks, scales and tails differ too much between architectures to be rebuilt here. Instead the
model is called as usual while its blocks are intercepted. MLX is lazy, so the parts of that
call which nobody asks for are never computed.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from operator import methodcaller
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlxtune.engine.activations import Activations
from mlxtune.engine.attention import causal_mask_of
from mlxtune.engine.batch import Batch
from mlxtune.engine.call import HIDDEN, Call, Link
from mlxtune.engine.modality import ImageInputs, forward, modality_of
from mlxtune.engine.neftune import noisy_embeddings
from mlxtune.engine.patches import intercept, original
from mlxtune.engine.seeds import derive_seed
from mlxtune.engine.state import Carrier, KeysValues, UnsupportedError, blank_carriers
from mlxtune.engine.tile import MIN_WIDTH, Tile
from mlxtune.engine.trees import Parameters, trainable

_CONSTANT = mx.array | Carrier | Link | str | int | float | None
_OUT_OF_ORDER = "it does not call each block once, in order"


class Split:
    """A model seen as `tail(blocks(stem(tokens)))`.

    If it `skips`, the last block has an output only at the positions that need one.
    """

    def __init__(self, model: nn.Module, skips: bool = False) -> None:
        self.model = model
        self._skips = skips
        self._layers: list[nn.Module] = list(model.layers)
        self.chosen = list(range(len(self._layers)))
        self.activations = Activations(model)
        paths = {id(module): path for path, module in model.named_modules()}
        self._prefixes = tuple(f"{paths[id(block)]}." for block in self._layers)
        self._known_outputs: dict[bool, list[Any]] = {}
        self.find_parameters()

    def find_parameters(self) -> None:
        """Look up what the model trains. Call it again after freezing or unfreezing anything."""
        self._choose(Parameters(self.model))

    def is_current(self) -> bool:
        """Tell whether the model still trains the parameters that were found in it."""
        known = self.parameters.get()
        current = trainable(self.model)
        return known.keys() == current.keys() and all(
            current[name] is known[name] for name in known
        )

    def only(self, indices: Sequence[int]) -> "Split":
        """Return a split with just these blocks, and those whose keys they share."""
        sources = (link.block for i in indices for link in self._takes[i])
        part = copy.copy(self)
        part.chosen = sorted({*indices, *sources})
        part._choose(self.parameters)
        return part

    def _choose(self, among: Parameters) -> None:
        inside = tuple(self._prefixes[index] for index in self.chosen)
        # What trains outside the blocks: in the stem, the tail or, when tied, both.
        self.outer = among.where(lambda name: not name.startswith(self._prefixes))
        self.by_block = [among.where(methodcaller("startswith", start)) for start in inside]
        self.parameters = among.where(
            lambda name: name.startswith(inside) or not name.startswith(self._prefixes)
        )

    @property
    def blocks(self) -> list[nn.Module]:
        return [self._layers[index] for index in self.chosen]

    @property
    def first_trained(self) -> int:
        """The block at which the backward pass ends."""
        if self.outer:
            return 0
        for index, parameters in enumerate(self.by_block):
            if parameters:
                return index
        return len(self.chosen)

    def trace(self, batch: Batch, seed: int) -> tuple[list[mx.array], list[Sequence[Call]]]:
        """Return the first block's lazy input for each tile, and the calls by block and tile."""
        tiles = zip(batch.tiles, modality_of(self.model).inputs_of(batch), strict=True)
        traces = [self._stem(batch, tile, images, seed) for tile, images in tiles]
        grid: list[Sequence[Call]] = list(zip(*(calls for _, calls in traces), strict=True))
        if grid and self._skips:
            grid[-1] = [replace(call, is_last=True) for call in grid[-1]]
        return [hidden for hidden, _ in traces], grid

    def sample(self) -> tuple[mx.array, list[Call]]:
        """Trace one row of `MIN_WIDTH` tokens, whose lazy input and calls are only looked at."""
        batch = Batch.pad([np.ones(1)], [np.ones(1)])
        [images] = modality_of(self.model).inputs_of(batch)
        return self._stem(batch, batch.tiles[0], images, seed=0)

    def windows(self) -> list[tuple[int | None, ...]]:
        """Return the sliding window of each block's attention caches. The model must have tiles."""
        batch = Batch.pad([np.ones(1)], [np.ones(1)])
        [images] = modality_of(self.model).inputs_of(batch)
        _, calls = self._stem(batch, replace(batch.tiles[0], is_continued=True), images, seed=0)
        caches = (_attention_caches(call.arguments) for call in calls)
        return [tuple(cache.window for cache in of_block) for of_block in caches]

    @cached_property
    def _takes(self) -> list[tuple[Link, ...]]:
        return [call.takes for call in self.sample()[1]]

    def _stem(
        self, batch: Batch, tile: Tile, images: ImageInputs | None, seed: int
    ) -> tuple[mx.array, list[Call]]:
        """Run the model on one tile, and record the calls of its blocks in place of making them."""
        tokens = tile.inputs
        calls: list[Call] = []
        inputs: list[mx.array] = []
        outputs = self._outputs(carry=not tile.is_alone)
        self._outputs(carry=False)  # For the tail, which must not disturb a seeded stream then.
        carriers = None if tile.is_alone else blank_carriers(self.model, tile.offset)

        def record(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            index = len(calls)
            if index == len(self._layers) or block is not self._layers[index]:
                raise UnsupportedError(_OUT_OF_ORDER)
            hidden = inputs[-1] if inputs else _first_hidden([*args, *kwargs.values()], tokens)
            arguments, takes = _mark((args, kwargs), hidden)
            call = Call(
                block=block,
                index=index,
                arguments=arguments,
                takes=takes,
                gives=tuple(link for link in _links(outputs[index]) if link.block == index),
                tile=tile,
                seed=derive_seed(seed, tile.number, index),
                activations=self.activations,
                images=images,
            )
            calls.append(call)
            if not inputs:
                # NaN, so that any use of a block's output that bypasses us fails the check.
                inputs.extend([hidden, mx.full(hidden.shape, mx.nan, hidden.dtype)])
            return _returning(outputs[index], inputs[-1])

        # Features for later blocks are added by their calls, and a given input needs none.
        stem_images = None
        if images:
            embedded = None if batch.hidden else images.embedded
            stem_images = replace(images, added=(), embedded=embedded)
        mx.random.seed(derive_seed(seed, tile.number))
        with intercept(self._layers, record), noisy_embeddings(self.model, batch, tile):
            forward(self.model, tokens, carriers, stem_images)
        if len(calls) < len(self._layers):
            raise UnsupportedError(_OUT_OF_ORDER)
        return inputs[0], [calls[index] for index in self.chosen]

    def tail(self, hidden: mx.array) -> mx.array:
        """Return logits (n, vocabulary) from the last block's output at any n positions."""
        outputs = iter(self._outputs(carry=False))
        with intercept(self._layers, lambda *_, **__: _returning(next(outputs), hidden[None])):
            return self.model(mx.zeros((1, hidden.shape[0]), mx.int32)).squeeze(0)

    def _outputs(self, carry: bool) -> list[Any]:
        """Return the pattern of each block's outputs, from a forward that is never evaluated."""
        if carry not in self._known_outputs:
            carriers = blank_carriers(self.model, 0) if carry else None
            traffic: list[tuple[Any, Any]] = []

            def observe(block: Any, *args: Any, **kwargs: Any) -> Any:
                output = original(block, *args, **kwargs)
                traffic.append(((args, kwargs), output))
                return output

            with intercept(self._layers, observe):
                self.model(mx.ones((1, MIN_WIDTH), mx.int32), cache=carriers)
            if len(traffic) != len(self._layers):
                raise UnsupportedError(_OUT_OF_ORDER)
            self._known_outputs[carry] = _patterns(traffic, carriers)
        return self._known_outputs[carry]


def _attention_caches(carriers: Any) -> list[KeysValues]:
    return [leaf for _, leaf in tree_flatten(carriers) if isinstance(leaf, KeysValues)]


def _patterns(traffic: list[tuple[Any, Any]], carriers: Any) -> list[Any]:
    """Describe each block's outputs: `HIDDEN` first, and a `Link` for what later blocks take."""
    taken = {id(leaf) for arguments, _ in traffic for _, leaf in tree_flatten(arguments)}
    windows = {
        id(array): cache.window
        for cache in _attention_caches(carriers)
        for array in (cache.keys, cache.values)
    }
    links: dict[int, Link] = {}

    def pattern(block: int, output: Any) -> Any:
        numbers = itertools.count()

        def describe(leaf: Any) -> Any:
            number = next(numbers)
            if number == 0:
                return HIDDEN
            if not isinstance(leaf, mx.array):
                return leaf
            link = Link(block, number, id(leaf) in windows, windows.get(id(leaf)))
            return links.setdefault(id(leaf), link) if id(leaf) in taken else None

        return tree_map(describe, output)

    return [pattern(block, output) for block, (_, output) in enumerate(traffic)]


def _returning(pattern: Any, hidden: mx.array) -> Any:
    return tree_map(lambda leaf: hidden if leaf is HIDDEN else leaf, pattern)


def _links(tree: Any) -> tuple[Link, ...]:
    return tuple(dict.fromkeys(leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, Link)))


def _first_hidden(arguments: list[Any], tokens: np.ndarray) -> mx.array:
    for value in arguments:
        if isinstance(value, mx.array) and value.ndim > 2 and value.shape[:2] == tokens.shape:
            return value
    raise UnsupportedError("its hidden state is not laid out by row and position")


def _mark(arguments: Any, hidden: mx.array) -> tuple[Any, tuple[Link, ...]]:
    """Put `HIDDEN` in place of the hidden state, and its `CausalMask` in place of each mask.

    Kept as arrays, the masks of all tiles would add up to the length squared. Also returns the
    links that the arguments hold.
    """
    found = []
    links = []

    def mark(leaf: Any) -> Any:
        if leaf is hidden:
            found.append(leaf)
            return HIDDEN
        if not isinstance(leaf, _CONSTANT):
            raise UnsupportedError(f"its blocks share a {type(leaf).__name__}")
        if isinstance(leaf, Link):
            links.append(leaf)
        return causal_mask_of(leaf) or leaf

    marked = tree_map(mark, arguments)
    if not found:
        raise UnsupportedError("it changes the hidden state between blocks")
    return marked, tuple(dict.fromkeys(links))
