"""Blocks that keep their activations: one graph up through them, the head, and down again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import mlx.core as mx

from mlxtune.engine import block
from mlxtune.engine.call import Call
from mlxtune.engine.pace import Deferred, Stage
from mlxtune.engine.trees import (
    Arrays,
    Parameters,
    add,
    noting_cotangent,
    pull_back,
    with_cotangents,
)


def graph(
    blocks: Sequence[tuple[Sequence[Call], Parameters]],
    hidden: list[mx.array],
    shared: block.Shared,
    head: Callable[[list[mx.array]], None],
    later: Deferred,
    to_input: bool,
) -> Arrays:
    """The lazy gradients of the top `blocks`, for which nothing runs twice.

    `head` turns the last output into the loss's gradient for it, and if `to_input`, this does the
    same for `hidden`. Evaluating inside a transform frees nothing, so the launches go to `later`.
    """
    reached: list[list[mx.array]] = [[] for _ in blocks]  # The cotangents of each block's input.

    def surrogate(inputs: Arrays, taken: Arrays, *parameters: Arrays) -> Arrays:
        tiles, own = list(inputs.values()) or hidden, block.Shared(shared.values | taken)
        for (calls, trained), values, seen in zip(blocks, parameters, reached, strict=True):
            trained.put(values)
            tiles = [noting_cotangent(tile, seen) for tile in tiles]
            block.forward(calls, tiles, own, later)
            later.finish(Stage("keep", calls[0].index))
        head(cotangents := [mx.stop_gradient(tile) for tile in tiles])
        return {"loss": with_cotangents(tiles, cotangents)}

    with ExitStack() as stack:
        primals = [
            {str(number): tile for number, tile in enumerate(hidden) if to_input},
            block.differentiable(shared.values) if to_input else {},
            *(stack.enter_context(trained.restored()) for _, trained in blocks),
        ]
        d_inputs, d_taken, *by_block = pull_back(surrogate, primals, {"loss": mx.array(1.0)})
    hidden[:], shared.grads = d_inputs.values(), add({}, d_taken)
    grads: Arrays = {}
    for calls, _ in reversed(blocks):
        grads |= (own_grads := add({}, by_block.pop()))
        # Frees the block's activations.
        later.launch(own_grads, reached.pop(), {} if reached else dict(shared.grads))
        later.finish(Stage("release", calls[0].index))
    return grads
