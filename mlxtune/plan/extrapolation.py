"""Reach a large batch through smaller ones, so that measuring it can never overflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from numpy.polynomial import Polynomial

from mlxtune.engine.batch import Batch
from mlxtune.engine.scorer import piece_positions
from mlxtune.engine.tile import MIN_WIDTH

_MOST_EXTREMES = 3  # Each is probed. With more, only the one shape that covers them all is probed.


@dataclass(frozen=True)
class Shape:
    """The size of a batch: `rows` by `width` positions, of which `targets` are trained.

    The first `shared` columns run once for all rows. Any layout has such a shape with the same
    positions, and `batch` is the layout itself, if known. A shape that only covers several others
    lists them as its `extremes`.
    """

    rows: int
    width: int
    targets: int
    shared: int = 0
    batch: Batch | None = field(default=None, compare=False)
    extremes: tuple["Shape", ...] = field(default=(), compare=False)

    @classmethod
    def holding(cls, rows: int, width: int, targets: int, positions: int) -> "Shape":
        """Make a shape of this `width` with about so many `positions`, by sharing columns."""
        if positions <= width:
            return cls(1, width, min(targets, positions))
        rows = max(rows, ceil(positions / width))
        shared = (rows * width - positions) // (rows - 1)
        return cls(rows, width, min(targets, positions), min(shared, width - 1))

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        shape = cls.holding(batch.rows, batch.width, batch.targets, batch.positions)
        return replace(shape, batch=batch)

    @classmethod
    def covering(cls, shapes: Sequence["Shape"]) -> "Shape":
        """Make a shape that is as heavy, as wide and as densely trained as any of these."""
        given = (each for shape in shapes for each in shape.extremes or [shape])
        extremes: list[Shape] = []
        for shape in sorted(given, key=cls._extent, reverse=True):
            if not any(other._covers(shape) for other in extremes):
                extremes.append(shape)
        heaviest = extremes[0]
        if len(extremes) == 1:
            return heaviest
        width = max(shape.width for shape in shapes)
        targets = max(shape.targets for shape in shapes)
        cover = cls.holding(heaviest.rows, width, targets, heaviest.positions)
        return replace(cover, extremes=tuple(extremes) if len(extremes) <= _MOST_EXTREMES else ())

    def _covers(self, other: "Shape") -> bool:
        return all(own >= its for own, its in zip(self._extent(), other._extent(), strict=True))

    def _extent(self) -> tuple[int, int, int]:
        """Return the three figures with which memory grows."""
        return self.positions, self.width, min(self.targets, piece_positions())

    @property
    def positions(self) -> int:
        return self.shared + self.rows * (self.width - self.shared)

    def unshared(self) -> "Shape":
        """Return the full rectangle, where each row has its own copy of any shared target."""
        copies = (self.rows - 1) * min(self.shared, self.targets)
        return Shape(self.rows, self.width, self.targets + copies)

    def times(self, count: int) -> "Shape":
        """Return the shape of so many batches like this one that run as one."""
        if count == 1:
            return self
        return Shape.holding(
            self.rows * count, self.width, self.targets * count, self.positions * count
        )

    def resized(self, rows: int, width: int) -> "Shape":
        """Return a shape of this size, of whose width the same fraction is shared."""
        if (rows, width) == (self.rows, self.width):
            return self
        shared = self.shared * width // self.width if rows > 1 else 0
        shape = Shape(rows, width, targets=0, shared=shared)
        return replace(shape, targets=min(self.targets, shape.positions))


@dataclass(frozen=True)
class Cost:
    """The peak memory and the time of some work.

    `held_bytes` is the part of `bytes` that waits for the backward pass in memory.
    """

    bytes: int
    seconds: float
    held_bytes: int = 0
    disk_bytes: int = 0


@dataclass(frozen=True)
class ProbeRoom:
    """The bounds on measuring.

    No probe may need more than `safe` bytes. Of a cost above `useful`, a rough figure will do.
    """

    safe: int
    useful: int


@dataclass(frozen=True)
class Probe:
    """A measurement at one `shape`: the `bytes` that it took, and the `cost` of the whole work."""

    shape: Shape
    bytes: int
    cost: Cost


def cost_at(goal: Shape, measure: Callable[[Shape], Probe], room: ProbeRoom, linear: bool) -> Cost:
    """Measure ever larger shapes up to `goal`, and extrapolate once the next might not fit.

    Memory grows with the positions, and unless `linear` at worst with the width's square.
    """
    ladder = _ladder(goal)
    probes = [measure(ladder[0])]
    while probes[-1].shape != goal:
        ahead = _shapes_ahead(probes[-1].shape, ladder)
        safe = [shape for shape in ahead if _most_bytes(probes, shape, linear) <= room.safe]
        if not safe and len(probes) == 1:
            safe = ladder[1:2]  # The first two shapes are too small to matter.
        if not safe or (len(probes) > 2 and probes[-1].cost.bytes > room.useful):
            return _extrapolate(probes, goal, linear)
        probes.append(measure(safe[-1]))
    return probes[-1].cost


def _ladder(goal: Shape) -> list[Shape]:
    """List shapes up to `goal`, each about twice the last: first more rows, then longer ones."""
    shape = goal
    shapes = [shape]
    while shape.width >= 2 * MIN_WIDTH:
        shape = shape.resized(shape.rows, ceil(shape.width / 2))
        shapes.append(shape)
    while shape.rows > 1:
        shape = shape.resized(ceil(shape.rows / 2), shape.width)
        shapes.append(shape)
    return shapes[::-1]


def _shapes_ahead(last: Shape, ladder: list[Shape]) -> list[Shape]:
    """List the shapes that could be measured after `last`, the smallest first."""
    ahead = [shape for shape in ladder if shape.positions > last.positions]
    if ahead[0].rows != last.rows:
        return ahead
    # Where doubling the width is too bold, a shorter stride may do.
    goal = ladder[-1]
    widths = (round(last.width * stride) for stride in (1.15, 1.4))
    return [goal.resized(last.rows, width) for width in widths if width < ahead[0].width] + ahead


def _most_bytes(probes: list[Probe], shape: Shape, linear: bool) -> float:
    """Return the most that a probe of `shape` can need, judging by the last two."""

    def area(shape: Shape) -> int:
        return shape.positions * shape.width

    def size(shape: Shape) -> int:
        return shape.positions if linear else area(shape)

    last = probes[-1]
    bound = last.bytes * area(shape) / area(last.shape)
    if len(probes) > 1 and shape.positions <= 2.1 * last.shape.positions:
        # Much of a probe may not grow at all. Allow for a little more than the rate so far.
        previous = probes[-2]
        rise = max(last.bytes - previous.bytes, 0.02 * last.bytes)
        last_stride = size(last.shape) - size(previous.shape)
        next_stride = size(shape) - size(last.shape)
        bound = min(bound, last.bytes + 1.3 * rise * next_stride / last_stride)
    return bound


def _extrapolate(probes: list[Probe], goal: Shape, linear: bool) -> Cost:
    """Follow the line through the last two probes, or the parabola through three if higher."""
    sizes = [0, *(probe.shape.positions for probe in probes)]
    peaks = [0, *(probe.cost.bytes for probe in probes)]
    highest: float = peaks[-1]
    for degree in [1] if linear or len(probes) < 3 else [1, 2]:
        points = degree + 1
        curve = Polynomial.fit(sizes[-points:], peaks[-points:], degree)
        highest = max(highest, float(curve(goal.positions)))
    peak = round(highest)
    cost = probes[-1].cost
    times = goal.positions / sizes[-1]
    return Cost(peak, cost.seconds * times, min(peak, round(cost.held_bytes * times)))
