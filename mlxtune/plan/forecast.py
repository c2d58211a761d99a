"""The plan of a run as people read it: where the memory goes, and what that costs."""

import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlxtune.device.limits import Budget
from mlxtune.engine import Plan
from mlxtune.errors import DoesNotFitError, format_list
from mlxtune.places import cache_folder
from mlxtune.plan.extrapolation import Shape
from mlxtune.plan.frozen_cache import CacheDecision
from mlxtune.plan.phases import Phase
from mlxtune.plan.planner import Need, Planner
from mlxtune.text import count, duration, size

FORMAT_VERSION = 1
_DISK_BYTES_PER_SECOND = 2e9


@dataclass(frozen=True)
class Forecast:
    """The plan of a run, with all that it is expected to need.

    `host_bytes` is the process apart from MLX. `estimated` means that nothing was measured.
    `steps` is the whole run's work, as a multiple of the longest step.
    """

    planner: Planner
    need: Need
    caching: CacheDecision
    budget: Budget
    host_bytes: int
    cache_bytes: int
    least_cache_bytes: int
    cache_is_fixed: bool
    estimated: bool
    longest_rows: tuple[str, ...] = ()
    steps: float = 0
    max_seq_length: int | None = None
    max_seq_length_in_memory: int | None = None
    changes: tuple[str, ...] = ()
    phases: tuple[Phase, ...] = ()

    @property
    def peak_bytes(self) -> int:
        return self.planner.memory.resident + self.need.peak_bytes

    @property
    def process_bytes(self) -> int:
        return self.planner.memory.resident + self.most_bytes + self.host_bytes + self.cache_bytes

    @property
    def most_bytes(self) -> int:
        """What a step or another phase needs at the most."""
        return max([self.need.bytes, *(phase.bytes for phase in self.phases)])

    @property
    def seconds(self) -> float | None:
        """Filling the frozen cache is reckoned from its share of the arithmetic."""
        steps = self.steps + self.caching.filling_tokens / self._longest.positions
        return self.need.step.seconds * steps or None if self.fits else None

    @property
    def scratch_bytes(self) -> int:
        """The most that is on disk at once."""
        return self.need.step.disk_bytes

    @property
    def disk_traffic(self) -> tuple[int, int]:
        """The bytes that the longest step reads and writes."""
        written = self.scratch_bytes * self.need.parts
        return 2 * written + 2 * self.planner.memory.streamed * self.need.parts, written

    @property
    def fits(self) -> bool:
        return self.process_bytes <= self.budget.limit

    @property
    def room(self) -> int:
        """What the limit leaves for an iteration, with no more cache than must be."""
        fixed = self.planner.memory.resident + self.host_bytes + self.least_cache_bytes
        return self.budget.limit - fixed

    def check(self) -> None:
        """Refuse a run that does not fit, in memory or on the disk."""
        if self.estimated or not self.fits:
            raise DoesNotFitError(self.as_text())
        folder, needed = cache_folder(), self.scratch_bytes
        if needed and needed > (free := shutil.disk_usage(folder).free):
            raise DoesNotFitError(
                f"Block inputs need {size(needed)} on disk, but {folder} has {size(free)} free."
                " Make room, name another folder in MLXTUNE_CACHE, or lower max_seq_length."
            )

    def parts(self) -> dict[str, int]:
        memory, need = self.planner.memory, self.need
        held = (
            "block inputs" if need.plan.recompute and not need.plan.keep_blocks else "activations"
        )
        highest = sorted(self.phases, key=lambda phase: phase.bytes)[-1:]
        return {
            "weights": memory.weights,
            "adapters": memory.adapters,
            "optimizer": memory.optimizer,
            held: need.step.held_bytes,
            "working set": need.peak_bytes - need.step.held_bytes,
            **{f"more for {p.name}": p.bytes - need.bytes for p in highest if p.bytes > need.bytes},
            "host": self.host_bytes,
            "cache and margin": self.cache_bytes + need.bytes - need.peak_bytes,
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "fits": self.fits,
            "estimate": self.estimated,
            "peak_bytes": self.peak_bytes,
            "process_bytes": self.process_bytes,
            "budget_bytes": self.budget.target,
            "validation_peak_bytes": self.planner.memory.resident + self.need.score_bytes,
            "parts": {name.replace(" ", "_"): part for name, part in self.parts().items()},
            **{f"{phase.name}_bytes": phase.bytes for phase in self.phases},
            "plan": dataclasses.asdict(self.need.plan),
            "weights_on_disk": bool(self.planner.memory.streamed),
            "frozen_cache": self.caching.as_json(),
            "disk_bytes_per_step": dict(zip(("read", "written"), self.disk_traffic, strict=True)),
            "longest_batch": {
                "rows": self._longest.rows,
                "seq_len": self._longest.width + 1,
                "origins": self.longest_rows,
            },
            "seconds": self.seconds,
            "max_seq_length": self.max_seq_length,
            "max_seq_length_in_memory": self.max_seq_length_in_memory,
            "changes": self.changes,
        }

    def as_text(self) -> str:
        resident, longest = self.planner.memory.resident, self._longest
        verdict = f"Plan: {describe(self.need.plan)}." if self.fits else "This run does not fit."
        origins = f" ({format_list(self.longest_rows)})" if self.longest_rows else ""
        lines = [
            verdict + (" An estimate: no weights were loaded." if self.estimated else ""),
            *(f"  {name:<17}{size(part):>9}" for name, part in self.parts().items()),
            f"  {'whole process':<17}{size(self.process_bytes):>9}"
            f" of a budget of {size(self.budget.target)}",
            f"MLX peaks at {size(self.peak_bytes)}"
            + (f", at {size(resident + self.need.score_bytes)} in validation" * self._validates)
            + f", and holds {size(resident)} while saving.",
            f"Longest batch: {longest.rows} x {longest.width + 1:,} tokens{origins}.",
        ]
        lines += [self.caching.as_text(), *(p.text for p in self.phases), *self._disk_lines()]
        if self.seconds:
            lines.append(f"Time: roughly {duration(self.seconds)}.")
        if self.max_seq_length and self.fits:
            most, in_memory = self.max_seq_length, self.max_seq_length_in_memory
            aside = f", and up to {in_memory:,} without the disk" if in_memory else ""
            lines.append(f"Rows of up to {most:,} tokens would fit{aside * (in_memory != most)}.")
        if self.changes:
            lines += ["Any one of these would make it fit:", *(f"  {c}" for c in self.changes)]
        return "\n".join(lines)

    def in_brief(self) -> str:
        """For a run that has room to spare."""
        fits = f"It fits, in {size(self.process_bytes)} of a budget of {size(self.budget.target)}"
        fits += f", and will take roughly {duration(self.seconds)}." if self.seconds else "."
        cache = [self.caching.as_text()] * bool(self.caching.cache or self.caching.lacks_room)
        return "\n".join([fits, *cache, *(p.text for p in self.phases), *self._disk_lines()])

    def _disk_lines(self) -> Iterator[str]:
        read, written = self.disk_traffic
        if streamed := self.planner.memory.streamed:
            yield f"{size(streamed)} of weights stay on disk, and are read as they are needed."
        if written:
            total = size(written * self.steps)
            yield f"Block inputs write up to {size(written)} a step to disk, about {total} in all."
        if read:
            seconds = (read + written) / _DISK_BYTES_PER_SECOND
            yield f"At 2 GB/s the disk takes {seconds:.2g} s a step, mostly while tiles compute."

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
    how += ", with block inputs on disk" * plan.inputs_on_disk
    how += f", at most {plan.part_tokens:,} tokens at once" if plan.part_tokens else ""
    kept = [f"in the top {count(plan.keep_blocks, 'block')}"] * bool(plan.keep_blocks)
    kept += [f"for up to {plan.keep_tokens:,} tokens"] * bool(plan.keep_tokens)
    return how + f", but keep activations {' and '.join(kept)}" * bool(kept)
