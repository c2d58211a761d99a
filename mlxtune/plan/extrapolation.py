"""Reach a large batch through smaller ones, so that measuring it can never overflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import ge

from numpy.polynomial import Polynomial

from mlxtune.engine.batch import Batch
from mlxtune.engine.scorer import piece_positions
from mlxtune.engine.tile import MIN_WIDTH

_MOST_EXTREMES = 3  # Each is probed. Past so many, the one shape that covers them all is.


@dataclass(frozen=True)
class Shape:
    """A padded batch whose first `shared` columns run once, and how many positions are trained.

    Any layout has such a shape with the same positions. `batch` is the layout itself, if known.
    A shape that only covers several others lists them as its `extremes`.
    """

    rows: int
    width: int
    targets: int
    shared: int = 0
    batch: Batch | None = field(default=None, compare=False)
    extremes: tuple["Shape", ...] = field(default=(), compare=False)

    @classmethod
    def holding(cls, rows: int, width: int, targets: int, positions: int) -> "Shape":
        rows = max(rows, -(-positions // width)) if positions > width else 1
        shared = max(0, rows * width - positions) // (rows - 1) if rows > 1 else 0
        return cls(rows, width, min(targets, positions), min(shared, width - 1))

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        shape = cls.holding(batch.rows, batch.width, batch.targets, batch.positions)
        return replace(shape, batch=batch)

    @classmethod
    def covering(cls, shapes: Sequence["Shape"]) -> "Shape":
        """One that is as heavy, as wide and as densely trained as any of these."""
        given = (each for shape in shapes for each in shape.extremes or [shape])
        extremes: list[Shape] = []
        for shape in sorted(given, key=cls._extent, reverse=True):
            if not any(all(map(ge, other._extent(), shape._extent())) for other in extremes):
                extremes.append(shape)
        if len(extremes) == 1:
            return extremes[0]
        width, targets = max(s.width for s in shapes), max(s.targets for s in shapes)
        cover = cls.holding(extremes[0].rows, width, targets, extremes[0].positions)
        return replace(cover, extremes=tuple(extremes) if len(extremes) <= _MOST_EXTREMES else ())

    def _extent(self) -> tuple[int, int, int]:
        return self.positions, self.width, min(self.targets, piece_positions())

    @property
    def positions(self) -> int:
        return self.shared + self.rows * (self.width - self.shared)

    def repeated(self, parts: int) -> float:
        """The shared positions that run again if the rows are divided into so many parts."""
        shared = (tile for tile in self.batch.tiles if tile.is_continued) if self.batch else ()
        return sum(t.width * max(0, parts * len(t.owners) / self.rows - 1) for t in shared)

    def unshared(self) -> "Shape":
        """The full rectangle, where each row has its own copy of any shared target."""
        copies = (self.rows - 1) * min(self.shared, self.targets)
        return Shape(self.rows, self.width, self.targets + copies)

    def times(self, count: int) -> "Shape":
        if count == 1:
            return self
        return Shape.holding(
            self.rows * count, self.width, self.targets * count, self.positions * count
        )

    def resized(self, rows: int, width: int) -> "Shape":
        if (rows, width) == (self.rows, self.width):
            return self
        shape = Shape(rows, width, 0, self.shared * width // self.width * (rows > 1))
        return replace(shape, targets=min(self.targets, shape.positions))


@dataclass(frozen=True)
class Cost:
    """`held_bytes` is the part of `bytes` that waits for the backward pass in memory."""

    bytes: int
    seconds: float
    held_bytes: int = 0
    disk_bytes: int = 0


@dataclass(frozen=True)
class Room:
    """No probe may need more than `safe`. Of a cost above `useful`, a rough figure will do."""

    safe: int
    useful: int


@dataclass(frozen=True)
class Point:
    """What a probe itself needed, and what that says about the whole step."""

    probe_bytes: int
    cost: Cost


def climb(measure: Callable[[Shape], Point], goal: Shape, room: Room, linear: bool) -> Cost:
    """The cost at `goal`: measured if that is sure to fit in `room`, or else extrapolated.

    Memory grows with the positions, and unless `linear` at worst with the width's square.
    """
    ladder = _ladder(goal)
    seen = [(ladder[0], measure(ladder[0]))]  # Too small to matter, and so is the second.
    while (last := seen[-1][0]) != goal:
        ahead = [s for s in ladder if s.positions > last.positions]
        if ahead[0].rows == last.rows:  # Where doubling is too bold, a shorter stride may do.
            widths = (round(last.width * stride) for stride in (1.15, 1.4))
            ahead[:0] = [goal.resized(last.rows, w) for w in widths if w < ahead[0].width]
        safe = [shape for shape in ahead if _bound(seen, shape, linear) <= room.safe]
        safe = safe or (ladder[1:2] if len(seen) == 1 else [])
        if not safe or (len(seen) > 2 and seen[-1][1].cost.bytes > room.useful):
            return _extrapolate(seen, goal, linear)
        seen.append((safe[-1], measure(safe[-1])))
    return seen[-1][1].cost


def _ladder(goal: Shape) -> list[Shape]:
    """Each shape is about twice the one before: first more rows, then longer ones."""
    shapes = [goal]
    while (last := shapes[-1]).width >= 2 * MIN_WIDTH:
        shapes.append(last.resized(last.rows, -(-last.width // 2)))
    while (last := shapes[-1]).rows > 1:
        shapes.append(last.resized(-(-last.rows // 2), last.width))
    return shapes[::-1]


def _bound(seen: list[tuple[Shape, Point]], shape: Shape, linear: bool) -> float:
    """The most that a probe of `shape` can need."""

    def extent(shape: Shape, power: int) -> int:
        return shape.positions * shape.width ** (power - 1)

    last, point = seen[-1]
    bound = point.probe_bytes * extent(shape, 2) / extent(last, 2)
    if len(seen) > 1:
        # Much of a probe may not grow at all. Allow for a little more than the rate so far.
        rise = max(point.probe_bytes - seen[-2][1].probe_bytes, 0.02 * point.probe_bytes)
        x0, x1, x2 = (extent(s, 1 if linear else 2) for s in (seen[-2][0], last, shape))
        if shape.positions <= 2.1 * last.positions:
            bound = min(bound, point.probe_bytes + 1.3 * rise * (x2 - x1) / (x1 - x0))
    return bound


def _extrapolate(seen: list[tuple[Shape, Point]], goal: Shape, linear: bool) -> Cost:
    """Along the line through the last two probes, or the parabola through three if higher."""
    sizes = [0, *(shape.positions for shape, _ in seen)]
    peaks = [0, *(point.cost.bytes for _, point in seen)]
    degrees = [1] if linear or len(seen) < 3 else [1, 2]
    fits = (Polynomial.fit(sizes[-n - 1 :], peaks[-n - 1 :], n) for n in degrees)
    peak = round(max(peaks[-1], *(float(fit(goal.positions)) for fit in fits)))
    cost, times = seen[-1][1].cost, goal.positions / sizes[-1]
    return Cost(peak, cost.seconds * times, min(peak, round(cost.held_bytes * times)))
