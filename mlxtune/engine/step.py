"""A loss and its exact gradient, in whichever way the model and the plan allow."""

import copy
import enum
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.device.profile import Profile, fixed_profile
from mlxtune.engine import layout
from mlxtune.engine.activation_offload import ActivationOffload, offload_to
from mlxtune.engine.batch import Batch
from mlxtune.engine.head import Loss
from mlxtune.engine.kernels import suited_kernels, training
from mlxtune.engine.modality import forward, modality_of
from mlxtune.engine.neftune import noisy_embeddings
from mlxtune.engine.pace import Observer, Pace
from mlxtune.engine.schedule import Plan, Schedule
from mlxtune.engine.scorer import Piece
from mlxtune.engine.seeds import derive_seed, draw_seed
from mlxtune.engine.split import Split
from mlxtune.engine.state import blank_carriers
from mlxtune.engine.traversal import TiledBatch, Traversal, WeightLoader
from mlxtune.engine.trees import Arrays, add
from mlxtune.places import cache_folder

# Without a cache, its layers that share keys compute their own, which inference never does.
_NEEDS_A_CACHE = "mlx_lm.models.gemma3n"


class Support(enum.Enum):
    """How finely a model's step can be cut."""

    TILES = "tiles"
    BLOCKS = "blocks"
    WHOLE = "whole"


@dataclass(frozen=True)
class Gradient:
    """The result of a step: the loss, what it was given, and float32 gradients by parameter."""

    loss: mx.array
    logprobs: mx.array
    grads: Arrays


