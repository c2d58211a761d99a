"""Choose the fastest way to run a step in the room that there is."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, prod
from operator import attrgetter
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.device import failures, meter
from mlxtune.engine import Plan, Support
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.engine.trees import trainable
from mlxtune.plan.extrapolation import Cost, Room, Shape

# The optimizer evaluates this much of its parameters at a time.
UPDATE_GROUP_BYTES = 32 * 2**20
RECOMPUTING_COSTS = 1.4  # Times as long as a step that keeps its activations.
_SMALLEST_TILE = 32
_MARGIN_BYTES = 24 * 2**20
_UNREACHABLE = Cost(2**62, 0)
_bytes = attrgetter("bytes")


class Costs(Protocol):
    """Bytes above what is live between steps, as measured or as estimated."""

    def step(self, plan: Plan, shape: Shape, room: Room) -> Cost: ...
    def score(self, tile_tokens: int, shape: Shape, room: Room) -> Cost: ...
    def warm_seconds(self, plan: Plan, shape: Shape, room: Room) -> float: ...


@dataclass(frozen=True)
class ResidentMemory:
    """Bytes that follow from shapes alone. The first three are live all the time.

    `optimizer` includes the float32 master weights of half-precision tensors. `temporaries` are
    the optimizer's, during an update. `streamed` weights are read from disk in every step.
    """

    weights: int
    adapters: int
    optimizer: int
    gradients: int
    temporaries: int
    streamed: int

    @classmethod
    def of(
        cls, model: nn.Module, optimizer: optim.Optimizer, on_disk: list[mx.array]
    ) -> "ResidentMemory":
        shapes = [parameter.shape for parameter in trainable(model).values()]
        adapters, state = meter.tree_bytes(trainable(model)), meter.tree_bytes(optimizer.state)
        streamed = meter.tree_bytes(on_disk)
        weights = meter.tree_bytes(model.state) - adapters - streamed
        gradients = 4 * sum(map(prod, shapes))
        return cls(weights, adapters, state, gradients, _temporaries(optimizer, shapes), streamed)

    @property
    def resident(self) -> int:
        return self.weights + self.adapters + self.optimizer

    @property
    def update(self) -> int:
        return self.gradients + self.temporaries


def _temporaries(optimizer: optim.Optimizer, shapes: list[tuple[int, ...]]) -> int:
    """Those of one group of gradients. An elementwise update compiles to kernels that need none.

    MLX works on a few tensors at once. The factors were measured on the CPU back end.
    """
    if isinstance(optimizer, optim.Adam | optim.SGD) or not shapes:
        return 0
    sizes = [4 * prod(shape) for shape in shapes]
    largest = max(sizes)
    group = max(largest, min(sum(sizes), UPDATE_GROUP_BYTES, 20 * largest))
    copies, at_once = 5.0, 5
    if isinstance(optimizer, optim.Muon):  # It also multiplies each matrix by its transpose.
        sides = (min(shape[0], prod(shape[1:])) for shape in shapes if shape)
        copies, at_once = 11 + 10 * 4 * max(sides, default=0) ** 2 / largest, 3
    return int(max(2 * group, copies * min(group, at_once * largest)))


@dataclass(frozen=True)
class Fill:
    """Filling the frozen cache is like scoring so many `rows` at once, and holds `bytes` too."""

    tile_tokens: int
    rows: int
    bytes: int


@dataclass(frozen=True)
class Need:
    """What an iteration needs under a plan, above what is live between iterations."""

    plan: Plan
    step: Cost
    update_bytes: int
    score_bytes: int
    parts: int = 1
    kept_bytes: int = 0  # Of a part that keeps its activations although the plan recomputes.
    fill_bytes: int = 0  # With a margin of its own.

    @property
    def peak_bytes(self) -> int:
        return max(self.step.bytes, self.kept_bytes, self.update_bytes, self.score_bytes)

    @property
    def margin_bytes(self) -> int:
        """For the graph's own objects, for gaps in the heap, and for the forecast's error."""
        return _MARGIN_BYTES + self.peak_bytes // 8

    @property
    def bytes(self) -> int:
        return max(self.peak_bytes + self.margin_bytes, self.fill_bytes)


@dataclass(frozen=True)
class Planner:
    """Finds what each plan needs, and chooses one.

    `train` and `score` are the largest batches that training and evaluation will bring.
    `sizes` are the positions of its rows and batches in rising order, as far as they are known.
    A row's `sides` always run together. The backward pass goes through so many `blocks`.
    If the run `joins_batches`, all those of an update are one batch here.
    """

    costs: Costs
    memory: ResidentMemory
    support: Support
    accumulates: bool
    joins_batches: bool
    always_recompute: bool
    tile_tokens: int
    tile_is_fixed: bool
    offload: str
    blocks: int
    sizes: Sequence[int]
    sides: int
    has_reference: bool
    max_tiled_width: int
    fill: Fill | None = None
    train: Shape | None = None
    score: Shape | None = None

    def with_batches(self, train: Shape | None, score: Shape | None) -> "Planner":
        def laid_out(shape: Shape) -> Shape:
            """Where tiles cannot continue each other, a batch may be a full rectangle."""
            can_share = self.support is Support.TILES and shape.width <= self.max_tiled_width
            return shape if can_share else shape.unshared()

        return replace(self, train=train and laid_out(train), score=score and laid_out(score))

    def choose(self, room: int, fastest: Plan | None = None) -> Need:
        """The first plan from `fastest` down that fits, or else the leanest."""
        *plans, leanest = [fastest, *self.below(fastest)] if fastest else self._ladder()
        for plan in plans:
            if (need := self.need(plan, room, only_if_it_fits=True)).bytes <= room:
                return need
        return self.need(leanest, room)

    def keeping_some(self, need: Need, room: int) -> Need:
        """Where the longest batch is recomputed, use the room that is left to recompute less."""
        if not self.train or not need.plan.recompute or not self.may_keep or need.bytes > room:
            return need
        room = int(0.95 * room)
        return self._keeping_blocks(self._keeping_short_parts(need, room), room)

    def timed(self, need: Need, room: int) -> Need:
        """With the time of a step in a run that is under way, and not that of a first one."""
        if not self.train:
            return need
        part = self._part(self.train, need.plan)
        heaviest = part.extremes[0] if part.extremes else part
        seconds = self.costs.warm_seconds(need.plan, heaviest, self._limits(room))
        return replace(need, step=replace(need.step, seconds=seconds * self.train.rows / part.rows))

    def _keeping_blocks(self, need: Need, room: int) -> Need:
        """The most blocks that can keep their activations, with as few rows at once as pays."""
        plan = need.plan
        if plan.inputs_on_disk or plan.tile_tokens < self.tile_tokens:
            return need
        part = min(plan.part_tokens, self._free_parts()[-1], key=lambda part: part or inf)
        best, low, high = need, 0, self.blocks
        while high - low > 1:
            middle = (low + high) // 2
            keeping = replace(plan, part_tokens=part, keep_blocks=middle)
            if (found := self.need(keeping, room, only_if_it_fits=True)).bytes <= room:
                best, low = found, middle
            else:
                high = middle
        return best

    def _keeping_short_parts(self, need: Need, room: int) -> Need:
        """The most positions for which all blocks can keep their activations."""
        assert self.train
        best = need
        low, high, guess = 0, self.train.positions, min(self.tile_tokens, self.train.width)
        for _ in range(4):
            if self.sizes:  # No real part is to fall far short of what the plan predicts.
                guess = self.sizes[max(0, bisect_right(self.sizes, guess) - 1)]
            if not max(MIN_WIDTH - 1, 1.05 * low) < guess < high:
                break
            found = self.need(replace(need.plan, keep_tokens=guess), room, only_if_it_fits=True)
            if found.bytes <= room:
                best, low = found, guess
            else:
                high = guess
            guess = min(
                high - 1, int(guess * (room - found.margin_bytes) / max(1, found.kept_bytes))
            )
        return best

    def scoring_bytes(self, plan: Plan, length: int, room: int) -> int:
        """What reading one row of this length takes, with the margin."""
        cost = self.costs.score(
            plan.tile_tokens, Shape(1, max(MIN_WIDTH, length), 1), self._limits(room)
        )
        return Need(plan, cost, 0, 0).bytes

    def leanest(self, room: int) -> Need:
        return self.need(list(self._ladder())[-1], room, only_if_it_fits=True)

    def is_fastest(self, plan: Plan) -> bool:
        return plan == next(self._ladder())

    def allows(self, plan: Plan) -> bool:
        return plan.recompute or not self.always_recompute

    def below(self, plan: Plan) -> list[Plan]:
        return [other for other in self._ladder() if _leanness(other) > _leanness(plan)]

    def need(self, plan: Plan, room: int, only_if_it_fits: bool = False) -> Need:
        pending, limits = self.pending_bytes, self._limits(room, only_if_it_fits)
        need = Need(plan, Cost(0, 0), 0, pending)
        try:
            if self.train:
                need = self._training(self.train, plan, limits)
            if self.score:
                part = self._part(self.score, plan)
                shapes = part.extremes or [part]
                cost = max(
                    (self.costs.score(plan.tile_tokens, s, limits) for s in shapes), key=_bytes
                )
                first_values = self.memory.adapters * self.has_reference
                need = replace(need, score_bytes=cost.bytes + pending + first_values)
            if self.fill:
                need = replace(need, fill_bytes=self._fill_bytes(self.fill, plan, room) + pending)
        except (RuntimeError, MemoryError) as error:
            failure = failures.recognize(error)
            if not failure or failure.kind != "memory" or not self.below(plan):
                raise
            meter.recover()
            return replace(need, step=_UNREACHABLE)
        return need

    @property
    def pending_bytes(self) -> int:
        return self.memory.gradients * self.accumulates

    def _limits(self, room: int, only_if_it_fits: bool = False) -> Room:
        safe = int(0.9 * (room - self.pending_bytes))
        return Room(safe, safe - int(0.9 * _MARGIN_BYTES) * only_if_it_fits)

    def _fill_bytes(self, fill: Fill, plan: Plan, room: int) -> int:
        width = max(shape.width for shape in (self.train, self.score) if shape)
        shape = Shape(fill.rows, max(width, fill.tile_tokens), 1)
        cost = self.costs.score(fill.rows * fill.tile_tokens, shape, self._limits(room))
        return Need(plan, cost, 0, 0).bytes + fill.bytes

    def _training(self, shape: Shape, plan: Plan, limits: Room) -> Need:
        part, pending, kept = self._part(shape, plan), self.pending_bytes, 0
        sums = pending + self.memory.gradients * bool(part != shape or plan.keep_tokens)
        costs = (self.costs.step(plan, each, limits) for each in part.extremes or [part])
        cost, parts = max(costs, key=_bytes), shape.rows / part.rows
        step = replace(cost, bytes=cost.bytes + sums, seconds=cost.seconds * parts)
        if tokens := plan.keep_tokens:
            short = Shape.holding(1, min(tokens, part.width), shape.targets, tokens)
            kept = self.costs.step(Plan(False, plan.tile_tokens), short, limits).bytes + sums
        return Need(plan, step, self.memory.update + sums, pending, ceil(parts), kept)

    @property
    def may_keep(self) -> bool:
        return not self.always_recompute and self.offload in ("none", "auto")

    def _part(self, shape: Shape, plan: Plan) -> Shape:
        """The most of `shape` that runs at once. A row is never divided."""
        positions = max(plan.part_tokens or shape.positions, self.sides * shape.width)
        if positions >= shape.positions:
            return shape
        rows = -(-(positions - shape.shared) // (shape.width - shape.shared))
        return Shape.holding(rows, shape.width, shape.targets, positions)

    def _parts(self) -> list[int | None]:
        """The positions of all rows at once, then of half as many, and so on down to one row."""
        shape = self.train or self.score
        assert shape
        parts: list[int | None] = [None]
        rows = shape.rows
        while rows > self.sides:
            rows = self.sides * -(-rows // self.sides // 2)
            parts.append(shape.resized(rows, shape.width).positions)
        return parts

    def _free_parts(self) -> list[int | None]:
        """Fewer rows at a time cost no arithmetic while they still fill a tile.

        But each further part runs a shared prefix again, which may cost more than recomputing.
        """
        assert self.train
        most = (RECOMPUTING_COSTS - 1) * self.train.positions
        return [
            part
            for halvings, part in enumerate(self._parts())
            if not part or (part >= self.tile_tokens and self.train.repeated(2**halvings) < most)
        ]

    def _ladder(self) -> Iterator[Plan]:
        """Fastest first."""
        parts, tile = self._parts(), self.tile_tokens
        if self.support is Support.WHOLE:
            yield from (Plan(False, tile, part) for part in parts)
            return
        on_disk = {"none": [False], "auto": [False, True]}.get(self.offload, [True])
        if self.train and self.may_keep:
            yield from (Plan(False, tile, part) for part in self._free_parts())
        for inputs_on_disk in on_disk if self.train else [False]:
            yield from (Plan(True, tile, part, inputs_on_disk) for part in parts)
            smaller = tile
            while not self.tile_is_fixed and (smaller := smaller // 2) >= _SMALLEST_TILE:
                yield Plan(True, smaller, parts[-1], inputs_on_disk)


def _leanness(plan: Plan) -> tuple[float, ...]:
    sizes = -(plan.part_tokens or inf), -plan.tile_tokens, -plan.keep_blocks, -plan.keep_tokens
    return plan.recompute, plan.inputs_on_disk, *sizes
