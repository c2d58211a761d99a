"""Work beside a step that has a peak of its own: sampling, a teacher or a vision tower."""

from bisect import bisect_right
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

import mlx.nn as nn

from mlxtune.engine import Plan
from mlxtune.frozen.cache import GROUP_TOKENS
from mlxtune.frozen.teacher import LoadedTeacher
from mlxtune.generation.cache_layout import CacheLayout
from mlxtune.plan.demand import Demand
from mlxtune.plan.estimated_costs import EstimatedCosts
from mlxtune.plan.extrapolation import ProbeRoom, Shape
from mlxtune.plan.planner import Planner, with_margin
from mlxtune.text import count, size

if TYPE_CHECKING:
    from mlxtune.vision.tower import Tower


@dataclass(frozen=True)
class Phase:
    """Work that needs `bytes` above what is live between steps, including its margin.

    `text` describes it in the plan.
    """

    name: str
    bytes: int
    text: str
    is_within_a_step: bool = True


def planned_length(length: int) -> int:
    """Round a length up to a power of two, which lets later calls reuse a probe."""
    return 1 << (length - 1).bit_length()


def reading_bytes(planner: Planner, plan: Plan, length: int, room: int) -> int:
    """Return what sampling needs apart from its sequences, which is for reading a prompt."""
    return planner.scoring_bytes(plan, planned_length(length), room)


def sampling_phase(
    model: nn.Module, planner: Planner, plan: Plan, demand: Demand, room: int
) -> Phase:
    """Plan to sample as many of an update's completions at once as fit in `room`."""
    length = demand.sampled_length
    fixed_bytes = reading_bytes(planner, plan, length, room) + planner.pending_bytes
    layout = CacheLayout.of(model)
    most = demand.completions if layout.takes_batches else 1

    def bytes_for(completions: int) -> int:
        return fixed_bytes + layout.batch_bytes(
            completions, demand.group_size, demand.prompt_length, length
        )

    at_once = max(1, bisect_right(range(1, most + 1), room, key=bytes_for))
    needed = bytes_for(at_once)
    return Phase(
        "sampling",
        needed,
        f"Sampling decodes {at_once:,} of an update's {count(demand.completions, 'completion')} at"
        f" once, in {size(needed)} if all reach {length:,} tokens with their prompts.",
        is_within_a_step=False,
    )


def teacher_phase(teacher: LoadedTeacher, planner: Planner) -> Phase:
    """Estimate the teacher's needs from shapes, since measuring would mean reading its blocks."""
    cache = teacher.cache
    longest = teacher.longest_with_context()
    two_rows = Shape(rows=2, width=max(cache.tile_tokens, planner.widest, longest), targets=1)
    estimate = EstimatedCosts(teacher.model, teacher.passing_bytes)
    cost = estimate.score(2 * cache.tile_tokens, two_rows, ProbeRoom(0, 0))
    positions = max(shape.positions for shape in planner.shapes)
    if longest:  # A group that is nearly full may go on with a context and a group of its rows.
        positions += longest + GROUP_TOKENS
    hidden_bytes = (GROUP_TOKENS + positions) * cache.bytes_for_a_token
    needed = with_margin(cost.bytes) + hidden_bytes + planner.pending_bytes
    if teacher.stores:
        how = f"once for each row, which takes {size(cache.bytes_for_a_token)} of disk a token"
    else:
        how = "before every step"
    return Phase(
        "teacher",
        needed,
        f"{teacher.describe()} in about {size(needed)}, {how}. No time here includes that.",
    )


def tower_phase(tower: "Tower", planner: Planner) -> Phase:
    """Estimate a vision tower's needs from shapes, for the largest image."""
    images = tower.image_registry.pictures.values()
    largest = max(images, key=lambda image: prod(image.layout.pixel_shape))
    needed = tower.peak_bytes(largest) + planner.pending_bytes
    new = tower.missing(tower.upcoming)
    if not tower.store:
        how = "for every image of every step, because cache_frozen is false"
    elif new:
        disk = size(sum(map(tower.stored_bytes, new)))
        images_count = count(len(new), "image")
        how = f"once for each new image, and stores {disk} of features for {images_count}"
    else:
        how = "for any image that is not in the frozen cache"
    return Phase(
        "tower",
        needed,
        f"The vision tower runs {how}. It needs about {size(needed)}, and then leaves memory. No"
        " time here includes that.",
    )