class Engine:
    """Runs steps of one model. `engine_for` finds the `support` that is right for it.

    A step leaves out the blocks below the `boundary`, whose output comes with its batch.
    `whole_loader` serves work that does run them.
    """

    def __init__(
        self, model: nn.Module, support: Support, loader: WeightLoader | None = None
    ) -> None:
        self.model = model
        self.support = support
        self.loader = loader or WeightLoader()
        self.whole_loader = self.loader
        self.boundary = 0
        self.split = Split(model, skips=support is Support.TILES)
        self._observer: Observer | None = None
        # Past its trained length a dynamic RoPE depends on the row's length, which no tile knows.
        ropes = [module for module in model.modules() if _is_dynamic_rope(module)]
        self.max_tiled_width = min(
            (rope.max_position_embeddings for rope in ropes),
            default=sys.maxsize,
        )

    @cached_property
    def profile(self) -> Profile:
        """What work costs on the device: the fixed values, until measured ones are put here."""
        return fixed_profile(self.model)

    def only(self, blocks: Sequence[int], observer: Observer) -> "Engine":
        """Return an engine for these `blocks` alone, whose stages the `observer` can measure."""
        part = copy.copy(self)
        part._observer = observer
        if self.support is not Support.WHOLE:
            part.split = self.split.only(blocks)
        return part

    def step(self, batch: Batch, loss: Loss, plan: Plan) -> Gradient:
        """Compute the loss and its gradient, in whichever mode the model was left."""
        found = self.start(batch, loss, plan, draw_seed())
        mx.synchronize()
        return found

    def start(self, batch: Batch, loss: Loss, plan: Plan, seed: int) -> Gradient:
        """Launch a `step` without waiting for its end, so that Python can prepare the next."""
        mode = nullcontext() if self.model.training else training(self.model)
        with mode, self._running(seed):
            if self.support is Support.WHOLE:
                mx.synchronize()
                logprobs, grads = self._plain(_with_its_scorer_ready(batch), loss)
            else:
                schedule = self.schedule(plan, batch.positions)
                traversal = self._traversal(self.tiled(batch, plan), plan.tile_tokens, seed)
                with _on_disk() if plan.inputs_on_disk else nullcontext() as offload:
                    logprobs, grads = traversal.gradients(loss, schedule, offload)
            found = Gradient(loss(logprobs), logprobs, grads)
            mx.async_eval(found.loss, logprobs, grads)  # No graph leaves the engine.
        return found

    def score(self, batch: Batch, tile_tokens: int) -> mx.array:
        """Compute log-probabilities (rows, width), holding one block's input at a time."""
        seed = draw_seed()
        with self._running(seed):
            if self.support is Support.WHOLE:
                logprobs = self._plain_logprobs(_with_its_scorer_ready(batch))
            else:
                tiles = self.cut(batch, tile_tokens)
                logprobs = self._traversal(tiles, tile_tokens, seed).logprobs()
            mx.eval(logprobs)
        return logprobs

    def hidden_states(self, batch: Batch) -> list[mx.array]:
        """Compute each tile's hidden state at the boundary. The tiles are not cut further."""
        try:
            with suited_kernels():
                tiled = TiledBatch(batch, tile_tokens=batch.positions, seed=0)
                traversal = Traversal(self.split, self.whole_loader, tiled, Pace(None))
                hidden = traversal.hidden_states(self.boundary)
                mx.eval(hidden)
        finally:
            self.whole_loader.release()
        return hidden

    def schedule(self, plan: Plan, positions: int) -> Schedule:
        """Decide what a step does with each block, for a batch of so many `positions`."""
        first = self.split.first_trained
        chosen = self.split.chosen
        if not self._observer:
            return Schedule.of(plan, first, len(chosen), positions)
        # A part of a model keeps the blocks that the whole would, and rebuilds nothing.
        whole = Schedule.of(plan, 0, len(self.model.layers), positions)
        return Schedule(first, max(first, bisect_left(chosen, whole.lowest_kept)))

    def arrange(
        self,
        tokens: Sequence[np.ndarray],
        weights: Sequence[np.ndarray],
        tile_cost: int,
        shareable: Sequence[int] = (),
    ) -> Batch:
        """Lay the rows out in the cheapest way that this model allows."""
        if max(map(len, tokens)) - 1 > self.max_tiled_width:
            return Batch.pad(tokens, weights)
        share = self.support is Support.TILES
        return layout.arrange(tokens, weights, tile_cost, share, shareable)

    def cut(self, batch: Batch, tile_tokens: int) -> Batch:
        """Cut the batch into tiles of about `tile_tokens` positions, if this model allows it."""
        if self.support is Support.TILES and batch.width <= self.max_tiled_width:
            return batch.cut(tile_tokens)
        return batch

    def tiled(self, batch: Batch, plan: Plan) -> Batch:
        """Cut the batch as a step does. Where all activations are kept, tiles save nothing."""
        return self.cut(batch, plan.tile_tokens) if plan.recompute else batch

    @contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        """Set up a pass, which reseeds freely. The random stream after it follows from `seed`."""
        try:
            with suited_kernels():
                yield
        finally:
            mx.random.seed(derive_seed(seed))
            self.loader.release()

    def _traversal(self, batch: Batch, tile_tokens: int, seed: int) -> Traversal:
        assert bool(batch.hidden) == bool(self.boundary)
        tiled = TiledBatch(batch, tile_tokens, seed)
        start = bisect_left(self.split.chosen, self.boundary)
        return Traversal(self.split, self.loader, tiled, Pace(self._observer), start)

    def _plain(self, batch: Batch, loss: Loss) -> tuple[mx.array, Arrays]:
        """Return the log-probabilities and the gradients by plain autodiff of the whole model."""

        def run(parameters: Arrays) -> tuple[mx.array, mx.array]:
            self.split.parameters.put(parameters)
            logprobs = self._plain_logprobs(batch)
            return loss(logprobs), logprobs

        with self.split.parameters.restored() as parameters:
            (_, logprobs), grads = mx.value_and_grad(run)(parameters)
        return logprobs, add({}, grads)

    def _plain_logprobs(self, batch: Batch) -> mx.array:
        model = self.model
        scores = []
        for tile, images in zip(batch.tiles, modality_of(model).inputs_of(batch), strict=True):
            cache = blank_carriers(model, 0) if type(model).__module__ == _NEEDS_A_CACHE else None
            with noisy_embeddings(model, batch, tile):
                logits = forward(model, tile.inputs, cache, images).flatten(0, 1)
            lines, columns = map(mx.array, np.indices(tile.inputs.shape).reshape(2, -1))
            piece = Piece(tile.number, (lines, columns), mx.array(tile.targets).flatten())
            scores.append(batch.scorer.scores(logits, piece))
        return batch.by_row(scores)


def _with_its_scorer_ready(batch: Batch) -> Batch:
    return replace(batch, scorer=batch.scorer.for_tiles(batch.tiles))


@contextmanager
def _on_disk() -> Iterator[ActivationOffload]:
    """Offload block inputs to the cache's folder.

    Memory is at its scarcest then, so fewer branches of a graph advance side by side too.
    """
    with mx.config.scoped_update(MLX_BFS_MAX_WIDTH=2), offload_to(cache_folder()) as offload:
        yield offload


def _is_dynamic_rope(module: nn.Module) -> bool:
    return type(module).__name__ == "DynamicNTKScalingRoPE"  # mlx-lm defines it more than once.
