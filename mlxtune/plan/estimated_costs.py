"""What a step will need, by arithmetic on shapes, for a model that is not loaded.

What waits for the backward pass is counted. What a launch holds beside that is a multiple of it,
fitted to the measurements of `python -m benchmarks metal steps`.
"""

from dataclasses import dataclass
from math import ceil

import mlx.core as mx
import mlx.nn as nn

from mlxtune.device.backend import on_gpu
from mlxtune.engine import Plan
from mlxtune.engine.attention import band_size, is_worth_bands
from mlxtune.engine.experts import PART_BYTES
from mlxtune.engine.pace import Stage
from mlxtune.engine.schedule import Schedule
from mlxtune.engine.scorer import piece_positions
from mlxtune.engine.split import Split
from mlxtune.layers import embedding_table
from mlxtune.model.lora import dense_weight
from mlxtune.plan.block_sizes import BlockSizes, block_sizes_of
from mlxtune.plan.extrapolation import Cost, ProbeRoom, Shape
from mlxtune.plan.stages import StageCost, add_up, stages

_SCAN_CHUNK = 256  # Of mlx-lm's Mamba-2.
_ATTENTION_TILE = 1024  # Of Metal's fused backward pass.
_IN_FLIGHT_BYTES = 500 * 10**6  # What Metal's command buffers hold of a mixture's dead arrays.


class EstimatedCosts:
    """Estimates what work needs above what is live between steps.

    `passing_bytes` of streamed weights are loaded at a time. Steps start at the block `boundary`.
    """

    def __init__(self, model: nn.Module, passing_bytes: int, boundary: int = 0) -> None:
        split = Split(model)
        self._passing_bytes = passing_bytes
        self._first_trained = split.first_trained
        self._blocks = block_sizes_of(model)
        self._running = range(boundary, len(model.layers))
        trained = [*split.by_block, split.outer]  # A stage without a block has the index -1.
        self._gradient_bytes = [
            4 * sum(parameter.size for parameter in part.get().values()) for part in trained
        ]
        table = dense_weight(embedding_table(model))
        # A recomputed block of one tile leaves its gradients in the type that they are computed in.
        hidden = mx.zeros((), table.dtype)
        self._narrow_gradient_bytes = [
            sum(value.nbytes for value in part.as_applied(part.get(), hidden).values())
            for part in split.by_block
        ]
        self._vocabulary, hidden_size = table.shape
        self._itemsize = table.itemsize
        self._input_bytes = hidden_size * table.itemsize  # For one position.

    def step(self, plan: Plan, shape: Shape, room: ProbeRoom) -> Cost:
        schedule = Schedule.of(plan, self._first_trained, len(self._blocks), shape.positions)
        costs = {stage: self._cost(stage, plan, shape) for stage in stages(schedule, self._running)}
        return add_up(costs, schedule, shape.positions * self._input_bytes, plan.inputs_on_disk)

    def score(self, tile_tokens: int, shape: Shape, room: ProbeRoom) -> Cost:
        tile = min(tile_tokens, shape.positions)
        block_bytes = max(_BlockBytes(sizes, shape, tile).forward for sizes in self._blocks)
        working = max(block_bytes, self._head_bytes(tile_tokens, shape) / 2)
        return Cost(round(shape.positions * self._input_bytes + working + self._passing_bytes), 0)

    def warm_seconds(self, plan: Plan, shape: Shape, room: ProbeRoom) -> float:
        """Return 0, since shapes do not say how fast a device is."""
        return 0

    def _cost(self, stage: Stage, plan: Plan, shape: Shape) -> StageCost:
        gradients = self._gradient_bytes[stage.block]
        inputs = shape.positions * self._input_bytes
        tile = min(plan.tile_tokens, shape.positions) if plan.recompute else shape.positions
        block = _BlockBytes(self._blocks[stage.block], shape, tile)
        is_frozen = stage.block < self._first_trained
        stored = 0 if is_frozen or plan.inputs_on_disk else inputs
        dense_gradients = gradients - 4 * block.sizes.expert_parameters
        cast_adapters = dense_gradients / 2 if self._itemsize == 2 else 0
        kept = block.kept + cast_adapters
        peak: float
        change: float
        match stage.work:
            case "embed":
                peak, change = inputs, inputs
            case "forward" if is_frozen:
                peak, change = block.forward / 2, 0
            case "forward":
                peak, change = block.forward + inputs, stored
            case "keep":
                peak, change = kept + block.forward / 2, kept
            case "head":
                peak, change = self._head_bytes(plan.tile_tokens, shape) + gradients, gradients
            case "release":
                peak, change = block.release, gradients - kept
            case "backward":
                if tile == shape.positions:
                    gradients = self._narrow_gradient_bytes[stage.block]
                peak, change = block.backward + gradients, gradients - stored
            case "stem":
                peak, change = gradients, 0
        return StageCost(peak + self._passing_bytes, change)

    def _head_bytes(self, tile_tokens: int, shape: Shape) -> float:
        """Estimate the logits and their gradient. Without a fused kernel, both are float32."""
        positions = min(tile_tokens, piece_positions(), shape.targets)
        logit_bytes = 2 * self._itemsize if on_gpu() else 8
        return positions * (self._vocabulary * logit_bytes + 4 * self._input_bytes)


