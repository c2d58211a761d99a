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
from mlxtune.engine.batch import MIN_WIDTH, Tile
from mlxtune.engine.head import MAX_POSITIONS
from mlxtune.engine.sweep import lowest_taped
from mlxtune.engine.trees import trainable
from mlxtune.memory import meter
from mlxtune.memory.climb import Cost, Point, Room, Shape, climb

# Without recomputation a step grows by the same amount with each block of a kind. Two probes
# with this many of them give that amount.
_FEW, _MORE = 2, 6
_ENOUGH_TARGETS = 2 * MAX_POSITIONS  # The head works in pieces, and two of them show its peak.


@dataclass(frozen=True)
class _Run:
    peak_bytes: int
    seconds: float
    targets: int


class Probe:
    """All figures are bytes above what is live between steps. No probe needs more than `room`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first = engine.split.first_trained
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
        plan = replace(plan, part_tokens=None, keep_tokens=0)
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
            run = self._run(self._sample({}), tile_tokens, shape, _ENOUGH_TARGETS)
            return Point(run.peak_bytes, Cost(run.peak_bytes, 0))

        return climb(measure, shape, room, linear=self._engine.support is Support.TILES)

    def _direct(self, plan: Plan, shape: Shape) -> Point:
        """With no blocks chosen: the head alone, or all of a model that cannot be taken apart."""
        run = self._run([], plan, shape, shape.positions)
        return Point(run.peak_bytes, Cost(run.peak_bytes, run.seconds))

    def _recomputing(self, plan: Plan, shape: Shape) -> Point:
        """The blocks' part. Each kind runs beside the lowest trained block."""
        hidden, first, depth = self._hidden_bytes(shape), self._first, len(self._grad_bytes)
        hidden *= not plan.inputs_on_disk
        lowest = lowest_taped(first, depth)
        measured, peak, seconds = 0, 0, 0.0
        bare = self._run([], plan, shape, None)
        for kind in self._kinds:
            pair = sorted({first, kind[-1]})
            run = self._run(pair, plan, shape, None)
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
            tiles = self._engine.cut(self._batch(shape), plan.tile_tokens).tiles
            largest = max(tiles, key=lambda tile: tile.inputs.size)
            short = Shape(largest.lines, largest.width, shape.targets)
        targets = min(short.targets, short.positions, _ENOUGH_TARGETS)
        short = Shape(short.rows, short.width, targets, short.shared)
        cost = climb(partial(self._direct, plan), short, room, linear=True)
        rest = self._hidden_bytes(shape) - self._hidden_bytes(short)
        return Cost(cost.bytes + rest, cost.seconds * shape.targets / short.targets)

    def _keeping(self, plan: Plan, shape: Shape) -> Point:
        """What a block adds is measured with an idle head, whose peak varies from run to run."""
        few = self._sample({})
        base, whole = self._run(few, plan, shape, 1), self._run(few, plan, shape, _ENOUGH_TARGETS)
        measured, held, block_seconds = whole.peak_bytes, 0.0, base.seconds / len(few)
        seconds = (
            base.seconds + max(0, whole.seconds - base.seconds) * shape.targets / whole.targets
        )
        for number, kind in enumerate(self._kinds):
            if len(kind) > _FEW and kind[-1] >= self._first:
                more = self._run(self._sample({number: _MORE}), plan, shape, 1)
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

    def _run(self, blocks: Sequence[int], how: Plan | int, shape: Shape, head: int | None) -> _Run:
        """A step under a plan, or scoring with a tile size.

        The head scores only so many positions of a tile, though the last block serves them all.
        With None it idles, and the last block stands for any other.
        """
        key = tuple(blocks), how, shape, head
        if key not in self._runs:
            engine, batch = self._engine.only(blocks), self._batch(shape)
            if head is None and isinstance(how, Plan):
                tiles = engine.cut(batch, how.tile_tokens).tiles
                batch = replace(batch, tiles=[_all_needed(tile) for tile in tiles])
            batch = replace(batch, tiles=[_scoring(tile, head or 1) for tile in batch.tiles])
            if isinstance(how, Plan):
                cost = _measure(partial(engine.step, batch, mx.sum, how))
            else:
                cost = _measure(partial(engine.score, batch, how))
            scored = sum(min(head or 1, int(tile.needed.sum())) for tile in batch.tiles)
            self._runs[key] = _Run(*cost, scored)
        return self._runs[key]

    def _batch(self, shape: Shape) -> Batch:
        """The real one if it is known. Otherwise rows are trained at their ends."""
        if shape.batch:
            return shape.batch
        tokens = np.ones((shape.rows, shape.width + 1), np.int32)
        weights = np.zeros(tokens.shape, np.float32)
        weights[:, ::-1].T.flat[: shape.targets] = 1
        return _with_prefix(tokens, weights, shape.shared)


def _with_prefix(tokens: np.ndarray, weights: np.ndarray, shared: int) -> Batch:
    shared, rows = min(shared, tokens.shape[1] - 1 - MIN_WIDTH), range(len(tokens))
    if shared < MIN_WIDTH:
        return Batch.pad(list(tokens), list(weights))
    first = Tile.of([tokens[0, : shared + 1]], list(weights[:, : shared + 1]), rows)
    first = replace(first, is_continued=True)
    rest = Tile.of(list(tokens[:, shared:]), list(weights[:, shared:]), rows)
    return Batch(
        [first, replace(rest, number=1, segment=1, parent=first, offset=shared)], len(rows)
    )


def _all_needed(tile: Tile) -> Tile:
    return replace(tile, needed=np.ones_like(tile.needed), weights=np.ones_like(tile.weights))


def _scoring(tile: Tile, count: int) -> Tile:
    wanted = tile.needed & (tile.needed.cumsum().reshape(tile.needed.shape) <= count)
    return replace(tile, weights=tile.weights * np.resize(wanted, tile.weights.shape))


def _measure(work: Callable[[], object]) -> tuple[int, float]:
    mx.clear_cache()
    before = meter.read(settle=True).active_bytes
    mx.reset_peak_memory()
    started = time.perf_counter()
    work()
    return meter.read().peak_bytes - before, time.perf_counter() - started


def _grad_bytes(parameters: dict[str, mx.array]) -> int:
    return 4 * sum(parameter.size for parameter in parameters.values())


def _kind(block: nn.Module) -> object:
    """Blocks of a kind have the same shapes and switches, such as a sliding window."""
    shapes = [(name, value.shape) for name, value in tree_flatten(block.parameters())]
    switches = [v for m in block.modules() for v in vars(m).values() if isinstance(v, bool)]
    return type(block), tuple(shapes), tuple(switches), bool(trainable(block))
