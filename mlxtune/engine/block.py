"""The checkpointed block: forward and backward, one tile at a time.

These loops stand outside every MLX transform, where `mx.eval` detaches a graph. So no graph
outlives its tile.
"""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from mlxtune.engine.split import Call
from mlxtune.engine.state import overwritten, prefix
from mlxtune.engine.trees import Arrays, add, assign, pull_back, restoring, trainable


def forward(calls: Sequence[Call], hidden: list[mx.array]) -> None:
    """Replace each tile of `hidden` with the block's output for it."""
    state: Arrays = {}
    for tile, call in enumerate(calls):
        hidden[tile], state = call(hidden[tile], state)
        if call is calls[-1]:
            state = {}  # Nothing reads it.
        mx.eval(hidden[tile], state)  # Frees the tile's activations.


def backward(
    calls: Sequence[Call], inputs: list[mx.array], cotangents: list[mx.array], to_input: bool
) -> Arrays:
    """The float32 gradients of the block's parameters.

    Consumes `inputs`. If `to_input`, `cotangents` turn from the output's into the input's.
    """
    block = calls[0].block
    parameters = trainable(block)
    total: Arrays = {}
    d_state: Arrays = {}
    with restoring(block, parameters):
        for tile, state in _states_last_first(calls, inputs):
            d_hidden, d_state, grads = _pull_back_tile(
                calls[tile],
                inputs.pop(),
                state,
                parameters,
                {"hidden": cotangents[tile], **d_state},
                to_input,
            )
            cotangents[tile] = d_hidden.get("hidden", cotangents[tile])
            total = add(total, grads)
            del grads, state
            mx.eval(d_hidden, d_state, total)  # Frees the recomputed activations and the input.
    return total


def _pull_back_tile(
    call: Call,
    hidden: mx.array,
    state: Arrays,
    parameters: Arrays,
    cotangents: Arrays,
    to_input: bool,
) -> list[Arrays]:
    def run(traced: Arrays, state: Arrays, parameters: Arrays) -> Arrays:
        assign(call.block, parameters)
        output, state = call(traced.get("hidden", hidden), state)
        return {"hidden": output, **state}

    return pull_back(run, [{"hidden": hidden} if to_input else {}, state, parameters], cotangents)


def _states_last_first(
    calls: Sequence[Call], inputs: Sequence[mx.array]
) -> Iterator[tuple[int, Arrays]]:
    """Rebuild the state that each tile starts from. Laziness computes nothing but that state."""
    snapshots: list[Arrays] = [{}]
    state: Arrays = {}
    for tile, call in enumerate(calls[:-1]):
        state = call(inputs[tile], state)[1]
        mx.eval(state)  # Frees the shorter keys and values.
        snapshots.append(overwritten(state))
    for tile in reversed(range(len(calls))):
        yield tile, prefix(state, calls[tile].offset) | snapshots.pop()
