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

# What a block keeps and its activation function's inputs, as multiples of its hidden state.
_KEPT = 10
_WIDEST = 6
# While it runs, a block's pass holds about as much as so many blocks keep.
_FORWARD_HOLDS = 3
_BACKWARD_HOLDS = 6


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
    hidden_bytes = sum(tile.nbytes for tile in hidden)
    reached: list[list[mx.array]] = [[] for _ in blocks]  # The cotangents of each block's input.

    def surrogate(inputs: Arrays, taken: Arrays, *parameters: Arrays) -> Arrays:
        tiles = list(inputs.values()) or hidden
        traced_shared = block.Shared(shared.values | taken)
        for place, kept in enumerate(blocks):
            later.run_ahead((len(blocks) - 1 - place) // _FORWARD_HOLDS)
            kept.parameters.put(parameters[place])
            tiles = [noting_cotangent(tile, reached[place]) for tile in tiles]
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
    is_large = _WIDEST * hidden_bytes >= block.WORTH_A_WAIT_BYTES
    launches_in_a_block = 2 if is_large else 1
    grads: Arrays = {}
    freed = -1.0  # In blocks. The latest one does not count, as it may still be running.
    for kept in reversed(blocks):
        later.run_ahead(max(0, int(freed * launches_in_a_block / _BACKWARD_HOLDS)))
        block_grads = add({}, by_block.pop())
        grads |= block_grads
        shared_grads = dict(shared.grads) if kept is blocks[0] else {}
        if is_large:  # Then it pays to free the widest arrays first.
            later.launch(block.of_feed_forward(block_grads))
        later.launch(block_grads, reached.pop(), shared_grads)  # Frees the block's activations.
        later.finish(Stage("release", kept.index))
        # Its gradients take their place, and again as much is needed to add them to a sum.
        gradient_bytes = sum(grad.nbytes for grad in block_grads.values())
        freed += 1 - 2 * gradient_bytes / (_KEPT * hidden_bytes)
    return grads
