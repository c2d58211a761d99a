"""Divide a batch by rows into the parts that a plan allows, each to run in the fastest way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mlxtune import device
from mlxtune.data.rows import Row
from mlxtune.engine import Batch, Engine, Plan
from mlxtune.memory.planner import RECOMPUTING_COSTS


@dataclass(frozen=True)
class Part:
    """`indices` say which of the rows are in `batch`."""

    indices: list[int]
    batch: Batch
    plan: Plan

    @property
    def cost(self) -> float:
        positions = self.batch.positions + device.tile_cost() * len(self.batch.tiles)
        return positions * (RECOMPUTING_COSTS if self.plan.recompute else 1)


def in_parts(engine: Engine, rows: Sequence[Row], plan: Plan) -> list[Part]:
    everything, halves = list(range(len(rows))), partial(_halves, engine, rows)
    ways = [list(halves(everything, plan))]
    if plan.keep_tokens:
        short = [i for i in everything if _lay_out(engine, [rows[i]]).positions <= plan.keep_tokens]
        long = sorted({*everything} - {*short})
        keeping = Plan(False, plan.tile_tokens, plan.keep_tokens)
        ways.append([*halves(long, plan), *halves(short, keeping)])
    return min(ways, key=lambda parts: sum(part.cost for part in parts))


def _halves(engine: Engine, rows: Sequence[Row], indices: list[int], plan: Plan) -> Iterator[Part]:
    if not indices:
        return
    batch = _lay_out(engine, [rows[index] for index in indices])
    if len(indices) == 1 or batch.positions <= (plan.part_tokens or batch.positions):
        yield Part(indices, batch, plan)
        return
    # The layout has put rows side by side that start alike, or are alike in length.
    order = [indices[n] for tile in batch.tiles if not tile.is_continued for n in tile.owners]
    yield from _halves(engine, rows, order[: len(order) // 2], plan)
    yield from _halves(engine, rows, order[len(order) // 2 :], plan)


def _lay_out(engine: Engine, rows: Sequence[Row]) -> Batch:
    tokens, weights = [row.tokens for row in rows], [row.weights for row in rows]
    return engine.arrange(tokens, weights, device.tile_cost())
