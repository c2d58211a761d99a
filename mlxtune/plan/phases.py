"""Work that comes between steps and has a peak of its own: sampling, a teacher or a tower."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

import mlx.nn as nn

from mlxtune.device import meter
from mlxtune.engine import Plan
from mlxtune.frozen.cache import GROUP_TOKENS
from mlxtune.frozen.teacher import LoadedTeacher
from mlxtune.generation.sampler import SequenceCost
from mlxtune.plan.demand import Demand
from mlxtune.plan.estimated_costs import EstimatedCosts
from mlxtune.plan.extrapolation import Room, Shape
from mlxtune.plan.planner import Need, Planner
from mlxtune.text import count, size

if TYPE_CHECKING:
    from mlxtune.vision.tower import Tower


@dataclass(frozen=True)
class Phase:
    """It needs `bytes` above what is live between steps, with its margin."""

    name: str
    bytes: int
    text: str


def reading_bytes(planner: Planner, plan: Plan, length: int, room: int) -> int:
    """What sampling needs apart from its sequences. Rounding up lets later calls reuse a probe."""
    return planner.scoring_bytes(plan, 1 << (length - 1).bit_length(), room)


def sampling(model: nn.Module, planner: Planner, plan: Plan, demand: Demand, room: int) -> Phase:
    wanted, length = demand.completions, demand.sampled_length
    reading = reading_bytes(planner, plan, length, room) + planner.pending_bytes
    each = SequenceCost.of(model).at(length)
    at_once = max(1, min(wanted, (room - reading) // each))
    needed = reading + at_once * each
    return Phase(
        "sampling",
        needed,
        f"Sampling decodes {at_once:,} of an update's {count(wanted, 'completion')} at once, in"
        f" {size(needed)} if all reach {length:,} tokens with their prompts.",
    )


def teaching(teacher: LoadedTeacher, planner: Planner, plan: Plan) -> Phase:
    """It is estimated from shapes, since measuring it would mean reading the teacher's blocks."""
    cache, shapes = teacher.cache, [shape for shape in (planner.train, planner.score) if shape]
    row = Shape(2, max(cache.tile_tokens, *(shape.width for shape in shapes)), 1)
    estimate = EstimatedCosts(teacher.model, teacher.loader.largest_bytes())
    cost = estimate.score(2 * cache.tile_tokens, row, Room(0, 0))
    held = (GROUP_TOKENS + max(shape.positions for shape in shapes)) * cache.bytes_for_a_token
    needed = Need(plan, cost, 0, 0).bytes + held + planner.pending_bytes
    how = (
        f"once for each row, which takes {size(cache.bytes_for_a_token)} of disk a token"
        if teacher.stores
        else "before every step"
    )
    return Phase(
        "teacher",
        needed,
        f"Of the teacher, {size(head_bytes(teacher))} stay in memory. Its blocks run from disk in"
        f" about {size(needed)}, {how}. No time here includes that.",
    )


def seeing(tower: "Tower", planner: Planner) -> Phase:
    """It is estimated from shapes, for the largest image."""
    largest = max(
        tower.image_registry.pictures.values(), key=lambda each: prod(each.layout.pixel_shape)
    )
    needed, new = tower.peak_bytes(largest) + planner.pending_bytes, tower.missing(tower.upcoming)
    if not tower.store:
        how = "for every image of every step, because cache_frozen is false"
    elif new:
        disk = size(sum(map(tower.stored_bytes, new)))
        how = (
            f"once for each new image, and stores {disk} of features for {count(len(new), 'image')}"
        )
    else:
        how = "for any image that is not in the frozen cache"
    return Phase(
        "tower",
        needed,
        f"The vision tower runs {how}. It needs about {size(needed)}, and then leaves memory. No"
        " time here includes that.",
    )


def head_bytes(teacher: LoadedTeacher) -> int:
    return meter.tree_bytes(teacher.model.state) - meter.tree_bytes(teacher.loader.arrays())
