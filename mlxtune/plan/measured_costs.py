"""What a step will need, from running a few of its blocks on the real device.

How much a launch holds depends on the back end's kernels and on how far it runs ahead, so that
is measured: for each stage of one block of each kind. `stages.add_up` makes the step of them.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.device import meter
from mlxtune.engine import Batch, Engine, Plan, Scorer, Support, WeightLoader
from mlxtune.engine.kernels import training
from mlxtune.engine.pace import Stage
from mlxtune.engine.scorer import piece_positions
from mlxtune.engine.tile import MIN_WIDTH, Tile
from mlxtune.engine.trees import trainable
from mlxtune.plan.extrapolation import Cost, Point, Room, Shape, climb
from mlxtune.plan.stages import StageCost, add_up, stages

_FEWEST_TIMED = 16  # The head takes as long for fewer positions, as it reads the same weights.
_COLD_BELOW_SECONDS = 5  # Compiling kernels makes little difference to a longer probe.


@dataclass
class _Profile:
    """What probes of one plan and shape have found. Blocks with the same role are alike."""

    peak_bytes: int = 0
    seconds: float = 0
    costs: dict[Hashable, StageCost] = field(default_factory=dict)


class _Recorder:
    """Measures each stage as it ends."""

    def __init__(self, loader: WeightLoader) -> None:
        self.costs: dict[Stage, StageCost] = {}
        self.peak_bytes, self.seconds = 0, 0.0
        self._loader = loader
        self._floor = self._level = meter.active_bytes()
        self._begin()

    def __call__(self, stage: Stage) -> None:
        self._loader.release()  # Streamed weights are no part of what a stage leaves behind.
        level, seconds = meter.active_bytes(), time.perf_counter() - self._began
        peak = max(level, self._level, mx.get_peak_memory())
        self.costs[stage] = StageCost(peak - self._level, level - self._level, seconds)
        self.peak_bytes = max(self.peak_bytes, peak - self._floor)
        self._level, self.seconds = level, self.seconds + seconds
        self._begin()

    def _begin(self) -> None:
        mx.reset_peak_memory()
        self._began = time.perf_counter()


class MeasuredCosts:
    """All figures are bytes above what is live between steps. No probe needs more than `room`."""

    def __init__(self, engine: Engine, scorer: Scorer | None = None) -> None:
        self._engine, self._scorer = engine, scorer or Scorer()
        self._kinds = [_kind(block) for block in engine.split.blocks]
        self._running = range(engine.boundary, len(self._kinds))
        self._input_bytes = 0  # For one position.
        if engine.support is not Support.WHOLE:
            hidden, calls = engine.split.sample()
            self._input_bytes = hidden.nbytes // MIN_WIDTH
            self._position = mx.ones(hidden.shape[2:], hidden.dtype)
            links = ((bool(call.takes), bool(call.gives)) for call in calls)
            self._kinds = list(zip(self._kinds, links, strict=True))
        self._profiles: dict[Hashable, _Profile] = {}
        self._is_retiming = False

    def step(self, plan: Plan, shape: Shape, room: Room) -> Cost:
        """What a training step costs, even if a validation or sampling has changed the mode."""
        with training(self._engine.model, dropout=True):
            return self._step(replace(plan, part_tokens=None, keep_tokens=0), shape, room)

    def _step(self, plan: Plan, shape: Shape, room: Room) -> Cost:
        if self._engine.support is Support.WHOLE:
            measure = partial(self._at_once, plan, [], lambda e, batch: e.step(batch, mx.sum, plan))
            return climb(measure, shape, room, linear=False)
        tiled = plan.recompute and not plan.keep_blocks and self._engine.support is Support.TILES
        return climb(partial(self._by_stage, plan), shape, room, linear=tiled)

    def score(self, tile_tokens: int, shape: Shape, room: Room) -> Cost:
        def work(engine: Engine, batch: Batch) -> None:
            engine.score(_with_few_targets(engine.cut(batch, tile_tokens))[0], tile_tokens)

        blocks = {(self._kinds[i], i + 1 == len(self._kinds)): i for i in self._running}
        measure = partial(self._at_once, tile_tokens, list(blocks.values()), work)
        return climb(measure, shape, room, linear=self._engine.support is Support.TILES)

    def warm_seconds(self, plan: Plan, shape: Shape, room: Room) -> float:
        """A step's time, from a probe that finds its kernels compiled and its buffers cached."""
        self._is_retiming = True
        try:
            self.step(plan, shape, room)
            return self.step(plan, shape, room).seconds
        finally:
            self._is_retiming = False

    def _at_once(
        self,
        key: Hashable,
        blocks: list[int],
        work: Callable[[Engine, Batch], object],
        shape: Shape,
    ) -> Point:
        """For work that holds no more with further blocks, or that cannot be taken apart."""
        profile = self._profiles.setdefault((key, shape), _Profile())
        if not profile.seconds or self._is_cold(profile):
            self._run(profile, blocks, lambda engine: work(engine, self._batch(shape)))
        return Point(profile.peak_bytes, Cost(profile.peak_bytes, profile.seconds))

    def _by_stage(self, plan: Plan, shape: Shape) -> Point:
        schedule, depth = self._engine.schedule(plan, shape.positions), len(self._kinds)

        def role(stage: Stage) -> Hashable:
            if (index := stage.block) < 0:
                return stage.work
            place = np.sign(index - schedule.first), index + 1 == depth
            return stage.work, self._kinds[index], place

        key = replace(plan, keep_blocks=min(1, plan.keep_blocks)), shape
        profile = self._profiles.setdefault(key, _Profile())
        wanted = {role(stage): stage for stage in stages(schedule, self._running)}
        if not wanted.keys() <= profile.costs.keys() or self._is_cold(profile):
            batch, scored = _with_few_targets(self._engine.tiled(self._batch(shape), plan))
            blocks = [stage.block for stage in wanted.values() if stage.work in ("forward", "keep")]
            costs = self._run(profile, blocks, lambda engine: engine.step(batch, mx.sum, plan))
            profile.costs |= {role(stage): cost for stage, cost in costs.items()}
            head = profile.costs["head"]
            profile.costs["head"] = replace(head, seconds=head.seconds / scored)
        costs = {stage: profile.costs[role(stage)] for stage in stages(schedule, self._running)}
        input_bytes = shape.positions * self._input_bytes
        return Point(profile.peak_bytes, add_up(costs, schedule, input_bytes, plan.inputs_on_disk))

    def _batch(self, shape: Shape) -> Batch:
        def blank(tiles: Sequence[Tile]) -> list[mx.array]:
            shape, dtype = self._position.shape, self._position.dtype
            return [mx.ones((*tile.inputs.shape, *shape), dtype) for tile in tiles]

        hidden = blank if self._engine.boundary else None
        return replace(_laid_out(shape), hidden=hidden, scorer=self._scorer, has_blank_images=True)

    def _is_cold(self, profile: _Profile) -> bool:
        return self._is_retiming and profile.seconds < _COLD_BELOW_SECONDS

    def _run(
        self, profile: _Profile, blocks: Sequence[int], work: Callable[[Engine], object]
    ) -> dict[Stage, StageCost]:
        recorder = _Recorder(self._engine.loader)
        work(self._engine.only(blocks, recorder))
        recorder(Stage("stem"))
        profile.peak_bytes = max(profile.peak_bytes, recorder.peak_bytes)
        profile.seconds = recorder.seconds
        return recorder.costs


