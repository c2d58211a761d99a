"""Choose the fastest way to run a step in the room that there is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.engine import Plan, Support
from mlxtune.engine.trees import trainable
from mlxtune.memory import failures, meter
from mlxtune.memory.climb import Cost, Room, Shape

# The optimizer evaluates this much of its parameters at a time.
UPDATE_GROUP_BYTES = 32 * 2**20
_SMALLEST_TILE = 32
_MARGIN_BYTES = 24 * 2**20
_UNREACHABLE = Cost(2**62, 0)


class Costs(Protocol):
    """Bytes above what is live between steps: measured by `Probe`, or guessed by `Estimate`."""

    def step(self, plan: Plan, shape: Shape, room: Room) -> Cost: ...
    def score(self, tile_tokens: int, shape: Shape, room: Room) -> Cost: ...


@dataclass(frozen=True)
class Ledger:
    """Bytes that follow from shapes alone. The first three are live all the time."""

    weights: int
    adapters: int
    optimizer: int
    gradients: int
    largest_gradient: int
    streamed: int

    @classmethod
    def of(cls, model: nn.Module, optimizer: optim.Optimizer, on_disk: list[mx.array]) -> "Ledger":
        sizes = [4 * parameter.size for parameter in trainable(model).values()]
        adapters, state = meter.tree_bytes(trainable(model)), meter.tree_bytes(optimizer.state)
        streamed = meter.tree_bytes(on_disk)
        weights = meter.tree_bytes(model.state) - adapters - streamed
        return cls(weights, adapters, state, sum(sizes), max(sizes, default=0), streamed)

    @property
    def resident(self) -> int:
        return self.weights + self.adapters + self.optimizer

    @property
    def update(self) -> int:
        """The gradients, and the optimizer's temporaries for one group of them."""
        group = min(self.gradients, UPDATE_GROUP_BYTES, 20 * self.largest_gradient)
        return self.gradients + 2 * max(group, self.largest_gradient)


@dataclass(frozen=True)
class Need:
    """What an iteration needs under a plan, above what is live between iterations."""

    plan: Plan
    step: Cost
    update_bytes: int
    score_bytes: int
    parts: int = 1

    @property
    def peak_bytes(self) -> int:
        return max(self.step.bytes, self.update_bytes, self.score_bytes)

    @property
    def margin_bytes(self) -> int:
        """For the graph's own objects, for gaps in the heap, and for the forecast's error."""
        return _MARGIN_BYTES + self.peak_bytes // 8

    @property
    def bytes(self) -> int:
        return self.peak_bytes + self.margin_bytes


@dataclass(frozen=True)
class Planner:
    """`train` and `score` are the largest batches that training and evaluation will bring."""

    costs: Costs
    ledger: Ledger
    support: Support
    train: Shape | None
    score: Shape | None
    accumulates: bool
    always_recompute: bool
    tile_tokens: int
    tile_is_fixed: bool
    offload: str

    def choose(self, room: int, fastest: Plan | None = None) -> Need:
        """The first plan from `fastest` down that fits, or else the leanest."""
        *plans, leanest = [fastest, *self.below(fastest)] if fastest else self._ladder()
        for plan in plans:
            if (need := self.need(plan, room, only_if_it_fits=True)).bytes <= room:
                return need
        return self.need(leanest, room)

    def leanest(self, room: int) -> Need:
        return self.need(list(self._ladder())[-1], room, only_if_it_fits=True)

    def allows(self, plan: Plan) -> bool:
        return plan.recompute or not self.always_recompute

    def below(self, plan: Plan) -> list[Plan]:
        return [other for other in self._ladder() if _leanness(other) > _leanness(plan)]

    def need(self, plan: Plan, room: int, only_if_it_fits: bool = False) -> Need:
        pending = self.ledger.gradients * self.accumulates
        safe = int(0.9 * (room - pending))
        limits = Room(safe, safe - int(0.9 * _MARGIN_BYTES) * only_if_it_fits)
        step, update, score, parts = Cost(0, 0), 0, 0, 1
        try:
            if self.train:
                part = _part(self.train, plan)
                sums = pending + self.ledger.gradients * (part != self.train)
                cost = self.costs.step(plan, part, limits)
                parts = -(-self.train.rows // part.rows)
                seconds = cost.seconds * self.train.rows / part.rows
                step = replace(cost, bytes=cost.bytes + sums, seconds=seconds)
                update = self.ledger.update + sums
            if self.score:
                score = self.costs.score(plan.tile_tokens, _part(self.score, plan), limits).bytes
        except (RuntimeError, MemoryError) as error:
            if not failures.recognize(error) or not self.below(plan):
                raise
            step = _UNREACHABLE
        return Need(plan, step, update, score + pending, parts)

    def _ladder(self) -> Iterator[Plan]:
        """Fastest first. Fewer rows at a time cost no arithmetic while they still fill a tile."""
        shape, tile = self.train or self.score, self.tile_tokens
        assert shape
        parts: list[int | None] = [None]
        rows = shape.rows
        while rows > 1:
            rows = -(-rows // 2)
            parts.append(rows * shape.width)
        if self.support is Support.WHOLE:
            yield from (Plan(False, tile, part) for part in parts)
            return
        on_disk = {"none": [False], "auto": [False, True]}.get(self.offload, [True])
        if self.train and not self.always_recompute and not on_disk[0]:
            yield from (Plan(False, tile, part) for part in parts if not part or part >= tile)
        for inputs_on_disk in on_disk if self.train else [False]:
            yield from (Plan(True, tile, part, inputs_on_disk) for part in parts)
            smaller = tile
            while not self.tile_is_fixed and (smaller := smaller // 2) >= _SMALLEST_TILE:
                yield Plan(True, smaller, parts[-1], inputs_on_disk)


def _leanness(plan: Plan) -> tuple[bool, bool, float, int]:
    return plan.recompute, plan.inputs_on_disk, -(plan.part_tokens or inf), -plan.tile_tokens


def _part(shape: Shape, plan: Plan) -> Shape:
    return shape.resized(min(shape.rows, plan.rows_at_once(shape.width)), shape.width)
