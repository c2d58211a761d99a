"""The step that keeps activations: one graph for all trained blocks, so nothing runs twice."""

from collections.abc import Sequence

import mlx.core as mx

from mlxtune.engine import block
from mlxtune.engine.batch import Batch
from mlxtune.engine.call import Call
from mlxtune.engine.head import Head, Loss
from mlxtune.engine.split import Split
from mlxtune.engine.trees import Arrays, add, launch, with_cotangents


def gradients(
    split: Split, batch: Batch, loss: Loss, tile_tokens: int, seed: int
) -> tuple[mx.array, Arrays]:
    """Lazy sums and gradients. The head is as lean as it is when recomputing."""
    head, shared, first = Head(split, batch, tile_tokens, seed), block.Shared(), split.first_trained

    def climb(hidden: list[mx.array], grid: Sequence[Sequence[Call]]) -> None:
        for calls in grid:
            block.forward(calls, hidden, shared, eager=False)

    frozen = None if split.outer else split.trace(batch, seed)
    if frozen and first:
        climb(frozen[0], frozen[1][:first])
        launch(frozen[0], shared.values)  # These blocks run while the rest is being built.

    def surrogate(parameters: Arrays) -> tuple[mx.array, tuple[mx.array, Arrays]]:
        split.parameters.put(parameters)
        hidden, grid = frozen or split.trace(batch, seed)
        climb(hidden, grid[first:])
        split.outer.put(outer)  # The head finds the tail's gradients by itself.
        cotangents = [mx.stop_gradient(tile) for tile in hidden]
        found = head.backward(cotangents, loss, eager=False)
        loss_stand_in = with_cotangents(hidden, cotangents)
        hidden.clear()
        return loss_stand_in, found

    outer = split.outer.get()
    with split.parameters.restored() as parameters:
        (_, (sums, tail_grads)), grads = mx.value_and_grad(surrogate)(parameters)
    return sums, add(tail_grads, grads)
