"""The checkpointed block: forward and backward, one tile at a time.

These loops stand outside every MLX transform, where evaluation detaches a graph. So no graph
outlives its tile.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxtune.engine.activation_offload import BlockInputs
from mlxtune.engine.activations import ObservedInputs
from mlxtune.engine.call import Call
from mlxtune.engine.pace import Deferred, Pace
from mlxtune.engine.state import overwritten, prefix, trimmed
from mlxtune.engine.tile import Tile
from mlxtune.engine.trees import Arrays, Parameters, add, pull_back

WORTH_A_WAIT_BYTES = 8 * 2**20
_FEED_FORWARD = re.compile(r"\.(mlp|feed_forward|block_sparse_moe)\.")


@dataclass
class Shared:
    """What blocks hand to later ones beside the hidden state, and its float32 gradient."""

    values: Arrays = field(default_factory=dict)
    grads: Arrays = field(default_factory=dict)


def forward(
    calls: Sequence[Call], hidden: list[mx.array], shared: Shared, pace: Pace | Deferred
) -> None:
    """Replace each tile of `hidden` with the block's output for it."""
    states: dict[int, Arrays] = {}  # What each tile that is yet to run starts from.
    children = defaultdict(list)
    for call in calls:
        children[_parent(call.tile)].append(call.tile.number)
    for number, call in enumerate(calls):
        hidden[number], state, given = call(hidden[number], states.pop(number, {}), shared.values)
        state = trimmed(state) if call.tile.is_continued else {}
        states |= dict.fromkeys(children[number], state)
        shared.values |= given
        pace.launch(hidden[number], state, given)  # Frees what no backward pass will read.


def backward(
    calls: Sequence[Call],
    trained: Parameters,
    inputs: BlockInputs,
    cotangents: list[mx.array],
    shared: Shared,
    pace: Pace,
    to_input: bool,
) -> Arrays:
    """The float32 gradients of the block's `trained` parameters.

    Consumes `inputs`. If `to_input`, `cotangents` turn from the output's into the input's.
    """
    total: Arrays = {}
    d_states: dict[int | None, Arrays] = {}  # By the tile that left the state.
    for call, state in _states_last_first(calls, inputs, shared.values, pace):
        tile = call.tile
        d_outputs = {"hidden": cotangents[tile.number], **d_states.pop(tile.number, {})}
        d_outputs |= _given_grads(call, shared)
        with call.activations.observed(seen := ObservedInputs()):
            d_hidden, d_state, d_taken, grads = _pull_back_tile(
                call, inputs.pop(), state, shared.values, trained, d_outputs, to_input
            )
        cotangents[tile.number] = d_hidden.get("hidden", cotangents[tile.number])
        siblings = d_states.pop(_parent(tile), {})
        d_states[_parent(tile)] = d_state | {k: v + d_state[k] for k, v in siblings.items()}
        total, shared.grads = add(total, grads), add(shared.grads, d_taken)
        del grads, state, d_outputs, d_taken, d_state, siblings
        _launch_feed_forward(seen, total, pace)
        # Frees the recomputed activations and the input.
        pace.launch(d_hidden, d_states[_parent(tile)], total, shared.grads)
    return total


def _launch_feed_forward(seen: ObservedInputs, grads: Arrays, pace: Pace) -> None:
    """Run a tile up to its widest arrays, and then back through them, ahead of the rest.

    A launch holds most of what it allocates until it ends, so three need half the memory of one.
    """
    if seen.cotangents and sum(x.nbytes for x in seen.inputs) >= WORTH_A_WAIT_BYTES:
        inputs, cotangents = seen.inputs, seen.cotangents
        pace.launch(inputs)
        inputs.clear()
        pace.launch(cotangents, [grads[name] for name in grads if _FEED_FORWARD.search(name)])
    seen.inputs.clear()
    seen.cotangents.clear()


def differentiable(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if mx.issubdtype(x.dtype, mx.floating)}


def _parent(tile: Tile) -> int | None:
    return tile.parent.number if tile.parent else None


def _given_grads(call: Call, shared: Shared) -> Arrays:
    names = (name for name in call.given() if name in shared.grads)
    return {name: shared.grads.pop(name).astype(shared.values[name].dtype) for name in names}


def _pull_back_tile(
    call: Call,
    hidden: mx.array,
    state: Arrays,
    shared: Arrays,
    trained: Parameters,
    cotangents: Arrays,
    to_input: bool,
) -> list[Arrays]:
    def run(traced: Arrays, state: Arrays, taken: Arrays, parameters: Arrays) -> Arrays:
        trained.put(parameters)
        output, state, given = call(traced.get("hidden", hidden), state, shared | taken)
        return {"hidden": output, **trimmed(state), **given}

    taken = differentiable({name: shared[name] for name in call.taken()})
    primals = [{"hidden": hidden} if to_input else {}, state, taken]
    with trained.restored() as parameters:
        return pull_back(run, [*primals, parameters], cotangents)


def _states_last_first(
    calls: Sequence[Call], inputs: BlockInputs, shared: Arrays, pace: Pace
) -> Iterator[tuple[Call, Arrays]]:
    """Rebuild the state that each tile starts from. Laziness computes nothing but that state."""
    latest: dict[int, Arrays] = {}  # By segment. Earlier keys and values are views of these.
    snapshots: dict[int, Arrays] = {}

    def start(tile: Tile) -> Arrays:
        if not tile.parent:
            return {}
        return prefix(latest[tile.parent.segment], tile.offset) | snapshots[tile.parent.number]

    for call in calls:
        if (tile := call.tile).is_continued:
            latest[tile.segment] = call(inputs[tile.number], start(tile), shared)[1]
            pace.launch(latest[tile.segment])  # Frees the shorter keys and values.
            snapshots[tile.number] = overwritten(latest[tile.segment])
    for call in reversed(calls):
        snapshots.pop(call.tile.number, None)
        yield call, trimmed(start(call.tile))
