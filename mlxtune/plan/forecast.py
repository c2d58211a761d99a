"""The plan of a run as people read it: where the memory goes, and what that costs."""

import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlxtune.device.limits import Budget
from mlxtune.engine import Plan
from mlxtune.errors import DoesNotFitError, format_list
from mlxtune.frozen.teacher import LoadedTeacher
from mlxtune.places import cache_folder
from mlxtune.plan.extrapolation import Shape
from mlxtune.plan.frozen_cache import CacheDecision
from mlxtune.plan.phases import Phase
from mlxtune.plan.planner import Need, Planner
from mlxtune.text import count, duration, size

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Forecast:
    """The plan of a run, with all that it is expected to need."""

    planner: Planner
    need: Need
    caching: CacheDecision
    budget: Budget
    host_bytes: int  # The process apart from MLX.
    cache_bytes: int  # The limit of MLX's buffer cache.
    least_cache_bytes: int
    cache_is_fixed: bool  # Whether the user has set that limit.
    estimated: bool  # Whether the figures come from shapes alone, with nothing measured.
    longest_rows: tuple[str, ...] = ()  # Where the rows of the longest batch come from.
    steps: float = 0  # The whole run's work, as a multiple of the longest step.
    max_seq_length: int | None = None  # The longest rows that would fit.
    max_seq_length_in_memory: int | None = None  # The same, without the disk.
    changes: tuple[str, ...] = ()  # Any one of these would make the run fit.
    phases: tuple[Phase, ...] = ()
    teacher: LoadedTeacher | None = None

    @property
    def peak_bytes(self) -> int:
        """MLX's peak in an iteration."""
        return self.planner.memory.resident + self.need.peak_bytes

    @property
    def process_bytes(self) -> int:
        """The most that the whole process takes, including the margin."""
        return self.planner.memory.resident + self.most_bytes + self.host_bytes + self.cache_bytes

    @property
    def most_bytes(self) -> int:
        """What a step or another phase needs at the most."""
        return max([self.need.bytes, *(phase.bytes for phase in self.phases)])

    @property
    def seconds(self) -> float | None:
        """The whole run's time with filling the frozen cache, if it fits and was timed."""
        if not self.fits:
            return None
        steps = self.steps + self.caching.filling_tokens / self._longest.positions
        return self.need.step.seconds * steps or None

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
        folder = cache_folder()
        needed = self.scratch_bytes
        if needed and needed > (free := shutil.disk_usage(folder).free):
            raise DoesNotFitError(
                f"Block inputs need {size(needed)} on disk, but {folder} has {size(free)} free."
                " Make room, name another folder in MLXTUNE_CACHE, or lower max_seq_length."
            )

    def parts(self) -> dict[str, int]:
        """Divide `process_bytes` into named parts."""
        memory, need = self.planner.memory, self.need
        recomputes_all = need.plan.recompute and not need.plan.keep_blocks
        held = "block inputs" if recomputes_all else "activations"
        parts = {
            "weights": memory.weights,
            "adapters": memory.adapters,
            "optimizer": memory.optimizer,
            held: need.step.held_bytes,
            "working set": need.peak_bytes - need.step.held_bytes,
        }
        if self.most_bytes > need.bytes:
            largest = max(self.phases, key=lambda phase: phase.bytes)
            parts[f"more for {largest.name}"] = largest.bytes - need.bytes
        parts["host"] = self.host_bytes
        parts["cache and margin"] = self.cache_bytes + need.bytes - need.peak_bytes
        return parts

    def as_json(self) -> dict[str, Any]:
        read, written = self.disk_traffic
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
            "profile": self.planner.profile.as_json(),
            "weights_on_disk": bool(self.planner.memory.streamed),
            "frozen_cache": self.caching.as_json(),
            "disk_bytes_per_step": {"read": read, "written": written},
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
        """Describe the plan in full, as `mlxtune plan` prints it."""
        verdict = f"Plan: {describe(self.need.plan)}." if self.fits else "This run does not fit."
        if self.estimated:
            verdict += " An estimate: no weights were loaded."
        lines = [verdict, *self._memory_lines()]
        lines.append(self.planner.profile.as_text())
        lines.append(self.caching.as_text())
        lines.extend(phase.text for phase in self.phases)
        lines.extend(self._disk_lines())
        if self.seconds:
            lines.append(f"Time: roughly {duration(self.seconds)}.")
        elif self.fits and any(phase.name == "sampling" for phase in self.phases):
            lines.append("Time: the run gives a range once it has seen how much the model writes.")
        if self.max_seq_length and self.fits:
            line = f"Rows of up to {self.max_seq_length:,} tokens would fit"
            in_memory = self.max_seq_length_in_memory
            if in_memory and in_memory != self.max_seq_length:
                line += f", and up to {in_memory:,} without the disk"
            lines.append(f"{line}.")
        if self.changes:
            lines.append("Any one of these would make it fit:")
            lines.extend(f"  {change}" for change in self.changes)
        return "\n".join(lines)

    def in_brief(self) -> str:
        """Describe the plan in a few lines, for a run that has room to spare."""
        fits = f"It fits, in {size(self.process_bytes)} of a budget of {size(self.budget.target)}"
        if self.seconds:
            fits += f", and will take roughly {duration(self.seconds)}"
        lines = [f"{fits}."]
        if self.caching.cache or self.caching.lacks_room:
            lines.append(self.caching.as_text())
        lines.extend(phase.text for phase in self.phases)
        lines.extend(self._disk_lines())
        return "\n".join(lines)

    def _memory_lines(self) -> Iterator[str]:
        for name, part in self.parts().items():
            yield f"  {name:<17}{size(part):>9}"
        whole = f"{'whole process':<17}{size(self.process_bytes):>9}"
        yield f"  {whole} of a budget of {size(self.budget.target)}"

        resident = self.planner.memory.resident
        peaks = f"MLX peaks at {size(self.peak_bytes)}"
        if self.planner.train and self.planner.score:
            peaks += f", at {size(resident + self.need.score_bytes)} in validation"
        yield f"{peaks}, and holds {size(resident)} while saving."

        origins = f" ({format_list(self.longest_rows)})" if self.longest_rows else ""
        yield f"Longest batch: {self._longest.rows} x {self._longest.width + 1:,} tokens{origins}."

    def _disk_lines(self) -> Iterator[str]:
        read, written = self.disk_traffic
        if streamed := self.planner.memory.streamed:
            yield f"{size(streamed)} of weights stay on disk, and are read as they are needed."
        if written:
            total = size(written * self.steps)
            yield f"Block inputs write up to {size(written)} a step to disk, about {total} in all."
        if read:
            speed = self.planner.profile.disk_bytes_per_second
            yield (
                f"At {speed / 1e9:g} GB/s the disk takes {(read + written) / speed:.2g} s a step,"
                " mostly while tiles compute."
            )

    @property
    def _longest(self) -> Shape:
        """The largest batch of training, or else that of evaluation."""
        return self.planner.shapes[0]


def describe(plan: Plan) -> str:
    """Say what a plan does, in words that can follow "The plan is to"."""
    if plan.recompute:
        text = f"recompute in tiles of {plan.tile_tokens} tokens"
    else:
        text = "keep activations"
    if plan.inputs_on_disk:
        text += ", with block inputs on disk"
    if plan.part_tokens:
        text += f", at most {plan.part_tokens:,} tokens at once"
    kept = []
    if plan.keep_blocks:
        kept.append(f"in the top {count(plan.keep_blocks, 'block')}")
    if plan.keep_tokens:
        kept.append(f"for up to {plan.keep_tokens:,} tokens")
    if kept:
        text += f", but keep activations {' and '.join(kept)}"
    return text