def _laid_out(shape: Shape) -> Batch:
    """The real one if it is known. Otherwise rows are trained at their ends."""
    if shape.batch:
        return shape.batch
    tokens = np.ones((shape.rows, shape.width + 1), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    weights[:, ::-1].T.flat[: shape.targets] = 1
    shared, rows = min(shape.shared, shape.width - MIN_WIDTH), range(shape.rows)
    if shared < MIN_WIDTH:
        return Batch.pad(list(tokens), list(weights))
    first = Tile.of([tokens[0, : shared + 1]], list(weights[:, : shared + 1]), rows)
    first = replace(first, is_continued=True)
    rest = Tile.of(list(tokens[:, shared:]), list(weights[:, shared:]), rows)
    return Batch(
        [first, replace(rest, number=1, segment=1, parent=first, offset=shared)], len(rows)
    )


def _with_few_targets(batch: Batch) -> tuple[Batch, float]:
    """The batch with less for the head to do, and the share of the head's time that is left.

    The head works in pieces, so two of them show its peak. The blocks still serve every target.
    """
    counts = np.array([tile.needed.sum() for tile in batch.tiles])
    scored = np.minimum(counts, 1)
    scored[counts.argmax()] = min(counts.max(), 2 * piece_positions())
    tiles = []
    for tile, count in zip(batch.tiles, scored, strict=True):
        wanted = tile.needed & (tile.needed.cumsum().reshape(tile.needed.shape) <= count)
        tiles.append(replace(tile, wanted=tile.wanted & np.resize(wanted, tile.wanted.shape)))
    before, after = (np.maximum(n, _FEWEST_TIMED).sum(where=n > 0) for n in (counts, scored))
    return replace(batch, tiles=tiles), after / before if before else 1


def _kind(block: nn.Module) -> Hashable:
    """Blocks of a kind have the same shapes and switches, such as a sliding window."""
    shapes = [(name, value.shape) for name, value in tree_flatten(block.parameters())]
    switches = [v for m in block.modules() for v in vars(m).values() if isinstance(v, bool)]
    return hash((type(block), tuple(shapes), tuple(switches), bool(trainable(block))))
