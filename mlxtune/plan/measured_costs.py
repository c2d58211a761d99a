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
from mlxtune.engine.schedule import Schedule
from mlxtune.engine.scorer import piece_positions
from mlxtune.engine.tile import MIN_WIDTH, Tile
from mlxtune.engine.trees import trainable
from mlxtune.plan.extrapolation import Cost, Probe, ProbeRoom, Shape, cost_at
from mlxtune.plan.stages import StageCost, add_up, stages

_FEWEST_TIMED = 16  # The head takes as long for fewer positions, as it reads the same weights.
_COLD_BELOW_SECONDS = 5  # Compiling kernels makes little difference to a longer probe.


@dataclass
class _Profile:
    """What probes of one plan and shape have found. `costs` are by the role of a stage."""

    peak_bytes: int = 0
    seconds: float = 0
    costs: dict[Hashable, StageCost] = field(default_factory=dict)


class _Recorder:
    """Measures each stage as it ends."""

    def __init__(self, loader: WeightLoader) -> None:
        self.costs: dict[Stage, StageCost] = {}
        self.peak_bytes = 0
        self.seconds = 0.0
        self._loader = loader
        self._floor = meter.active_bytes()
        self._level = self._floor
        self._begin()

    def __call__(self, stage: Stage) -> None:
        self._loader.release()  # Streamed weights are no part of what a stage leaves behind.
        level = meter.active_bytes()
        seconds = time.perf_counter() - self._began
        peak = max(level, self._level, mx.get_peak_memory())
        self.costs[stage] = StageCost(peak - self._level, level - self._level, seconds)
        self.peak_bytes = max(self.peak_bytes, peak - self._floor)
        self.seconds += seconds
        self._level = level
        self._begin()

    def _begin(self) -> None:
        mx.reset_peak_memory()
        self._began = time.perf_counter()


class MeasuredCosts:
    """Measures what work needs above what is live between steps, without passing its `room`."""

    def __init__(self, engine: Engine, scorer: Scorer | None = None) -> None:
        self._engine = engine
        self._scorer = scorer or Scorer()
        self._kinds = [_kind(block) for block in engine.split.blocks]
        self._running = range(engine.boundary, len(self._kinds))
        self._input_bytes = 0  # For one position.
        if engine.support is not Support.WHOLE:
            hidden, calls = engine.split.sample()
            self._input_bytes = hidden.nbytes // MIN_WIDTH
            self._position = mx.ones(hidden.shape[2:], hidden.dtype)
            links = ((bool(call.takes), bool(call.gives)) for call in calls)
            self._kinds = list(zip(self._kinds, links, strict=True))
        if engine.support is Support.TILES:  # Blocks may differ in nothing but their masks.
            self._kinds = list(zip(self._kinds, engine.split.windows(), strict=True))
        self._profiles: dict[Hashable, _Profile] = {}
        self._is_retiming = False

    def step(self, plan: Plan, shape: Shape, room: ProbeRoom) -> Cost:
        """Measure a step in training mode, even if validation or sampling has changed the mode."""
        with training(self._engine.model, dropout=True):
            return self._step(replace(plan, part_tokens=None, keep_tokens=0), shape, room)

    def _step(self, plan: Plan, shape: Shape, room: ProbeRoom) -> Cost:
        def work(engine: Engine, batch: Batch) -> None:
            engine.step(batch, mx.sum, plan)

        support = self._engine.support
        if support is Support.WHOLE:
            return cost_at(shape, partial(self._probe_whole, plan, [], work), room, linear=False)
        is_tiled = plan.recompute and not plan.keep_blocks and support is Support.TILES
        return cost_at(shape, partial(self._probe_by_stage, plan), room, linear=is_tiled)

    def score(self, tile_tokens: int, shape: Shape, room: ProbeRoom) -> Cost:
        """Measure a forward pass through one block of each kind, and through the last block."""

        def work(engine: Engine, batch: Batch) -> None:
            lighter, _ = _with_few_targets(engine.cut(batch, tile_tokens))
            engine.score(lighter, tile_tokens)

        last = len(self._kinds) - 1
        blocks = {(self._kinds[index], index == last): index for index in self._running}
        measure = partial(self._probe_whole, tile_tokens, list(blocks.values()), work)
        return cost_at(shape, measure, room, linear=self._engine.support is Support.TILES)

    def warm_seconds(self, plan: Plan, shape: Shape, room: ProbeRoom) -> float:
        """Time a step twice, so that the second finds its kernels compiled and buffers cached."""
        self._is_retiming = True
        try:
            self.step(plan, shape, room)
            return self.step(plan, shape, room).seconds
        finally:
            self._is_retiming = False

    def _probe_whole(
        self,
        key: Hashable,
        blocks: list[int],
        work: Callable[[Engine, Batch], object],
        shape: Shape,
    ) -> Probe:
        """Run `work` on these `blocks`, and take its peak for that of the whole model.

        This serves work that holds no more with further blocks, or that cannot be taken apart.
        """
        profile = self._profiles.setdefault((key, shape), _Profile())
        if not profile.seconds or self._needs_retiming(profile):
            self._run(profile, blocks, lambda engine: work(engine, self._batch(shape)))
        return Probe(shape, profile.peak_bytes, Cost(profile.peak_bytes, profile.seconds))

    def _probe_by_stage(self, plan: Plan, shape: Shape) -> Probe:
        """Measure one stage of each role, and add a whole step up from those."""
        schedule = self._engine.schedule(plan, shape.positions)
        roles = {stage: self._role(stage, schedule) for stage in stages(schedule, self._running)}
        one_of_each = {role: stage for stage, role in roles.items()}
        key = replace(plan, keep_blocks=min(1, plan.keep_blocks)), shape
        profile = self._profiles.setdefault(key, _Profile())
        has_all_roles = one_of_each.keys() <= profile.costs.keys()
        if not has_all_roles or self._needs_retiming(profile):
            batch, head_share = _with_few_targets(self._engine.tiled(self._batch(shape), plan))
            blocks = [
                stage.block for stage in one_of_each.values() if stage.work in ("forward", "keep")
            ]
            costs = self._run(profile, blocks, lambda engine: engine.step(batch, mx.sum, plan))
            profile.costs |= {self._role(stage, schedule): cost for stage, cost in costs.items()}
            head = profile.costs["head"]
            profile.costs["head"] = replace(head, seconds=head.seconds / head_share)
        costs = {stage: profile.costs[role] for stage, role in roles.items()}
        input_bytes = shape.positions * self._input_bytes
        step = add_up(costs, schedule, input_bytes, plan.inputs_on_disk)
        return Probe(shape, profile.peak_bytes, step)

    def _role(self, stage: Stage, schedule: Schedule) -> Hashable:
        """Return a key that is equal for stages that cost the same."""
        if stage.block < 0:
            return stage.work
        side_of_first_trained = np.sign(stage.block - schedule.first)
        is_last = stage.block == len(self._kinds) - 1
        return stage.work, self._kinds[stage.block], side_of_first_trained, is_last

    def _batch(self, shape: Shape) -> Batch:
        """Make a batch to probe with, whose images and cached hidden states are blank."""

        def blank(tiles: Sequence[Tile]) -> list[mx.array]:
            position = self._position
            return [
                mx.ones((*tile.inputs.shape, *position.shape), position.dtype) for tile in tiles
            ]

        hidden = blank if self._engine.boundary else None
        return replace(_laid_out(shape), hidden=hidden, scorer=self._scorer, has_blank_images=True)

    def _needs_retiming(self, profile: _Profile) -> bool:
        return self._is_retiming and profile.seconds < _COLD_BELOW_SECONDS

    def _run(
        self, profile: _Profile, blocks: Sequence[int], work: Callable[[Engine], object]
    ) -> dict[Stage, StageCost]:
        """Do the work with only these `blocks`, note its peak and time, and return its stages."""
        recorder = _Recorder(self._engine.loader)
        work(self._engine.only(blocks, recorder))
        recorder(Stage("stem"))
        profile.peak_bytes = max(profile.peak_bytes, recorder.peak_bytes)
        profile.seconds = recorder.seconds
        return recorder.costs


