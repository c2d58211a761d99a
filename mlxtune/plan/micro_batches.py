"""Divide a batch by rows into the micro-batches that a plan allows, each with its own plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlxtune.device.profile import Profile
from mlxtune.engine import Batch, Engine, Plan
from mlxtune.rows import Row, sequences


@dataclass(frozen=True)
class MicroBatch:
    """Some `rows` of a batch, with their `indices` in it, laid out for the engine."""

    indices: list[int]
    rows: list[Row]
    batch: Batch
    plan: Plan

    def cost(self, trained_blocks: int, profile: Profile) -> float:
        """Estimate its time, as a number of positions that keep their activations."""
        positions = self.batch.positions + profile.tile_cost * len(self.batch.tiles)
        if not self.plan.recompute:
            return positions
        recomputed_share = 1 - self.plan.keep_blocks / max(1, trained_blocks)
        return positions * (1 + (profile.recomputing_costs - 1) * recomputed_share)


def micro_batches(engine: Engine, rows: Sequence[Row], plan: Plan) -> list[MicroBatch]:
    """Divide rows as the plan asks. Short rows run apart without recomputing if that is faster."""
    everything = list(range(len(rows)))
    together = list(_halved(engine, rows, everything, plan))
    if not plan.keep_tokens:
        return together

    short, long = [], []
    for index, row in enumerate(rows):
        if _lay_out(engine, [row]).positions <= plan.keep_tokens:
            short.append(index)
        else:
            long.append(index)
    keeping = Plan(recompute=False, tile_tokens=plan.tile_tokens, part_tokens=plan.keep_tokens)
    apart = [*_halved(engine, rows, long, plan), *_halved(engine, rows, short, keeping)]
    blocks = len(engine.split.chosen) - engine.split.first_trained
    return min(
        together, apart, key=lambda way: sum(micro.cost(blocks, engine.profile) for micro in way)
    )


def _halved(
    engine: Engine, rows: Sequence[Row], indices: list[int], plan: Plan
) -> Iterator[MicroBatch]:
    """Halve the rows at these `indices` until each part is within the plan's `part_tokens`."""
    if not indices:
        return
    own = [rows[index] for index in indices]
    batch = _lay_out(engine, own)
    if len(indices) == 1 or not plan.part_tokens or batch.positions <= plan.part_tokens:
        yield MicroBatch(indices, own, batch, plan)
        return
    # The layout has put rows side by side that start alike, or are alike in length.
    last_tiles = (tile for tile in batch.tiles if not tile.is_continued)
    examples = (example for tile in last_tiles for example in tile.owners[: tile.lines])
    their_rows = (indices[example * len(indices) // batch.rows] for example in examples)
    order = list(dict.fromkeys(their_rows))
    middle = len(order) // 2
    yield from _halved(engine, rows, order[:middle], plan)
    yield from _halved(engine, rows, order[middle:], plan)


def _lay_out(engine: Engine, rows: Sequence[Row]) -> Batch:
    return engine.arrange(*sequences(rows), engine.profile.tile_cost)
