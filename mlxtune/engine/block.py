"""The checkpointed block: forward and backward, one tile at a time.

These loops stand outside every MLX transform, where evaluation detaches a graph. So no graph
outlives its tile.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxtune.engine.batch import Tile
from mlxtune.engine.call import Call
from mlxtune.engine.spool import Tiles
from mlxtune.engine.state import overwritten, prefix, trimmed
from mlxtune.engine.trees import Arrays, Parameters, add, launch, pull_back


@dataclass
class Shared:
    """What blocks hand to later ones beside the hidden state, and its float32 gradient."""

    values: Arrays = field(default_factory=dict)
    grads: Arrays = field(default_factory=dict)


def forward(
    calls: Sequence[Call], hidden: list[mx.array], shared: Shared, eager: bool = True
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
        if eager:
            launch(hidden[number], state, given)  # Frees the tile's activations.


def backward(
    calls: Sequence[Call],
    trained: Parameters,
    inputs: Tiles,
    cotangents: list[mx.array],
    shared: Shared,
    to_input: bool,
) -> Arrays:
    """The float32 gradients of the block's `trained` parameters.

    Consumes `inputs`. If `to_input`, `cotangents` turn from the output's into the input's.
    """
    total: Arrays = {}
    d_states: dict[int | None, Arrays] = {}  # By the tile that left the state.
    for call, state in _states_last_first(calls, inputs, shared.values):
        tile = call.tile
        d_outputs = {"hidden": cotangents[tile.number], **d_states.pop(tile.number, {})}
        d_outputs |= _given_grads(call, shared)
        d_hidden, d_state, d_taken, grads = _pull_back_tile(
            call, inputs.pop(), state, shared.values, trained, d_outputs, to_input
        )
        cotangents[tile.number] = d_hidden.get("hidden", cotangents[tile.number])
        siblings = d_states.pop(_parent(tile), {})
        d_states[_parent(tile)] = d_state | {k: v + d_state[k] for k, v in siblings.items()}
        total, shared.grads = add(total, grads), add(shared.grads, d_taken)
        del grads, state, d_outputs, d_taken, d_state, siblings
        # Frees the recomputed activations and the input.
        launch(d_hidden, d_states[_parent(tile)], total, shared.grads)
    return total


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

    taken = {n: shared[n] for n in call.taken() if mx.issubdtype(shared[n].dtype, mx.floating)}
    primals = [{"hidden": hidden} if to_input else {}, state, taken]
    with trained.restored() as parameters:
        return pull_back(run, [*primals, parameters], cotangents)


def _states_last_first(
    calls: Sequence[Call], inputs: Tiles, shared: Arrays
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
            launch(latest[tile.segment])  # Frees the shorter keys and values.
            snapshots[tile.number] = overwritten(latest[tile.segment])
    for call in reversed(calls):
        snapshots.pop(call.tile.number, None)
        yield call, trimmed(start(call.tile))