def _laid_out(shape: Shape) -> Batch:
    """Return the real batch if it is known, and else one whose rows are trained at their ends."""
    if shape.batch:
        return shape.batch
    tokens = np.ones((shape.rows, shape.width + 1), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    last_columns_first = weights[:, ::-1].T
    last_columns_first.flat[: shape.targets] = 1
    shared = min(shape.shared, shape.width - MIN_WIDTH)
    if shared < MIN_WIDTH:
        return Batch.pad(list(tokens), list(weights))
    owners = range(shape.rows)
    prefix = Tile.of([tokens[0, : shared + 1]], list(weights[:, : shared + 1]), owners)
    prefix = replace(prefix, is_continued=True)
    rest = Tile.of(list(tokens[:, shared:]), list(weights[:, shared:]), owners)
    rest = replace(rest, number=1, segment=1, parent=prefix, offset=shared)
    return Batch([prefix, rest], shape.rows)


def _with_few_targets(batch: Batch) -> tuple[Batch, float]:
    """Return the batch with less for the head to do, and the share of the head's time that is left.

    The head works in pieces, so two of them show its peak. The blocks still serve every target.
    """
    counts = np.array([tile.needed.sum() for tile in batch.tiles])
    scored = np.minimum(counts, 1)
    scored[counts.argmax()] = min(counts.max(), 2 * piece_positions())
    tiles = []
    for tile, count in zip(batch.tiles, scored, strict=True):
        wanted = tile.needed & (tile.needed.cumsum().reshape(tile.needed.shape) <= count)
        tiles.append(replace(tile, wanted=tile.wanted & np.resize(wanted, tile.wanted.shape)))
    before = np.maximum(counts, _FEWEST_TIMED).sum(where=counts > 0)
    after = np.maximum(scored, _FEWEST_TIMED).sum(where=scored > 0)
    return replace(batch, tiles=tiles), after / before if before else 1


def _kind(block: nn.Module) -> Hashable:
    """Return a key that is equal for blocks with the same shapes and switches, such as a window."""
    shapes = [(name, value.shape) for name, value in tree_flatten(block.parameters())]
    settings = (value for module in block.modules() for value in vars(module).values())
    switches = [value for value in settings if isinstance(value, bool)]
    return hash((type(block), tuple(shapes), tuple(switches), bool(trainable(block))))
