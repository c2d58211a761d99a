"""Add a step's memory and time up from those of its stages.

Each stage begins only when the last has finished, so what it needs does not depend on the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from mlxtune.engine.pace import Stage
from mlxtune.engine.schedule import Schedule
from mlxtune.plan.extrapolation import Cost


@dataclass(frozen=True)
class StageCost:
    """Its peak, and what it leaves behind, in bytes above what was live when it began."""

    peak: float
    change: float
    seconds: float = 0


def stages(schedule: Schedule, blocks: range) -> list[Stage]:
    """In order. Every recomputed block stores its input here, and none is rebuilt."""
    kept = range(schedule.lowest_kept, blocks.stop)
    return [
        Stage("embed"),
        *(Stage("forward", index) for index in range(blocks.start, schedule.lowest_kept)),
        *(Stage("keep", index) for index in kept),
        Stage("head"),
        *(Stage("release", index) for index in reversed(kept)),
        *(Stage("backward", index) for index in reversed(schedule.recomputed)),
        Stage("stem"),
    ]


def add_up(
    costs: Mapping[Stage, StageCost], schedule: Schedule, input_bytes: int, on_disk: bool
) -> Cost:
    """`costs` has those of all `stages`, in order. `input_bytes` is one block's input."""
    rebuilt = schedule.rebuilt_blocks
    level = peak = held = seconds = 0.0
    for stage, cost in costs.items():
        if stage.work == "backward" and stage.block in rebuilt[-1:]:
            level += len(rebuilt) * input_bytes
        if stage.work == "head":
            held = level
        peak, level = max(peak, level + cost.peak), level + cost.change
        seconds += cost.seconds
        if stage.work == "forward" and stage.block in rebuilt:
            level, seconds = level - input_bytes, seconds + cost.seconds
    return Cost(round(peak), seconds, round(held), len(schedule.recomputed) * input_bytes * on_disk)
