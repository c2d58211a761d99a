"""What a step will need, from running a few of its blocks on the real device.

How much a tile holds at once depends on the back end's kernels and on how far it runs ahead, so
that is measured. The rest follows from shapes, and is added.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.engine import Batch, Engine, Plan, Support
from mlxtune.engine.batch import MIN_WIDTH
from mlxtune.engine.head import MAX_POSITIONS
from mlxtune.engine.sweep import lowest_taped
from mlxtune.engine.trees import trainable
from mlxtune.memory import meter
from mlxtune.memory.climb import Cost, Point, Room, Shape, climb

# Without recomputation a step grows by the same amount with each block of a kind. Two probes
# with this many of them give that amount.
_FEW, _MORE = 2, 6


@dataclass(frozen=True)
class _Run:
    peak_bytes: int
    seconds: float


class Probe:
    """All figures are bytes above what is live between steps. No probe needs more than `room`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first = engine.split.first_trained()
        blocks = engine.split.blocks
        self._grad_bytes = [_grad_bytes(trainable(block)) for block in blocks]
        kinds: dict[object, list[int]] = defaultdict(list)
        for index, block in enumerate(blocks):
            kinds[index < self._first, _kind(block)].append(index)
        self._kinds = list(kinds.values())
        self._bytes_per_token = 0
        if engine.support is not Support.WHOLE:
            self._bytes_per_token = engine.split.sample()[0].nbytes // MIN_WIDTH
        self._runs: dict[object, _Run] = {}

    def step(self, plan: Plan, shape: Shape, room: Room) -> Cost:
        plan = replace(plan, part_tokens=None)
        if self._engine.support is Support.WHOLE:
            return climb(partial(self._direct, plan), shape, room, linear=False)
        if not plan.recompute:
            return climb(partial(self._keeping, plan), shape, room, linear=False)
        tiled = self._engine.support is Support.TILES
        blocks = climb(partial(self._recomputing, plan), shape, room, linear=tiled)
        head = self._head(plan, shape, room)
        depth = len(self._grad_bytes)
        hidden, seconds = self._hidden_bytes(shape), blocks.seconds + head.seconds
        if plan.inputs_on_disk:
            return Cost(max(blocks.bytes, head.bytes), seconds, 0, (depth - self._first) * hidden)
        tape = (depth - lowest_taped(self._first, depth)) * hidden
        return Cost(max(blocks.bytes, head.bytes + tape), seconds, tape)

    def score(self, tile_tokens: int, shape: Shape, room: Room) -> Cost:
        def measure(shape: Shape) -> Point:
            run = self._run(self._sample({}), tile_tokens, _few_targets(shape))
            return Point(run.peak_bytes, Cost(run.peak_bytes, 0))

        return climb(measure, shape, room, linear=self._engine.support is Support.TILES)

    def _direct(self, plan: Plan, shape: Shape) -> Point:
        """With no blocks chosen: the head alone, or all of a model that cannot be taken apart."""
        run = self._run([], plan, shape)
        return Point(run.peak_bytes, Cost(run.peak_bytes, run.seconds))

    def _recomputing(self, plan: Plan, shape: Shape) -> Point:
        """The blocks' part. Each kind runs beside the lowest trained block."""
        hidden, first, depth = self._hidden_bytes(shape), self._first, len(self._grad_bytes)
        hidden *= not plan.inputs_on_disk
        lowest = lowest_taped(first, depth)
        measured, peak, seconds = 0, 0, 0.0
        bare = self._run([], plan, replace(shape, targets=0))
        for kind in self._kinds:
            pair = sorted({first, kind[-1]})
            run = self._run(pair, plan, replace(shape, targets=0))
            working = run.peak_bytes - hidden * sum(index >= first for index in pair)
            for index in kind:
                taped = max(1, index + 1 - (lowest if index >= lowest else first))
                above = sum(self._grad_bytes[index + 1 :]) if index >= first else 0
                peak = max(peak, working + taped * hidden + above)
            measured = max(measured, run.peak_bytes)
            share = 1 / len(pair) if kind[-1] >= first else 1 / 4  # A frozen block runs once in 3.
            seconds += max(0, run.seconds - bare.seconds) * share * len(kind)
        return Point(measured, Cost(peak, seconds))

    def _head(self, plan: Plan, shape: Shape, room: Room) -> Cost:
        """The head's part, with the last block's output but without the tape."""
        short = shape
        if self._engine.support is Support.TILES:
            short = replace(
                shape, width=self._engine.tiles(_batch(shape), plan.tile_tokens)[0].width
            )
        short = _few_targets(short)
        cost = climb(partial(self._direct, plan), short, room, linear=True)
        rest = self._hidden_bytes(shape) - self._hidden_bytes(short)
        return Cost(cost.bytes + rest, cost.seconds * shape.targets / short.targets)

    def _keeping(self, plan: Plan, shape: Shape) -> Point:
        """What a block adds is measured with an idle head, whose peak varies from run to run."""
        short, idle, few = _few_targets(shape), replace(shape, targets=1), self._sample({})
        base, whole = self._run(few, plan, idle), self._run(few, plan, short)
        measured, held, block_seconds = whole.peak_bytes, 0.0, base.seconds / len(few)
        seconds = (
            base.seconds + max(0, whole.seconds - base.seconds) * shape.targets / short.targets
        )
        for number, kind in enumerate(self._kinds):
            if len(kind) > _FEW and kind[-1] >= self._first:
                more = self._run(self._sample({number: _MORE}), plan, idle)
                added = min(len(kind), _MORE) - _FEW
                block_seconds = max(0, more.seconds - base.seconds) / added
                held += max(0, more.peak_bytes - base.peak_bytes) / added * (len(kind) - _FEW)
                seconds += block_seconds * (len(kind) - _FEW)
                measured = max(measured, more.peak_bytes)
        frozen = self._first - sum(index < self._first for index in few)
        seconds += frozen * block_seconds / 2
        return Point(measured, Cost(whole.peak_bytes + round(held), seconds, round(held)))

    def _sample(self, counts: dict[int, int]) -> list[int]:
        """The highest blocks of each kind: a few, or as many as `counts` says."""
        chosen = (kind[-counts.get(number, _FEW) :] for number, kind in enumerate(self._kinds))
        return sorted(index for part in chosen for index in part)

    def _hidden_bytes(self, shape: Shape) -> int:
        return shape.positions * self._bytes_per_token

    def _run(self, blocks: Sequence[int], how: Plan | int, shape: Shape) -> _Run:
        """A step under a plan, or scoring with a tile size."""
        key = tuple(blocks), how, shape
        if key not in self._runs:
            engine, batch = self._engine.only(blocks), _batch(shape)
            if isinstance(how, Plan):
                for tile in engine.tiles(batch, how.tile_tokens) if not shape.targets else []:
                    tile.weights[0, 0] = 1  # The head idles, yet each tile has a gradient to carry.
                self._runs[key] = _measure(partial(engine.step, batch, mx.sum, how))
            else:
                self._runs[key] = _measure(partial(engine.score, batch, how))
        return self._runs[key]


def _measure(work: Callable[[], object]) -> _Run:
    mx.clear_cache()
    before = meter.read(settle=True).active_bytes
    mx.reset_peak_memory()
    started = time.perf_counter()
    work()
    return _Run(meter.read().peak_bytes - before, time.perf_counter() - started)


def _batch(shape: Shape) -> Batch:
    tokens = np.ones((shape.rows, shape.width), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    weights.T.flat[: shape.targets] = 1
    return Batch(tokens, tokens, weights)


def _few_targets(shape: Shape) -> Shape:
    """The head works through pieces of one size, and two of them show its peak."""
    return replace(shape, targets=min(shape.targets, shape.positions, 2 * MAX_POSITIONS))


def _grad_bytes(parameters: dict[str, mx.array]) -> int:
    return 4 * sum(parameter.size for parameter in parameters.values())


def _kind(block: nn.Module) -> object:
    """Blocks of a kind have the same shapes and switches, such as a sliding window."""
    shapes = [(name, value.shape) for name, value in tree_flatten(block.parameters())]
    switches = [v for m in block.modules() for v in vars(m).values() if isinstance(v, bool)]
    return type(block), tuple(shapes), tuple(switches), bool(trainable(block))
