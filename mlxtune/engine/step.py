"""A loss and its exact gradient, in whichever way the model and the plan allow."""

import copy
import enum
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxtune.engine.batch import Batch
from mlxtune.engine.call import Tile
from mlxtune.engine.head import Head, Objective, log_probs
from mlxtune.engine.kernels import suited_kernels
from mlxtune.engine.split import Split, derive
from mlxtune.engine.spool import Spool, spool_in
from mlxtune.engine.state import blank_carriers
from mlxtune.engine.sweep import Sweep, Weights
from mlxtune.engine.trees import Arrays, add, assign, restoring, trainable
from mlxtune.places import cache_folder

# Without a cache, its layers that share keys compute their own, which inference never does.
_NEEDS_A_CACHE = "mlx_lm.models.gemma3n"


class Support(enum.Enum):
    """How finely a model's step can be cut."""

    TILES = "tiles"
    BLOCKS = "blocks"
    WHOLE = "whole"


@dataclass(frozen=True)
class Plan:
    """How to run a step. All plans give the same gradients, to rounding.

    A batch with more than `part_tokens` positions is for the caller to run in parts, by rows.
    """

    recompute: bool
    tile_tokens: int
    part_tokens: int | None = None
    inputs_on_disk: bool = False

    def rows_at_once(self, width: int) -> int:
        return max(1, self.part_tokens // width) if self.part_tokens else sys.maxsize


@dataclass(frozen=True)
class Step:
    """An evaluated step: the loss, the rows' sums, and float32 gradients by parameter path."""

    loss: mx.array
    sums: mx.array
    grads: Arrays


class Engine:
    """Runs steps of one model. `engine_for` finds the `support` that is right for it."""

    def __init__(self, model: nn.Module, support: Support, weights: Weights | None = None) -> None:
        self.model = model
        self.support = support
        self.weights = weights or Weights()
        self.split = Split(model)
        # Past its trained length a dynamic RoPE depends on the row's length, which no tile knows.
        self._max_tiled_width = min(
            (m.max_position_embeddings for m in model.modules() if _is_dynamic_rope(m)),
            default=None,
        )

    def only(self, blocks: Sequence[int]) -> "Engine":
        """Leaves out all other blocks, which is for measuring a part of a step."""
        part = copy.copy(self)
        if self.support is not Support.WHOLE:
            part.split = self.split.only(blocks)
        return part

    def step(self, batch: Batch, objective: Objective, plan: Plan) -> Step:
        with self._running() as seed:
            if self.support is Support.WHOLE:
                sums, grads = self._plain(batch, objective)
            elif plan.recompute:
                with _on_disk() if plan.inputs_on_disk else nullcontext() as spool:
                    sweep = self._sweep(batch, plan.tile_tokens, seed)
                    sums, grads = sweep.gradients(objective, spool)
            else:
                sums, grads = self._keeping(batch, objective, plan.tile_tokens, seed)
            step = Step(objective(sums), sums, grads)
            mx.eval(step.loss, step.sums, step.grads)  # No graph leaves the engine.
        return step

    def score(self, batch: Batch, tile_tokens: int) -> mx.array:
        """Each row's weighted sum of log-probabilities, holding one block's input at a time."""
        with self._running() as seed:
            if self.support is Support.WHOLE:
                sums = self._plain_sums(batch)
            else:
                sums = self._sweep(batch, tile_tokens, seed).sums()
            mx.eval(sums)
        return sums

    def tiles(self, batch: Batch, tile_tokens: int) -> list[Batch]:
        too_long = self._max_tiled_width is not None and batch.width > self._max_tiled_width
        if self.support is not Support.TILES or too_long:
            return [batch]
        return batch.tiles(tile_tokens)

    @contextmanager
    def _running(self) -> Iterator[int]:
        """Yields a seed. The step reseeds freely; the caller's stream moves on by one draw."""
        seed = int(mx.random.randint(0, 2**31 - 1))
        try:
            with suited_kernels():
                yield seed
        finally:
            mx.random.seed(derive(seed))
            self.weights.release()

    def _sweep(self, batch: Batch, tile_tokens: int, seed: int) -> Sweep:
        return Sweep(self.split, self.weights, self.tiles(batch, tile_tokens), tile_tokens, seed)

    def _keeping(
        self, batch: Batch, objective: Objective, tile_tokens: int, seed: int
    ) -> tuple[mx.array, Arrays]:
        """One graph for all blocks, so nothing is computed twice; the head is as lean as ever."""
        outer = self.split.outer_parameters()
        parameters = self.split.inner_parameters() | outer
        head = Head(self.split, [batch], tile_tokens, seed)

        def surrogate(parameters: Arrays) -> tuple[mx.array, tuple[mx.array, Arrays]]:
            assign(self.model, parameters)
            hidden, calls = self.split.stem(batch.inputs, Tile((0, batch.width), 0), seed)
            shared: Arrays = {}
            for call in calls:
                hidden, _, given = call(hidden, {}, shared)
                shared |= given
            assign(self.model, outer)  # The head finds the tail's gradients by itself.
            cotangent = [mx.stop_gradient(hidden)]
            found = head.backward(cotangent, objective, outer, eager=False)
            # This product has the loss's gradient. Its value is never computed.
            return (hidden * mx.stop_gradient(cotangent[0])).sum(), found

        with restoring(self.model, parameters):
            (_, (sums, tail_grads)), grads = mx.value_and_grad(surrogate)(parameters)
        return sums, add(tail_grads, grads)

    def _plain(self, batch: Batch, objective: Objective) -> tuple[mx.array, Arrays]:
        def loss(parameters: Arrays) -> tuple[mx.array, mx.array]:
            assign(self.model, parameters)
            sums = self._plain_sums(batch)
            return objective(sums), sums

        parameters = trainable(self.model)
        with restoring(self.model, parameters):
            (_, sums), grads = mx.value_and_grad(loss)(parameters)
        return sums, add({}, grads)

    def _plain_sums(self, batch: Batch) -> mx.array:
        cache = (
            blank_carriers(self.model, 0) if type(self.model).__module__ == _NEEDS_A_CACHE else None
        )
        logits = self.model(mx.array(batch.inputs), cache=cache).flatten(0, 1)
        scores = log_probs(logits, mx.array(batch.targets).flatten())
        return (scores.reshape(batch.weights.shape) * mx.array(batch.weights)).sum(axis=1)


@contextmanager
def _on_disk() -> Iterator[Spool]:
    """Memory is at its scarcest here, so fewer branches of a graph advance side by side too."""
    with mx.config.scoped_update(MLX_BFS_MAX_WIDTH=2), spool_in(cache_folder()) as spool:
        yield spool


def _is_dynamic_rope(module: nn.Module) -> bool:
    return type(module).__name__ == "DynamicNTKScalingRoPE"  # mlx-lm defines it more than once.
