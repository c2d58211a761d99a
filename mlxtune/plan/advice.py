"""The smallest changes that would make a run fit."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil

from mlxtune.engine.schedule import Schedule
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.plan.extrapolation import Shape
from mlxtune.plan.forecast import Forecast
from mlxtune.plan.planner import Need
from mlxtune.text import size


def longest_that_fits(forecast: Forecast, up_to: int, stretch: bool = False) -> int | None:
    """Find the largest `max_seq_length` that fits. `stretch` assumes that rows are that long."""

    def cut(shape: Shape | None, length: int) -> Shape | None:
        if not shape:
            return None
        width = length - 1
        if stretch:
            return Shape(shape.rows, width, targets=shape.rows * width)
        return shape.resized(shape.rows, min(shape.width, width))

    def fits(length: int) -> bool:
        whole = forecast.planner
        planner = whole.with_batches(cut(whole.train, length), cut(whole.score, length))
        return _with_doubt(planner.leanest(forecast.room)) <= forecast.room

    return _largest(fits, MIN_WIDTH + 1, up_to)


def changes_that_fit(forecast: Forecast, trained_blocks: int) -> list[str]:
    """List changes, any one of which would make the run fit. The last is always more memory."""
    changes = []
    if forecast.caching.remedy and _fits_with_the_frozen_cache(forecast):
        changes.append(forecast.caching.remedy)
    # A smaller step does not help if another phase is too large.
    if forecast.most_bytes == forecast.need.bytes or forecast.most_bytes <= forecast.room:
        if length := longest_that_fits(forecast, forecast.planner.widest):
            changes.append(f"max_seq_length: {length}")
        if blocks := _most_blocks_that_fit(forecast, trained_blocks):
            changes.append(f"num_layers: {blocks}")
    changes.append(_more_memory(forecast))
    return changes


def _fits_with_the_frozen_cache(forecast: Forecast) -> bool:
    if forecast.planner.memory.streamed:
        return False
    filling_bytes = 2 * forecast.caching.block_bytes  # Filling holds two blocks at a time.
    needed = _with_doubt(forecast.need) + filling_bytes - forecast.caching.freed_bytes
    return needed <= forecast.room


def _most_blocks_that_fit(forecast: Forecast, trained_blocks: int) -> int | None:
    """Find the largest `num_layers` that fits, by arithmetic on the present plan's figures."""
    need, memory = forecast.need, forecast.planner.memory
    if not forecast.planner.train:
        return None
    tiles = forecast.planner.train.positions / need.parts / need.plan.tile_tokens

    def stored_inputs(blocks: int) -> int:
        return len(Schedule.lean(0, blocks, tiles).stored)

    def fits(blocks: int) -> bool:
        frozen_share = 1 - blocks / trained_blocks
        step_bytes = need.step.bytes
        if not need.plan.inputs_on_disk:
            inputs = stored_inputs(trained_blocks)
            saved_share = (inputs - stored_inputs(blocks)) / (inputs + 1)
            step_bytes -= int(saved_share * need.step.held_bytes)
        lighter = replace(
            need,
            step=replace(need.step, bytes=step_bytes),
            update_bytes=int(need.update_bytes * (1 - frozen_share / 2)),
        )
        saved_resident = frozen_share * (memory.adapters + memory.optimizer)
        if forecast.caching.cache and not memory.streamed:
            saved_resident += (trained_blocks - blocks) * forecast.caching.block_bytes
        return _with_doubt(lighter) - saved_resident <= forecast.room

    return _largest(fits, 1, trained_blocks - 1)


def _more_memory(forecast: Forecast) -> str:
    enough = forecast.process_bytes - forecast.need.bytes + _with_doubt(forecast.need, 0.15)
    megabytes = 10 * ceil(enough / 10**7)
    if forecast.budget.is_default:
        return f"a machine with {size(megabytes * 10**6)} to spare"
    return f"memory_budget: {megabytes}MB"


def _with_doubt(need: Need, share: float = 0.03) -> int:
    """Add a `share` to a need, since advice must hold in the next process, whose figures differ."""
    return round(need.bytes * (1 + share)) + 4 * 2**20


def _largest(holds: Callable[[int], bool], low: int, high: int) -> int | None:
    """Find the largest number from `low` to `high` for which the test `holds`, to within 3%."""
    if high < low or not holds(low):
        return None
    if holds(high):
        return high
    while high - low > max(1, low // 32):
        middle = (low + high) // 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low
