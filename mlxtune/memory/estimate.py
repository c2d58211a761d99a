"""What a step will need, by arithmetic on shapes, for a model that is not loaded.

The factors are fitted to dense transformers on the CPU back end. Recurrent layers, which hold
far more for each token, are not modelled.
"""

from collections.abc import Callable
from typing import Any

import mlx.nn as nn

from mlxtune import device
from mlxtune.engine import Plan
from mlxtune.engine.head import MAX_POSITIONS
from mlxtune.engine.noise import embedding_table
from mlxtune.engine.split import Split
from mlxtune.engine.sweep import lowest_taped
from mlxtune.engine.trees import trainable
from mlxtune.memory.climb import Cost, Room, Shape
from mlxtune.model.lora import dense_weight

_METAL_ATTENTION_TILE = 1024


class Estimate:
    def __init__(self, model: nn.Module, setting: Callable[[str], Any], passing_bytes: int) -> None:
        """`setting` looks up an entry of the model's `config.json`.

        `passing_bytes` of streamed weights are in memory at a time.
        """
        self._passing = passing_bytes
        split = Split(model)
        self._first, self._depth = split.first_trained, len(split.blocks)
        self._gradients = 4 * sum(parameter.size for parameter in trainable(model).values())
        table = dense_weight(embedding_table(model))
        (self._vocabulary, hidden), self._item = table.shape, table.itemsize
        self._heads = setting("num_attention_heads") or setting("n_head") or 1
        head_dim = setting("head_dim") or hidden // self._heads
        active = setting("num_experts_per_tok") or 1
        # Bytes for each token:
        self._hidden = hidden * self._item
        self._state = 2 * (setting("num_key_value_heads") or self._heads) * head_dim * self._item
        self._outputs = self._item * max(_output_dims(block, active) for block in split.blocks)

    def step(self, plan: Plan, shape: Shape, room: Room) -> Cost:
        head = self._head(plan.tile_tokens, shape)
        if plan.recompute:
            taped = self._depth - lowest_taped(self._first, self._depth) + 1
            hidden = shape.positions * self._hidden
            held = hidden * (1 if plan.inputs_on_disk else taped)
            disk = hidden * (self._depth - self._first) * plan.inputs_on_disk
            tile = min(plan.tile_tokens, shape.positions)
            block = 3 * tile * self._outputs + 4 * self._scores(tile, shape)
            block += 5 * shape.positions * self._state
            return Cost(
                max(held, self._gradients) + max(head, block) + self._passing, 0, held, disk
            )
        scores = self._scores(shape.positions, shape)
        block = 2 * shape.positions * self._outputs + scores * device.on_cpu()
        held = (self._depth - self._first) * block
        return Cost(held + max(head, 3 * scores), 0, held)

    def score(self, tile_tokens: int, shape: Shape, room: Room) -> Cost:
        tile = min(tile_tokens, shape.positions)
        block = tile * self._outputs + self._scores(tile, shape) + 2 * shape.positions * self._state
        working = max(block, self._head(tile_tokens, shape) // 2)
        return Cost(shape.positions * self._hidden + working + self._passing, 0)

    def _head(self, tile_tokens: int, shape: Shape) -> int:
        """Logits, and their gradient in float32."""
        positions = min(tile_tokens, MAX_POSITIONS, shape.targets)
        return positions * self._vocabulary * (4 + self._item) * 17 // 16

    def _scores(self, queries: int, shape: Shape) -> int:
        keys = shape.width if device.on_cpu() else min(shape.width, _METAL_ATTENTION_TILE)
        return self._heads * queries * keys * self._item


def _output_dims(block: nn.Module, active_experts: int) -> int:
    total = 0
    for layer in block.modules():
        if isinstance(layer, nn.Linear | nn.QuantizedLinear):
            total += dense_weight(layer).shape[0]
        elif hasattr(layer, "output_dims"):
            total += layer.output_dims * active_experts
    return total
