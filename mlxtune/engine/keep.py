"""Blocks that keep their activations: one graph up through them, the head, and down again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import mlx.core as mx

from mlxtune.engine import block
from mlxtune.engine.pace import Deferred, Pace, Stage
from mlxtune.engine.trees import (
    Arrays,
    add,
    noting_cotangent,
    pull_back,
    with_cotangents,
)

_FORWARD_HOLDS = 3  # While it runs, a block's forward pass holds what so many blocks keep.
_WIDEST = 6  # The inputs of a block's activation function, as a multiple of its hidden state.
_BLOCKS_TO_LEARN_FROM = 2  # The last block may do less than the others.


def gradients(
    blocks: Sequence[block.TrainedBlock],
    hidden: list[mx.array],
    shared: block.Shared,
    head: Callable[[list[mx.array], Deferred], None],
    pace: Pace,
) -> Arrays:
    """Launch the gradients of the top `blocks`, for which nothing runs twice.

    `head` turns the last output into the loss's gradient for it. If the lowest block needs its
    input's gradient, this does the same for `hidden`. Evaluating inside a transform frees nothing,
    so the whole graph is built before the first launch.
    """
    later = Deferred()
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
        head(cotangents, later)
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
    later.catch_up(pace)

    is_large = _WIDEST * hidden_bytes >= block.WORTH_A_WAIT_BYTES
    sum_bytes = 4 * sum(grad.size for block_grads in by_block for grad in block_grads.values())
    grads: Arrays = {}
    pace.forget_sizes()
    for released, kept in enumerate(reversed(blocks)):
        if released >= _BLOCKS_TO_LEARN_FROM:
            # While the last launch runs, the caller may add the gradients to those of other rows.
            pace.stay_below_the_peak(reserve_bytes=sum_bytes if kept is blocks[0] else 0)
        block_grads = add({}, by_block.pop())
        grads |= block_grads
        if is_large:  # Then it pays to free the widest arrays first.
            pace.launch(block.of_feed_forward(block_grads))
        shared_grads = shared.grads if kept is blocks[0] else {}
        pace.launch(block_grads, reached.pop(), shared_grads)  # Frees the block's activations.
        pace.finish(Stage("release", kept.index))
    pace.run_ahead(0)
    return grads
