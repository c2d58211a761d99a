"""What a step will need, by arithmetic on shapes, for a model that is not loaded.

What waits for the backward pass is counted. What a launch holds beside that is a multiple of it,
fitted to the measurements of `python -m benchmarks.metal`.
"""

from dataclasses import dataclass

import mlx.nn as nn

from mlxtune.engine import Plan
from mlxtune.engine.kernels import on_gpu
from mlxtune.engine.neftune import embedding_table
from mlxtune.engine.pace import Stage
from mlxtune.engine.schedule import Schedule
from mlxtune.engine.scorer import piece_positions
from mlxtune.engine.split import Split
from mlxtune.model.lora import dense_weight
from mlxtune.plan.block_sizes import BlockSizes, anatomy_of
from mlxtune.plan.extrapolation import Cost, Room, Shape
from mlxtune.plan.stages import StageCost, add_up, stages

_SCAN_CHUNK = 256  # Of mlx-lm's Mamba-2.
_ATTENTION_TILE = 1024  # Of Metal's fused backward pass.


class EstimatedCosts:
    def __init__(self, model: nn.Module, passing_bytes: int, boundary: int = 0) -> None:
        """`passing_bytes` of streamed weights are loaded at a time. Steps start at `boundary`."""
        split = Split(model)
        self._passing, self._first = passing_bytes, split.first_trained
        self._blocks, self._running = anatomy_of(model), range(boundary, len(model.layers))
        trained = [*split.by_block, split.outer]  # A stage without a block has the index -1.
        self._gradients = [4 * sum(p.size for p in part.get().values()) for part in trained]
        table = dense_weight(embedding_table(model))
        (self._vocabulary, hidden), self._item = table.shape, table.itemsize
        self._input = hidden * self._item

    def step(self, plan: Plan, shape: Shape, room: Room) -> Cost:
        depth, inputs = len(self._blocks), shape.positions * self._input
        schedule = Schedule.of(plan, self._first, depth, shape.positions)
        costs = {stage: self._cost(stage, plan, shape) for stage in stages(schedule, self._running)}
        return add_up(costs, schedule, inputs, plan.inputs_on_disk)

    def score(self, tile_tokens: int, shape: Shape, room: Room) -> Cost:
        tile = min(tile_tokens, shape.positions)
        blocks = (_Block(block, shape, tile).forward for block in self._blocks)
        working = max(*blocks, self._head(tile_tokens, shape) / 2)
        return Cost(round(shape.positions * self._input + working + self._passing), 0)

    def warm_seconds(self, plan: Plan, shape: Shape, room: Room) -> float:
        """Shapes do not say how fast a device is."""
        return 0

    def _cost(self, stage: Stage, plan: Plan, shape: Shape) -> StageCost:
        gradients, inputs = self._gradients[stage.block], shape.positions * self._input
        tile_tokens = plan.tile_tokens if plan.recompute else shape.positions
        block = _Block(self._blocks[stage.block], shape, min(tile_tokens, shape.positions))
        stored = inputs * (stage.block >= self._first and not plan.inputs_on_disk)
        kept = block.kept + gradients / 2 * (self._item == 2)  # With its adapters, cast.
        peak: float
        change: float
        match stage.work:
            case "embed":
                peak, change = inputs, inputs
            case "forward" if stage.block < self._first:
                peak, change = block.forward / 2, 0
            case "forward":
                peak, change = block.forward + inputs, stored
            case "keep":
                peak, change = kept + block.forward / 2, kept
            case "head":
                peak, change = self._head(plan.tile_tokens, shape) + gradients, gradients
            case "release":
                peak, change = block.release, gradients - kept
            case "backward":
                peak, change = block.backward + gradients, gradients - stored
            case "stem":
                peak, change = gradients, 0
        return StageCost(peak + self._passing, change)

    def _head(self, tile_tokens: int, shape: Shape) -> float:
        """Logits and their gradient. Without a fused kernel, the softmax between is float32."""
        positions = min(tile_tokens, piece_positions(), shape.targets)
        each = 2 * self._item if on_gpu() or self._item == 4 else 8
        return positions * (self._vocabulary * each + 4 * self._input)


@dataclass(frozen=True)
class _Block:
    """A block's bytes for a batch that runs `tile` positions at a time."""

    anatomy: BlockSizes
    shape: Shape
    tile: int

    @property
    def kept(self) -> float:
        """Each tile keeps its own copy of the keys and values that it sees."""
        tiles = self.shape.positions / self.tile
        seen = min(0.5, (self.anatomy.window or self.shape.width) / self.shape.width)
        return tiles * (self._saved + self._scans + self._scores + seen * self._history)

    @property
    def forward(self) -> float:
        return 1.9 * self._saved + self._scans + 2 * self._scores + 2 * self._history

    @property
    def release(self) -> float:
        tiles = self.shape.positions / self.tile  # One launch takes all of them back.
        each = (2.7 if on_gpu() else 1.5) * self._saved + self._scans
        return each * tiles + 2 * self._scores + 2 * self._scratch

    @property
    def backward(self) -> float:
        unfused = (
            10 * self.tile * self.anatomy.unfused * on_gpu()
        )  # Its encoder runs further ahead.
        held = 2.8 * self._saved + (2.8 if on_gpu() else 2.2) * self._scans + 3 * self._scores
        return held + unfused + self._scratch + 5 * self._history

    @property
    def _scratch(self) -> float:
        """The scores that fused attention works on in its backward pass."""
        queries = min(self.tile, self.shape.rows * _ATTENTION_TILE)
        keys = min(self.shape.width, _ATTENTION_TILE)
        return 0 if self._scores else self.anatomy.score * queries * keys

    @property
    def _width(self) -> int:
        return min(self.shape.width, max(1, self.tile // self.shape.rows))

    @property
    def _saved(self) -> float:
        """What a tile's backward pass reads, apart from scans' states and attention's scores."""
        return self.tile * self.anatomy.saved

    @property
    def _scans(self) -> float:
        chunked = self.anatomy.chunk_score * min(self._width, _SCAN_CHUNK)
        return self.tile * (2 * self.anatomy.loop_state + 3 * chunked)

    @property
    def _scores(self) -> float:
        """The last tile's. A window that cuts into a row needs a mask, which is not fused."""
        width, window = self.shape.width, self.anatomy.window or self.shape.width
        if self.anatomy.has_fused_attention and width <= window:
            return 0
        return self.tile * self.anatomy.score * min(width, window + self._width)

    @property
    def _history(self) -> float:
        """The keys and values of all tiles before the last."""
        return self.anatomy.keys_and_values * (self.shape.positions - self.tile)
