"""Blocks that keep their activations: one graph up through them, the head, and down again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import mlx.core as mx

from mlxtune.engine import block
from mlxtune.engine.pace import Deferred, Stage
from mlxtune.engine.trees import (
    Arrays,
    add,
    noting_cotangent,
    pull_back,
    with_cotangents,
)


def graph(
    blocks: Sequence[block.TrainedBlock],
    hidden: list[mx.array],
    shared: block.Shared,
    head: Callable[[list[mx.array]], None],
    later: Deferred,
) -> Arrays:
    """Build the lazy gradients of the top `blocks`, for which nothing runs twice.

    `head` turns the last output into the loss's gradient for it. If the lowest block needs its
    input's gradient, this does the same for `hidden`. Evaluating inside a transform frees nothing,
    so the launches go to `later`.
    """
    reached: list[list[mx.array]] = [[] for _ in blocks]  # The cotangents of each block's input.

    def surrogate(inputs: Arrays, taken: Arrays, *parameters: Arrays) -> Arrays:
        tiles = list(inputs.values()) or hidden
        traced_shared = block.Shared(shared.values | taken)
        for kept, values, seen in zip(blocks, parameters, reached, strict=True):
            kept.parameters.put(values)
            tiles = [noting_cotangent(tile, seen) for tile in tiles]
            block.forward(kept.calls, tiles, traced_shared, later)
            later.finish(Stage("keep", kept.index))
        cotangents = [mx.stop_gradient(tile) for tile in tiles]
        head(cotangents)
        return {"loss": with_cotangents(tiles, cotangents)}

    primals: list[Arrays] = [{}, {}]  # The inputs, and what is shared from below.
    if blocks[0].needs_input_gradient:
        primals = [
            {str(number): tile for number, tile in enumerate(hidden)},
            block.differentiable(shared.values),
        ]
    with ExitStack() as stack:
        primals += [stack.enter_context(kept.parameters.restored()) for kept in blocks]
        d_inputs, d_taken, *by_block = pull_back(surrogate, primals, {"loss": mx.array(1.0)})
    hidden[:] = d_inputs.values()
    shared.grads = add({}, d_taken)
    grads: Arrays = {}
    for kept in reversed(blocks):
        block_grads = add({}, by_block.pop())
        grads |= block_grads
        shared_grads = dict(shared.grads) if kept is blocks[0] else {}
        later.launch(block_grads, reached.pop(), shared_grads)  # Frees the block's activations.
        later.finish(Stage("release", kept.index))
    return grads
