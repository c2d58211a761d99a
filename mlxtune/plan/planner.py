"""Choose how to run a step: the leanest of the fastest ways that fit in the room."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf, prod
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.device import failures, meter
from mlxtune.device.profile import Profile
from mlxtune.engine import Plan, Support
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.engine.trees import trainable
from mlxtune.plan.extrapolation import Cost, ProbeRoom, Shape
from mlxtune.plan.parts import PartCosts
from mlxtune.rows import Row

# The optimizer evaluates this much of its parameters at a time.
UPDATE_GROUP_BYTES = 32 * 2**20
_EQUALLY_FAST = 1.02  # Plans whose times are within this ratio differ only in their memory.
_SMALLEST_TILE = 32
_MARGIN_BYTES = 24 * 2**20
_UNREACHABLE = Cost(2**62, 0)  # Of a step for which even a probe runs out of memory.


class Costs(Protocol):
    """Says what work needs above what is live between steps, by measuring or by estimating."""

    def step(self, plan: Plan, shape: Shape, room: ProbeRoom) -> Cost:
        """Return the cost of a forward and backward pass."""

    def score(self, tile_tokens: int, shape: Shape, room: ProbeRoom) -> Cost:
        """Return the cost of a forward pass alone."""

    def warm_seconds(self, plan: Plan, shape: Shape, room: ProbeRoom) -> float:
        """Return a step's time in a run that is under way, or 0 if that is not known."""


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
        adapters = meter.tree_bytes(trainable(model))
        streamed = meter.tree_bytes(on_disk)
        return cls(
            weights=meter.tree_bytes(model.state) - adapters - streamed,
            adapters=adapters,
            optimizer=meter.tree_bytes(optimizer.state),
            gradients=4 * sum(map(prod, shapes)),
            temporaries=_temporaries(optimizer, shapes),
            streamed=streamed,
        )

    @property
    def resident(self) -> int:
        return self.weights + self.adapters + self.optimizer

    @property
    def update(self) -> int:
        return self.gradients + self.temporaries


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Tell whether the update compiles to kernels that need no temporary arrays."""
    return isinstance(optimizer, optim.Adam | optim.SGD)


def _temporaries(optimizer: optim.Optimizer, shapes: list[tuple[int, ...]]) -> int:
    """Estimate the optimizer's temporary arrays while it updates one group of parameters.

    MLX works on a few tensors at once. The factors were measured on the CPU back end.
    """
    if is_elementwise(optimizer) or not shapes:
        return 0
    sizes = [4 * prod(shape) for shape in shapes]
    largest = max(sizes)
    group = max(largest, min(sum(sizes), UPDATE_GROUP_BYTES, 20 * largest))
    if isinstance(optimizer, optim.Muon):  # It also multiplies each matrix by its transpose.
        short_sides = (min(shape[0], prod(shape[1:])) for shape in shapes if shape)
        square_bytes = 4 * max(short_sides, default=0) ** 2
        copies = 11 + 10 * square_bytes / largest
        at_once = 3
    else:
        copies = 5
        at_once = 5
    return int(max(2 * group, copies * min(group, at_once * largest)))


@dataclass(frozen=True)
class Fill:
    """What filling the frozen cache needs: as much as scoring `rows` at once, and `bytes` more."""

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
    parts: int = 1  # The micro-batches of the largest batch.
    kept_bytes: int = 0  # Of a part that keeps its activations although the plan recomputes.
    fill_bytes: int = 0  # Of filling the frozen cache, with a margin of its own.

    @property
    def peak_bytes(self) -> int:
        return max(self.step.bytes, self.kept_bytes, self.update_bytes, self.score_bytes)

    @property
    def margin_bytes(self) -> int:
        return with_margin(self.peak_bytes) - self.peak_bytes

    @property
    def bytes(self) -> int:
        """The room that has to be there, including the margin."""
        return max(with_margin(self.peak_bytes), self.fill_bytes)


def with_margin(peak_bytes: int) -> int:
    """Add room for the graph's own objects, for gaps in the heap, and for the forecast's error."""
    return peak_bytes + _MARGIN_BYTES + peak_bytes // 8


@dataclass(frozen=True)
class Planner:
    """Finds what each plan needs, and chooses the fastest that fits.

    Of plans that are equally fast, only the leanest is considered.

    A `room` is the bytes that an iteration may take, above what is live between iterations. A part
    is a micro-batch: those rows of a batch that run at once.
    """

    costs: Costs
    memory: ResidentMemory
    support: Support
    profile: Profile
    accumulates: bool  # Whether gradients stay in memory from one iteration to the next.
    joins_batches: bool  # Whether all batches of an update run as one.
    always_recompute: bool
    tile_tokens: int
    tile_is_fixed: bool
    offload: str
    blocks: int  # How many the backward pass goes through.
    sizes: Sequence[int]  # The positions of the rows and batches that are known, in rising order.
    examples_in_a_row: int  # These always run together.
    has_reference: bool
    max_tiled_width: int
    part_costs: PartCosts
    parts_read_weights: bool  # Whether each part reads a model from disk again.
    fill: Fill | None = None
    train: Shape | None = None  # The largest batch that training will bring.
    score: Shape | None = None  # The largest that evaluation will bring.

    @property
    def shapes(self) -> list[Shape]:
        """Those of `train` and `score` that the run has, in this order."""
        return [shape for shape in (self.train, self.score) if shape]

    @property
    def widest(self) -> int:
        return max(shape.width for shape in self.shapes)

    @property
    def pending_bytes(self) -> int:
        """The gradients that wait for their update while other work runs."""
        return self.memory.gradients if self.accumulates else 0

    @property
    def may_keep(self) -> bool:
        """Whether the settings allow keeping activations, in place of recomputing them."""
        return not self.always_recompute and self.offload in ("none", "auto")

    @cached_property
    def lean_part_size(self) -> int | None:
        """The positions of the smallest parts that are as fast as whole batches, or else None."""
        if not self.train or self.parts_read_weights:
            return None
        smallest_first = reversed(self._part_sizes())
        return next(size for size in smallest_first if self._is_within(size, _EQUALLY_FAST))

    def lean_part_size_for(self, rows: Sequence[Row], shape: Shape) -> int | None:
        """Return the `lean_part_size` of one batch, which does not depend on what came before."""
        alone = replace(self, part_costs=replace(self.part_costs, batches=[rows]))
        return alone.with_batches(shape, None).lean_part_size

    def with_batches(self, train: Shape | None, score: Shape | None) -> "Planner":
        """Return a planner for these largest batches."""

        def laid_out(shape: Shape | None) -> Shape | None:
            # Where tiles cannot continue each other, a batch may be a full rectangle.
            if shape and (self.support is not Support.TILES or shape.width > self.max_tiled_width):
                return shape.unshared()
            return shape

        return replace(self, train=laid_out(train), score=laid_out(score))

    def choose(self, room: int, fastest: Plan | None = None) -> Need:
        """Choose the first plan from `fastest` down that fits, or else the leanest."""
        *plans, leanest = [fastest, *self.below(fastest)] if fastest else self._plans()
        for plan in plans:
            need = self.need(plan, room, only_if_it_fits=True)
            if need.bytes <= room:
                return need
        return self.need(leanest, room)

    def keeping_some(self, need: Need, room: int) -> Need:
        """Where the longest batch is recomputed, use the room that is left to recompute less."""
        if not self.train or not need.plan.recompute or not self.may_keep or need.bytes > room:
            return need
        room = int(0.95 * room)
        return self._keeping_blocks(self._keeping_short_parts(need, room), room)

    def timed(self, need: Need, room: int) -> Need:
        """Replace the time of a first step with that of a step in a run that is under way."""
        if not self.train:
            return need
        part = self._largest_part(self.train, need.plan)
        heaviest = part.extremes[0] if part.extremes else part
        seconds = self.costs.warm_seconds(need.plan, heaviest, self._probe_room(room))
        return replace(need, step=replace(need.step, seconds=seconds * self.train.rows / part.rows))

    def scoring_bytes(self, plan: Plan, length: int, room: int) -> int:
        """Return what reading one row of this length takes, with the margin."""
        row = Shape(rows=1, width=max(MIN_WIDTH, length), targets=1)
        return with_margin(self.costs.score(plan.tile_tokens, row, self._probe_room(room)).bytes)

    def leanest(self, room: int) -> Need:
        return self.need(list(self._plans())[-1], room, only_if_it_fits=True)

    def is_fastest(self, plan: Plan) -> bool:
        return plan == next(self._plans())

    def allows(self, plan: Plan) -> bool:
        """Tell whether the settings allow a plan, such as that of a resumed run."""
        return plan.recompute or not self.always_recompute

    def below(self, plan: Plan) -> list[Plan]:
        """List the plans that are leaner than this one, the fastest first."""
        return [other for other in self._plans() if _leanness(other) > _leanness(plan)]

    def need(self, plan: Plan, room: int, only_if_it_fits: bool = False) -> Need:
        """Find what an iteration needs under a plan.

        With `only_if_it_fits`, the figure may be rough if it is above `room`.
        """
        probe_room = self._probe_room(room, only_if_it_fits)
        need = Need(plan, Cost(0, 0), update_bytes=0, score_bytes=self.pending_bytes)
        try:
            if self.train:
                need = self._training_need(self.train, plan, probe_room)
            if self.score:
                need = replace(need, score_bytes=self._score_bytes(self.score, plan, probe_room))
            if self.fill:
                need = replace(need, fill_bytes=self._fill_bytes(self.fill, room))
        except (RuntimeError, MemoryError) as error:
            failure = failures.recognize(error)
            if not failure or failure.kind != "memory" or not self.below(plan):
                raise
            meter.recover()
            return replace(need, step=_UNREACHABLE)
        return need

    def _training_need(self, shape: Shape, plan: Plan, probe_room: ProbeRoom) -> Need:
        part = self._largest_part(shape, plan)
        parts = shape.rows / part.rows
        gradient_sums = self.pending_bytes
        if part != shape or plan.keep_tokens:  # The parts' gradients are added up too.
            gradient_sums += self.memory.gradients
        costs = (self.costs.step(plan, each, probe_room) for each in part.extremes or [part])
        cost = max(costs, key=lambda each: each.bytes)
        kept_bytes = 0
        if plan.keep_tokens:
            width = min(plan.keep_tokens, part.width)
            short = Shape.holding(1, width, shape.targets, plan.keep_tokens)
            keeping = Plan(recompute=False, tile_tokens=plan.tile_tokens)
            kept_bytes = self.costs.step(keeping, short, probe_room).bytes + gradient_sums
        return Need(
            plan,
            step=replace(cost, bytes=cost.bytes + gradient_sums, seconds=cost.seconds * parts),
            update_bytes=self.memory.update + gradient_sums,
            score_bytes=self.pending_bytes,
            parts=ceil(parts),
            kept_bytes=kept_bytes,
        )

    def _score_bytes(self, shape: Shape, plan: Plan, probe_room: ProbeRoom) -> int:
        part = self._largest_part(shape, plan)
        costs = (
            self.costs.score(plan.tile_tokens, each, probe_room) for each in part.extremes or [part]
        )
        reference_bytes = self.memory.adapters if self.has_reference else 0
        return max(cost.bytes for cost in costs) + self.pending_bytes + reference_bytes

    def _fill_bytes(self, fill: Fill, room: int) -> int:
        shape = Shape(fill.rows, max(self.widest, fill.tile_tokens), targets=1)
        cost = self.costs.score(fill.rows * fill.tile_tokens, shape, self._probe_room(room))
        return with_margin(cost.bytes) + fill.bytes + self.pending_bytes

    def _probe_room(self, room: int, only_if_it_fits: bool = False) -> ProbeRoom:
        safe = int(0.9 * (room - self.pending_bytes))
        useful = safe - int(0.9 * _MARGIN_BYTES) if only_if_it_fits else safe
        return ProbeRoom(safe, useful)

    def _keeping_blocks(self, need: Need, room: int) -> Need:
        """Find the most blocks that can keep their activations, in the smallest cheap parts."""
        plan = need.plan
        if plan.inputs_on_disk or plan.tile_tokens < self.tile_tokens:
            return need
        part = min(plan.part_tokens, self._cheap_part_sizes()[-1], key=lambda tokens: tokens or inf)
        best = need
        low, high = 0, self.blocks
        while high - low > 1:
            middle = (low + high) // 2
            keeping = replace(plan, part_tokens=part, keep_blocks=middle)
            found = self.need(keeping, room, only_if_it_fits=True)
            if found.bytes <= room:
                best = found
                low = middle
            else:
                high = middle
        return best

    def _keeping_short_parts(self, need: Need, room: int) -> Need:
        """Find the most positions for which all blocks can keep their activations."""
        assert self.train
        best = need
        low, high = 0, self.train.positions
        guess = min(self.tile_tokens, self.train.width)
        for _ in range(4):  # Each guess costs a probe.
            if self.sizes:  # No real part is to fall far short of what the plan predicts.
                guess = self.sizes[max(0, bisect_right(self.sizes, guess) - 1)]
            if not max(MIN_WIDTH - 1, 1.05 * low) < guess < high:
                break
            found = self.need(replace(need.plan, keep_tokens=guess), room, only_if_it_fits=True)
            if found.bytes <= room:
                best = found
                low = guess
            else:
                high = guess
            in_proportion = int(guess * (room - found.margin_bytes) / max(1, found.kept_bytes))
            guess = min(high - 1, in_proportion)
        return best

    def _largest_part(self, shape: Shape, plan: Plan) -> Shape:
        """Return the most of `shape` that runs at once. A row is never divided."""
        positions = max(plan.part_tokens or shape.positions, self.examples_in_a_row * shape.width)
        if positions >= shape.positions:
            return shape
        rows = ceil((positions - shape.shared) / (shape.width - shape.shared))
        return Shape.holding(rows, shape.width, shape.targets, positions)

    def _part_sizes(self) -> list[int | None]:
        """List None for all rows at once, and then the positions of ever fewer, down to one row.

        These are half as many each time, and the fewest that still fill a tile in equal parts.
        """
        shape = self.shapes[0]
        rows = ceil(shape.rows / self.examples_in_a_row)

        def positions(rows: int) -> int:
            return shape.resized(rows * self.examples_in_a_row, shape.width).positions

        counts = {ceil(rows / 2**halvings) for halvings in range(rows.bit_length() + 1)}
        fill_a_tile = 1 + bisect_left(range(1, rows), self.tile_tokens, key=positions)
        counts.add(ceil(rows / (rows // fill_a_tile)))
        return [None, *(positions(count) for count in sorted(counts - {rows}, reverse=True))]

    def _cheap_part_sizes(self) -> list[int | None]:
        """List the sizes of parts, from the lean one down, that cost less than recomputing."""
        sizes = self._part_sizes()
        sizes = sizes[sizes.index(self.lean_part_size) :]
        return [size for size in sizes if self._is_within(size, self.profile.recomputing_costs)]

    def _is_within(self, part_size: int | None, slowdown: float) -> bool:
        """Tell whether parts of this size fill a tile, and take at most so many times as long."""
        if not part_size:
            return True
        return part_size >= self.tile_tokens and self.part_costs.slowdown(part_size) <= slowdown

    def _plans(self) -> Iterator[Plan]:
        """Yield the plans that the model and the settings allow, from fastest to leanest."""
        parts = self._part_sizes()
        parts = parts[parts.index(self.lean_part_size) :]
        keeping = Plan(recompute=False, tile_tokens=self.tile_tokens)
        if self.support is Support.WHOLE:
            yield from (replace(keeping, part_tokens=part) for part in parts)
            return
        if self.train and self.may_keep:
            yield from (replace(keeping, part_tokens=part) for part in self._cheap_part_sizes())
        for on_disk in self._choices_of_disk():
            recomputing = replace(keeping, recompute=True, inputs_on_disk=on_disk)
            yield from (replace(recomputing, part_tokens=part) for part in parts)
            tile_tokens = self.tile_tokens // 2
            while not self.tile_is_fixed and tile_tokens >= _SMALLEST_TILE:
                yield replace(recomputing, tile_tokens=tile_tokens, part_tokens=parts[-1])
                tile_tokens //= 2

    def _choices_of_disk(self) -> list[bool]:
        """List the values that a plan's `inputs_on_disk` may have, the faster first."""
        if not self.train or self.offload == "none":
            return [False]
        if self.offload == "auto":
            return [False, True]
        return [True]


def _leanness(plan: Plan) -> tuple[float, ...]:
    """Return a key for sorting, which is higher for a plan that needs less memory."""
    return (
        plan.recompute,
        plan.inputs_on_disk,
        -(plan.part_tokens or inf),
        -plan.tile_tokens,
        -plan.keep_blocks,
        -plan.keep_tokens,
    )
