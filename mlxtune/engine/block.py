"""The checkpointed block: forward and backward, one tile at a time.

These loops stand outside every MLX transform, where `mx.eval` detaches a graph. So no graph
outlives its tile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxtune.engine.call import Call
from mlxtune.engine.spool import Tiles
from mlxtune.engine.state import overwritten, prefix, trimmed
from mlxtune.engine.trees import Arrays, add, assign, pull_back, restoring, trainable


@dataclass
class Shared:
    """What blocks hand to later ones beside the hidden state, and its float32 gradient."""

    values: Arrays = field(default_factory=dict)
    grads: Arrays = field(default_factory=dict)


def forward(calls: Sequence[Call], hidden: list[mx.array], shared: Shared) -> None:
    """Replace each tile of `hidden` with the block's output for it."""
    state: Arrays = {}
    for tile, call in enumerate(calls):
        hidden[tile], state, given = call(hidden[tile], state, shared.values)
        state = {} if call is calls[-1] else trimmed(state)
        shared.values |= given
        mx.eval(hidden[tile], state, given)  # Frees the tile's activations.


def backward(
    calls: Sequence[Call], inputs: Tiles, cotangents: list[mx.array], shared: Shared, to_input: bool
) -> Arrays:
    """The float32 gradients of the block's parameters.

    Consumes `inputs`. If `to_input`, `cotangents` turn from the output's into the input's.
    """
    block = calls[0].block
    parameters = trainable(block)
    total: Arrays = {}
    d_state: Arrays = {}
    with restoring(block, parameters):
        for tile, state in _states_last_first(calls, inputs, shared.values):
            call = calls[tile]
            d_outputs = {"hidden": cotangents[tile], **d_state, **_given_grads(call, shared)}
            d_hidden, d_state, d_taken, grads = _pull_back_tile(
                call, inputs.pop(), state, shared.values, parameters, d_outputs, to_input
            )
            cotangents[tile] = d_hidden.get("hidden", cotangents[tile])
            total, shared.grads = add(total, grads), add(shared.grads, d_taken)
            del grads, state, d_outputs, d_taken
            # Frees the recomputed activations and the input.
            mx.eval(d_hidden, d_state, total, shared.grads)
    return total


def _given_grads(call: Call, shared: Shared) -> Arrays:
    names = (name for name in call.given() if name in shared.grads)
    return {name: shared.grads.pop(name).astype(shared.values[name].dtype) for name in names}


def _pull_back_tile(
    call: Call,
    hidden: mx.array,
    state: Arrays,
    shared: Arrays,
    parameters: Arrays,
    cotangents: Arrays,
    to_input: bool,
) -> list[Arrays]:
    def run(traced: Arrays, state: Arrays, taken: Arrays, parameters: Arrays) -> Arrays:
        assign(call.block, parameters)
        output, state, given = call(traced.get("hidden", hidden), state, shared | taken)
        return {"hidden": output, **trimmed(state), **given}

    taken = {n: shared[n] for n in call.taken() if mx.issubdtype(shared[n].dtype, mx.floating)}
    primals = [{"hidden": hidden} if to_input else {}, state, taken, parameters]
    return pull_back(run, primals, cotangents)


def _states_last_first(
    calls: Sequence[Call], inputs: Tiles, shared: Arrays
) -> Iterator[tuple[int, Arrays]]:
    """Rebuild the state that each tile starts from. Laziness computes nothing but that state."""
    snapshots: list[Arrays] = [{}]
    state: Arrays = {}
    for tile, call in enumerate(calls[:-1]):
        state = call(inputs[tile], state, shared)[1]
        mx.eval(state)  # Frees the shorter keys and values.
        snapshots.append(overwritten(state))
    for tile in reversed(range(1, len(calls))):
        yield tile, trimmed(prefix(state, calls[tile].tile.offset)) | snapshots.pop()
    yield 0, {}
