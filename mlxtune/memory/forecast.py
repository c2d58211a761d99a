"""The plan of a run as people read it: where the memory goes, and what to change if it must."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mlxtune.engine import Plan
from mlxtune.engine.batch import MIN_WIDTH
from mlxtune.errors import some
from mlxtune.memory.climb import Shape
from mlxtune.memory.limits import Budget
from mlxtune.memory.planner import Need, Planner
from mlxtune.text import duration, size

FORMAT_VERSION = 1
MIN_CACHE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Forecast:
    """`host_bytes` is the process apart from MLX. `estimated` means that nothing was measured."""

    planner: Planner
    need: Need
    budget: Budget
    host_bytes: int
    cache_bytes: int
    estimated: bool
    longest_rows: tuple[str, ...] = ()
    seconds: float | None = None
    max_seq_length: int | None = None
    changes: tuple[str, ...] = ()

    @property
    def peak_bytes(self) -> int:
        return self.planner.ledger.resident + self.need.peak_bytes

    @property
    def process_bytes(self) -> int:
        return self.peak_bytes + self.host_bytes + self.cache_bytes + self.need.margin_bytes

    @property
    def fits(self) -> bool:
        return self.process_bytes <= self.budget.limit

    @property
    def room(self) -> int:
        """What the limit leaves for an iteration."""
        return self.budget.limit - self.process_bytes + self.need.bytes

    def parts(self) -> dict[str, int]:
        ledger, need = self.planner.ledger, self.need
        return {
            "weights": ledger.weights,
            "adapters": ledger.adapters,
            "optimizer": ledger.optimizer,
            "block inputs" if need.plan.recompute else "activations": need.step.held_bytes,
            "working set": need.peak_bytes - need.step.held_bytes,
            "host": self.host_bytes,
            "cache and margin": self.cache_bytes + need.margin_bytes,
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "fits": self.fits,
            "estimate": self.estimated,
            "peak_bytes": self.peak_bytes,
            "process_bytes": self.process_bytes,
            "budget_bytes": self.budget.target,
            "validation_peak_bytes": self.planner.ledger.resident + self.need.score_bytes,
            "parts": {name.replace(" ", "_"): count for name, count in self.parts().items()},
            "plan": dataclasses.asdict(self.need.plan),
            "longest_batch": {
                "rows": self._longest.rows,
                "seq_len": self._longest.width + 1,
                "origins": self.longest_rows,
            },
            "seconds": self.seconds,
            "max_seq_length": self.max_seq_length,
            "changes": self.changes,
        }

    def as_text(self) -> str:
        resident, longest = self.planner.ledger.resident, self._longest
        verdict = f"Plan: {describe(self.need.plan)}." if self.fits else "This run does not fit."
        origins = f" ({some(self.longest_rows)})" if self.longest_rows else ""
        lines = [
            verdict + (" An estimate: no weights were loaded." if self.estimated else ""),
            *(f"  {name:<17}{size(count):>9}" for name, count in self.parts().items()),
            f"  {'whole process':<17}{size(self.process_bytes):>9}"
            f" of a budget of {size(self.budget.target)}",
            f"MLX peaks at {size(self.peak_bytes)}"
            + (f", at {size(resident + self.need.score_bytes)} in validation" * self._validates)
            + f", and holds {size(resident)} while saving.",
            f"Longest batch: {longest.rows} x {longest.width + 1:,} tokens{origins}.",
        ]
        if self.seconds:
            lines.append(f"Time: roughly {duration(self.seconds)}.")
        if self.max_seq_length and self.fits:
            lines.append(f"Rows of up to {self.max_seq_length:,} tokens would fit.")
        if self.changes:
            lines += ["Any one of these would make it fit:", *(f"  {c}" for c in self.changes)]
        return "\n".join(lines)

    @property
    def _longest(self) -> Shape:
        shape = self.planner.train or self.planner.score
        assert shape
        return shape

    @property
    def _validates(self) -> bool:
        return bool(self.planner.train and self.planner.score)


def describe(plan: Plan) -> str:
    how = (
        f"recompute in tiles of {plan.tile_tokens} tokens" if plan.recompute else "keep activations"
    )
    return how + (f", with at most {plan.part_tokens:,} tokens at once" if plan.part_tokens else "")


def longest_that_fits(forecast: Forecast, up_to: int, stretch: bool = False) -> int | None:
    """The largest `max_seq_length` that fits. `stretch` assumes that rows are that long."""

    def cut(shape: Shape | None, length: int) -> Shape | None:
        if shape and stretch:
            return Shape(shape.rows, length - 1, shape.rows * (length - 1))
        return shape and shape.resized(shape.rows, min(shape.width, length - 1))

    def fits(length: int) -> bool:
        whole = forecast.planner
        planner = replace(whole, train=cut(whole.train, length), score=cut(whole.score, length))
        return _with_doubt(planner.leanest(forecast.room)) <= forecast.room

    return _largest(fits, MIN_WIDTH + 1, up_to)


def changes_that_fit(forecast: Forecast, trained_blocks: int) -> list[str]:
    planner, need, changes = forecast.planner, forecast.need, []
    longest = max(shape.width for shape in (planner.train, planner.score) if shape)
    if length := longest_that_fits(forecast, longest):
        changes.append(f"max_seq_length: {length}")

    def fits_with(blocks: int) -> bool:
        # The tape never held the lowest eighth, so count on saving a little less of it.
        fewer = 1 - blocks / trained_blocks
        tape = max(0, fewer - 1 / 8) * need.step.held_bytes
        lighter = replace(need, step=replace(need.step, bytes=need.step.bytes - int(tape)))
        lighter = replace(lighter, update_bytes=int(need.update_bytes * (1 - fewer / 2)))
        saved = fewer * (planner.ledger.adapters + planner.ledger.optimizer)
        return _with_doubt(lighter) - saved <= forecast.room

    if planner.train and (blocks := _largest(fits_with, 1, trained_blocks - 1)):
        changes.append(f"num_layers: {blocks}")
    enough = forecast.process_bytes - need.bytes + _with_doubt(need, 0.15)
    megabytes = -(-enough // 10**7) * 10
    if forecast.budget.is_default:
        changes.append(f"a machine with {size(megabytes * 10**6)} to spare")
    else:
        changes.append(f"memory_budget: {megabytes}MB")
    return changes


def _with_doubt(need: Need, share: float = 0.03) -> int:
    """Advice has to hold in the next process too, whose figures differ a little."""
    return round(need.bytes * (1 + share)) + 4 * 2**20


def _largest(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """The largest number that passes, to within 3%."""
    if high < low or not holds(low):
        return None
    if holds(high):
        return high
    while high - low > max(1, low // 32):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
