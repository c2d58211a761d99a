"""Time the device on one of a model's own blocks, forward and backward, in tiles of any size."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.device import limits, meter
from mlxtune.engine import Batch, Engine
from mlxtune.engine.call import Call
from mlxtune.engine.kernels import suited_kernels, training
from mlxtune.engine.recipes import recipes_for_norms
from mlxtune.engine.seeds import random_stream_restored
from mlxtune.engine.split import Split
from mlxtune.engine.trees import Arrays, trainable, with_cotangents

# A larger tile has more rows of this width, so attention costs the same for each token.
_ROW_TOKENS = 256
_SHORT_TILE_BYTES = 32 * 2**20
_FEWEST_RUNS = 3  # The first also compiles kernels and fetches memory.
_MOST_RUNS = 8
_AGREEING = 1.02  # The second fastest run may take so many times as long as the fastest,
_JITTER_SECONDS = 2e-4  # and this much longer, which is about one wait for the device.


@dataclass(frozen=True)
class Timing:
    """The fastest of several runs of one tile. It `is_steady` if another run has confirmed it."""

    seconds: float
    is_steady: bool
    peak_bytes: int


class BlockTimer:
    """Times a trained block of the kind that the model has most of.

    Each graph is built before the clock starts, because in a step Python works while the device
    does. Other programs only ever slow a run down, so the fastest run counts.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        with random_stream_restored():  # Tracing the model reseeds.
            index = _typical_block(engine.split)
            self._split = engine.split.only([index])
        self._block = engine.split.blocks[index]
        self.kind = _describe(self._block)

    @property
    def block_bytes(self) -> int:
        return meter.tree_bytes(self._block.parameters())

    @property
    def least_bytes(self) -> int:
        """What the shortest tile is taken to need: the gradients, and copies on their way."""
        gradient_bytes = 4 * sum(prod(value.shape) for value in trainable(self._block).values())
        return _SHORT_TILE_BYTES + 3 * gradient_bytes

    @contextmanager
    def running(self, room: int) -> Iterator[None]:
        """Set the model up as for a step, with MLX's memory held to `room` more bytes.

        Afterwards the model, MLX's limits and the random stream are as they were.
        """
        with (
            random_stream_restored(),
            training(self._engine.model, dropout=False),
            suited_kernels(),
            limits.holding(mx.set_memory_limit, meter.active_bytes() + room),
            limits.holding(mx.set_cache_limit, room),
        ):
            try:
                yield
            finally:
                self._engine.loader.release()
                mx.clear_cache()

    def time(self, tile_tokens: int, deadline: float) -> Timing:
        """Run a tile until two runs agree, or until `meter.clock` would pass the `deadline`."""
        mx.clear_cache()  # The buffers of another size are of no use.
        call, hidden = self._prepare(tile_tokens)
        floor = meter.active_bytes() - hidden.nbytes
        mx.reset_peak_memory()
        runs: list[float] = []
        while len(runs) < _FEWEST_RUNS or not _agree(runs):
            if len(runs) == _MOST_RUNS or (runs and meter.clock() + min(runs) > deadline):
                break
            runs.append(self._run(call, hidden))
        return Timing(min(runs), _agree(runs), mx.get_peak_memory() - floor)

    def _prepare(self, tile_tokens: int) -> tuple[Call, mx.array]:
        """Return the block's call for a tile, and an input that spreads over any experts."""
        width = min(tile_tokens, _ROW_TOKENS)
        rows = [np.ones(width + 1, np.int32)] * (tile_tokens // width)
        batch = replace(Batch.pad(rows, rows), has_blank_images=True)
        [embedded], [[call]] = self._split.trace(batch, seed=0)
        hidden = mx.random.normal(embedded.shape, embedded.dtype, key=mx.random.key(0))
        if call.reads_stem:
            self._engine.loader.need(None)
        mx.eval(hidden, call.arguments)
        self._engine.loader.need(self._block)
        return replace(call, is_last=False), hidden

    def _run(self, call: Call, hidden: mx.array) -> float:
        """Return the seconds that the device takes for the block's output and its gradients."""
        [parameters] = self._split.by_block

        def weighted_output(primals: tuple[mx.array, Arrays]) -> mx.array:
            tile, values = primals
            parameters.put(values)
            output, _, _ = call(tile, {}, {})
            outputs.append(output)
            return with_cotangents([output], [hidden])

        outputs: list[mx.array] = []
        with (
            parameters.restored() as values,
            self._split.activations.recomputed(),
            recipes_for_norms(),
        ):
            grads = mx.grad(weighted_output)((hidden, values))
        mx.synchronize()
        began = meter.clock()
        mx.eval(outputs, grads)
        return meter.clock() - began


def _agree(runs: list[float]) -> bool:
    if len(runs) < 2:
        return False
    fastest, second = sorted(runs)[:2]
    return second <= _AGREEING * fastest + _JITTER_SECONDS


def _typical_block(split: Split) -> int:
    """Return a block of the most common kind among those that train and that can run alone."""
    alone = [call.index for call in split.sample()[1] if not call.takes]
    trained = [index for index in alone if index >= split.first_trained]
    kinds = {index: _describe(split.blocks[index]) for index in trained or alone[-1:]}
    counts = Counter(kinds.values())
    return max(kinds, key=lambda index: counts[kinds[index]])


def _describe(block: nn.Module) -> str:
    """Describe what a block's speed depends on: its layers, their sizes, and what trains."""
    layers = sorted({type(module).__name__ for module in block.modules()})
    tensors = [
        (name, value.shape, str(value.dtype)) for name, value in tree_flatten(block.parameters())
    ]
    return ascii((type(block).__module__, layers, sorted(tensors), sorted(trainable(block))))
