"""Divide a batch by rows into the micro-batches that a plan allows, each with its own plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mlxtune.device import backend
from mlxtune.engine import Batch, Engine, Plan
from mlxtune.plan.planner import RECOMPUTING_COSTS
from mlxtune.rows import Row, sequences


@dataclass(frozen=True)
class MicroBatch:
    """Some `rows` of a batch, with their `indices` in it, laid out for the engine."""

    indices: list[int]
    rows: list[Row]
    batch: Batch
    plan: Plan

    def cost(self, trained_blocks: int) -> float:
        positions = self.batch.positions + backend.tile_cost() * len(self.batch.tiles)
        recomputed = self.plan.recompute * (1 - self.plan.keep_blocks / max(1, trained_blocks))
        return positions * (1 + (RECOMPUTING_COSTS - 1) * recomputed)


def micro_batches(engine: Engine, rows: Sequence[Row], plan: Plan) -> list[MicroBatch]:
    everything, halves = list(range(len(rows))), partial(_halves, engine, rows)
    ways = [list(halves(everything, plan))]
    if plan.keep_tokens:
        short = [i for i in everything if _lay_out(engine, [rows[i]]).positions <= plan.keep_tokens]
        long = sorted({*everything} - {*short})
        keeping = Plan(False, plan.tile_tokens, plan.keep_tokens)
        ways.append([*halves(long, plan), *halves(short, keeping)])
    blocks = len(engine.split.chosen) - engine.split.first_trained
    return min(ways, key=lambda way: sum(micro.cost(blocks) for micro in way))


def _halves(
    engine: Engine, rows: Sequence[Row], indices: list[int], plan: Plan
) -> Iterator[MicroBatch]:
    if not indices:
        return
    batch = _lay_out(engine, own := [rows[index] for index in indices])
    if len(indices) == 1 or batch.positions <= (plan.part_tokens or batch.positions):
        yield MicroBatch(indices, own, batch, plan)
        return
    # The layout has put rows side by side that start alike, or are alike in length.
    lines = (n for tile in batch.tiles if not tile.is_continued for n in tile.owners[: tile.lines])
    order = list(dict.fromkeys(indices[n * len(indices) // batch.rows] for n in lines))
    yield from _halves(engine, rows, order[: len(order) // 2], plan)
    yield from _halves(engine, rows, order[len(order) // 2 :], plan)


def _lay_out(engine: Engine, rows: Sequence[Row]) -> Batch:
    return engine.arrange(*sequences(rows), backend.tile_cost())
