"""Divide a batch by rows into the micro-batches that a plan allows, each with its own plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from mlxtune.device.profile import Profile
from mlxtune.engine import Batch, Engine, Plan
from mlxtune.plan.parts import divide
from mlxtune.rows import Row, sequences, shareable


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
    together = _divided(engine, rows, list(range(len(rows))), plan)
    if not plan.keep_tokens:
        return together

    short, long = [], []
    for index, row in enumerate(rows):
        if lay_out(engine, [row]).positions <= plan.keep_tokens:
            short.append(index)
        else:
            long.append(index)
    keeping = Plan(recompute=False, tile_tokens=plan.tile_tokens, part_tokens=plan.keep_tokens)
    apart = _divided(engine, rows, long, plan) + _divided(engine, rows, short, keeping)
    blocks = len(engine.split.chosen) - engine.split.first_trained
    return min(
        together, apart, key=lambda way: sum(micro.cost(blocks, engine.profile) for micro in way)
    )


def _divided(
    engine: Engine, rows: Sequence[Row], indices: list[int], plan: Plan
) -> list[MicroBatch]:
    parts = divide(partial(lay_out, engine), rows, indices, plan.part_tokens)
    return [MicroBatch(own, [rows[index] for index in own], batch, plan) for own, batch in parts]


def lay_out(engine: Engine, rows: Sequence[Row]) -> Batch:
    """Lay the rows out as one batch."""
    return engine.arrange(*sequences(rows), engine.profile.tile_cost, shareable(rows))
