"""Choose the fastest way to run a step in the room that there is."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.engine import Plan, Support
from mlxtune.engine.batch import MIN_WIDTH
from mlxtune.engine.trees import trainable
from mlxtune.memory import failures, meter
from mlxtune.memory.climb import Cost, Room, Shape

# The optimizer evaluates this much of its parameters at a time.
UPDATE_GROUP_BYTES = 32 * 2**20
RECOMPUTING_COSTS = 1.4  # Times as long as a step that keeps its activations.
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
    kept_bytes: int = 1

    @property
    def peak_bytes(self) -> int:
        return max(self.step.bytes, self.kept_bytes, self.update_bytes, self.score_bytes)

    @property
    def margin_bytes(self) -> int:
        """For the graph's own objects, for gaps in the heap, and for the forecast's error."""
        return _MARGIN_BYTES + self.peak_bytes // 8

    @property
    def bytes(self) -> int:
        return self.peak_bytes + self.margin_bytes


@dataclass(frozen=True)
class Planner:
    """`train` and `score` are the largest batches that training and evaluation will bring.

    `sizes` are the positions of its rows and batches in rising order, as far as they are known.
    A row's `sides` always run together.
    """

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
    sizes: Sequence[int] = ()
    sides: int = 1
    has_reference: bool = False

    def choose(self, room: int, fastest: Plan | None = None) -> Need:
        """The first plan from `fastest` down that fits, or else the leanest."""
        *plans, leanest = [fastest, *self.below(fastest)] if fastest else self._ladder()
        for plan in plans:
            if (need := self.need(plan, room, only_if_it_fits=True)).bytes <= room:
                return need
        return self.need(leanest, room)

    def keeping_some(self, need: Need, room: int) -> Need:
        """Where the longest batch is recomputed, find the most positions that need not be."""
        if not self.train or not need.plan.recompute or not self._may_keep or need.bytes > room:
            return need
        best, room = need, int(0.9 * room)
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
            guess = min(high - 1, int(guess * (room - found.margin_bytes) / found.kept_bytes))
        return best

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
        step, update, score, parts, kept = Cost(0, 0), 0, 0, 1, 1
        try:
            if self.train:
                part = self._part(self.train, plan)
                sums = pending + self.ledger.gradients * bool(
                    part != self.train or plan.keep_tokens
                )
                cost = self.costs.step(plan, part, limits)
                parts = -(-self.train.rows // part.rows)
                seconds = cost.seconds * self.train.rows / part.rows
                step = replace(cost, bytes=cost.bytes + sums, seconds=seconds)
                update = self.ledger.update + sums
                if tokens := plan.keep_tokens:
                    short = Shape.holding(1, min(tokens, part.width), self.train.targets, tokens)
                    kept = (
                        self.costs.step(Plan(False, plan.tile_tokens), short, limits).bytes + sums
                    )
            if self.score:
                score = self.costs.score(
                    plan.tile_tokens, self._part(self.score, plan), limits
                ).bytes
        except (RuntimeError, MemoryError) as error:
            if not failures.recognize(error) or not self.below(plan):
                raise
            step = _UNREACHABLE
        score += self.ledger.adapters * self.has_reference  # Their first values, while scoring.
        return Need(plan, step, update, score + pending, parts, kept)

    @property
    def _may_keep(self) -> bool:
        return not self.always_recompute and self.offload in ("none", "auto")

    def _part(self, shape: Shape, plan: Plan) -> Shape:
        """The most of `shape` that runs at once. A row is never divided."""
        positions = max(plan.part_tokens or shape.positions, self.sides * shape.width)
        if positions >= shape.positions:
            return shape
        rows = -(-(positions - shape.shared) // (shape.width - shape.shared))
        return Shape.holding(rows, shape.width, shape.targets, positions)

    def _ladder(self) -> Iterator[Plan]:
        """Fastest first. Fewer rows at a time cost no arithmetic while they still fill a tile."""
        shape, tile = self.train or self.score, self.tile_tokens
        assert shape
        parts: list[int | None] = [None]
        rows = shape.rows
        while rows > self.sides:
            rows = self.sides * -(-rows // self.sides // 2)
            parts.append(shape.resized(rows, shape.width).positions)
        if self.support is Support.WHOLE:
            yield from (Plan(False, tile, part) for part in parts)
            return
        on_disk = {"none": [False], "auto": [False, True]}.get(self.offload, [True])
        if self.train and self._may_keep:
            # Each further part runs a shared prefix again, which may cost more than recomputing.
            again = shape.prefix / shape.positions
            for halvings, part in enumerate(parts):
                if not part or (part >= tile and 1 + (2**halvings - 1) * again < RECOMPUTING_COSTS):
                    yield Plan(False, tile, part)
        for inputs_on_disk in on_disk if self.train else [False]:
            yield from (Plan(True, tile, part, inputs_on_disk) for part in parts)
            smaller = tile
            while not self.tile_is_fixed and (smaller := smaller // 2) >= _SMALLEST_TILE:
                yield Plan(True, smaller, parts[-1], inputs_on_disk)


def _leanness(plan: Plan) -> tuple[bool, bool, float, int, int]:
    sizes = -(plan.part_tokens or inf), -plan.tile_tokens, -plan.keep_tokens
    return plan.recompute, plan.inputs_on_disk, *sizes