@dataclass(frozen=True)
class _BlockBytes:
    """A block's bytes for a batch that runs `tile` positions at a time."""

    sizes: BlockSizes
    shape: Shape
    tile: int

    @property
    def kept(self) -> float:
        """What waits for the backward pass. Each tile copies the keys and values that it sees."""
        tiles = self.shape.positions / self.tile
        seen = min(0.5, (self.sizes.window or self.shape.width) / self.shape.width)
        each = self._saved + self._expert_saved + self._scans + self._scores
        return tiles * (each + seen * self._history)

    @property
    def forward(self) -> float:
        """The peak of one tile's forward pass."""
        held = 1.9 * self._saved + self._experts_forward
        return held + self._scans + 2 * (self._scores + self._bands + self._history)

    @property
    def release(self) -> float:
        """The peak of the backward pass through activations that were kept."""
        tiles = self.shape.positions / self.tile  # Each launch takes all of them back.
        each = (2 if on_gpu() else 1.5) * self._saved + self._scans
        each += self._experts_backward(parts=1)
        return each * tiles + 2 * (self._scores + self._bands + self._scratch)

    @property
    def backward(self) -> float:
        """The peak of recomputing one tile and going back through it."""
        # A GPU's encoder runs further ahead.
        unfused = (13 if on_gpu() else 3) * self.tile * self.sizes.unfused
        held = 2.8 * self._saved + (2.8 if on_gpu() else 2.2) * self._scans + 3 * self._scores
        whole = held + unfused + self._scratch + 3 * self._bands + 5 * self._history
        rows = self._expert_rows + self._expert_saved
        if rows <= PART_BYTES:
            return whole + self._experts_forward / 2 + self._experts_backward(parts=1)
        # The experts' parts have launches of their own, while the layers before them wait.
        waiting = self._saved + self._scans + self._scores + rows
        return max(whole, waiting + self._experts_backward(parts=ceil(rows / PART_BYTES)))

    @property
    def _experts_forward(self) -> float:
        """What a tile's forward pass through a mixture holds. The CPU frees arrays sooner."""
        allocated = 4 * self._expert_rows + 3 * self._expert_saved
        return allocated if on_gpu() else allocated / 2

    def _experts_backward(self, parts: int) -> float:
        """What the backward pass through one of so many `parts` of a tile's rows holds."""
        passes = 6 if self.sizes.has_swiglu_experts else 11
        allocated = (6 * self._expert_rows + passes * self._expert_saved) / parts
        most = _IN_FLIGHT_BYTES + (self._expert_rows + self._expert_saved) / parts
        held = min(allocated, most) if on_gpu() else allocated / 2
        return held + 6 * self.sizes.expert_parameters  # A cast, and a gradient.

    @property
    def _expert_rows(self) -> float:
        return self.tile * self.sizes.expert_rows

    @property
    def _expert_saved(self) -> float:
        return self.tile * self.sizes.expert_saved

    @property
    def _scratch(self) -> float:
        """The scores that fused attention works on in its backward pass."""
        keys = min(self._causal_width, _ATTENTION_TILE)
        queries = min(self.tile, self.shape.rows * keys)
        return 0 if self._scores else self.sizes.score * queries * keys

    @property
    def _width(self) -> int:
        """The columns of one tile."""
        return min(self.shape.width, max(1, self.tile // self.shape.rows))

    @property
    def _saved(self) -> float:
        """What a tile's backward pass reads, apart from scans' states and attention's scores."""
        return self.tile * self.sizes.saved

    @property
    def _scans(self) -> float:
        """The states of a tile's recurrent layers."""
        chunked = self.sizes.chunk_score * min(self._width, _SCAN_CHUNK)
        return self.tile * (2 * self.sizes.loop_state + 3 * chunked)

    @property
    def _scores(self) -> float:
        """The scores that wait for a tile's backward pass, which a fused kernel never holds.

        With a window, those of a row's first queries are spread over its tiles.
        """
        if self._has_masked_window:
            return self.tile * self.sizes.score * (self._causal_width + self._width)
        if self.sizes.has_fused_attention:
            return 0
        share = self._causal_width / self.shape.width
        return share * self.tile * self.sizes.score * self._causal_width

    @property
    def _bands(self) -> float:
        """The scores of the last tile's queries beyond the first window, which are not kept."""
        queries = min(self._width, self.shape.width - self._causal_width)
        if not queries or self._has_masked_window:
            return 0
        window = self._causal_width
        keys = window + band_size(queries, window)
        return queries / self._width * self.tile * self.sizes.score * keys

    @property
    def _has_masked_window(self) -> bool:
        """Whether a window cuts into the rows, in tiles that are too narrow for bands."""
        window = self._causal_width
        return window < self.shape.width and not is_worth_bands(self._width, window)

    @property
    def _causal_width(self) -> int:
        """The columns whose queries see the start of their row."""
        return min(self.shape.width, self.sizes.window or self.shape.width)

    @property
    def _history(self) -> float:
        """The keys and values of all tiles before the last."""
        return self.sizes.keys_and_values * (self.shape.positions - self.tile)
