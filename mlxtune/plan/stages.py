"""Add a step's memory and time up from those of its stages.

Near a step's peak, each stage begins only when the last has finished. So what it needs there does
not depend on the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from mlxtune.engine.pace import Stage
from mlxtune.engine.schedule import Schedule
from mlxtune.plan.extrapolation import Cost


@dataclass(frozen=True)
class StageCost:
    """A stage's `peak` and the `change` that it leaves, in bytes above what was live before it."""

    peak: float
    change: float
    seconds: float = 0


def stages(schedule: Schedule, blocks: range) -> list[Stage]:
    """List a step's stages in order, as if every recomputed block stored its input."""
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
    """Find a step's cost from those of all its `stages`, in order.

    `input_bytes` is one block's input. A block that the schedule rebuilds does not store that, and
    runs forward a second time just before the backward pass needs it.
    """
    rebuilt = schedule.rebuilt_blocks
    level = peak = held = seconds = 0.0
    for stage, cost in costs.items():
        if stage.work == "backward" and rebuilt and stage.block == rebuilt[-1]:
            level += len(rebuilt) * input_bytes
        if stage.work == "head":
            held = level
        peak = max(peak, level + cost.peak)
        level += cost.change
        seconds += cost.seconds
        if stage.work == "forward" and stage.block in rebuilt:
            level -= input_bytes
            seconds += cost.seconds
    disk_bytes = len(schedule.recomputed) * input_bytes if on_disk else 0
    return Cost(round(peak), seconds, round(held), disk_bytes)
