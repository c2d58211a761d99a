"""The smallest changes that would make a run fit."""

from collections.abc import Callable
from dataclasses import replace

from mlxtune.engine.schedule import Schedule
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.plan.extrapolation import Shape
from mlxtune.plan.forecast import Forecast
from mlxtune.plan.planner import Need
from mlxtune.text import size


def longest_that_fits(forecast: Forecast, up_to: int, stretch: bool = False) -> int | None:
    """The largest `max_seq_length` that fits. `stretch` assumes that rows are that long."""

    def cut(shape: Shape | None, length: int) -> Shape | None:
        if shape and stretch:
            return Shape(shape.rows, length - 1, shape.rows * (length - 1))
        return shape and shape.resized(shape.rows, min(shape.width, length - 1))

    def fits(length: int) -> bool:
        whole = forecast.planner
        planner = whole.with_batches(cut(whole.train, length), cut(whole.score, length))
        return _with_doubt(planner.leanest(forecast.room)) <= forecast.room

    return _largest(fits, MIN_WIDTH + 1, up_to)


def changes_that_fit(forecast: Forecast, trained_blocks: int) -> list[str]:
    planner, need, caching, changes = forecast.planner, forecast.need, forecast.caching, []
    cached = _with_doubt(need) + 2 * caching.block_bytes - caching.freed_bytes  # Filling holds two.
    is_the_step = forecast.most_bytes == need.bytes or forecast.most_bytes <= forecast.room
    if caching.remedy and not planner.memory.streamed and cached <= forecast.room:
        changes.append(caching.remedy)
    longest = max(shape.width for shape in (planner.train, planner.score) if shape)
    if is_the_step and (length := longest_that_fits(forecast, longest)):
        changes.append(f"max_seq_length: {length}")

    def stored(blocks: int) -> int:
        assert planner.train
        tiles = planner.train.positions / need.parts / need.plan.tile_tokens
        return len(Schedule.lean(0, blocks, tiles).stored)

    def fits_with(blocks: int) -> bool:
        fewer = 1 - blocks / trained_blocks
        tape = (stored(trained_blocks) - stored(blocks)) / (stored(trained_blocks) + 1)
        tape *= need.step.held_bytes * (not need.plan.inputs_on_disk)
        lighter = replace(need, step=replace(need.step, bytes=need.step.bytes - int(tape)))
        lighter = replace(lighter, update_bytes=int(need.update_bytes * (1 - fewer / 2)))
        saved = fewer * (planner.memory.adapters + planner.memory.optimizer)
        if caching.cache and not planner.memory.streamed:
            saved += (trained_blocks - blocks) * caching.block_bytes
        return _with_doubt(lighter) - saved <= forecast.room

    if is_the_step and planner.train and (blocks := _largest(fits_with, 1, trained_blocks - 1)):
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
