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
from mlxtune.engine.experts import backward_in_parts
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


@dataclass(frozen=True)
class TrainedBlock:
    """A block that the backward pass goes through, with its call for each tile.

    It `needs_input_gradient` if anything below it trains.
    """

    calls: Sequence[Call]
    parameters: Parameters
    needs_input_gradient: bool

    @property
    def index(self) -> int:
        """Its place among all of the model's blocks."""
        return self.calls[0].index

    def pull_back_tile(
        self, call: Call, hidden: mx.array, state: Arrays, shared: Arrays, cotangents: Arrays
    ) -> list[Arrays]:
        """Recompute one tile, and return four groups of lazy gradients.

        They are for its input, its state, what it takes from `shared`, and the parameters.
        """

        def run(traced: Arrays, state: Arrays, taken: Arrays, parameters: Arrays) -> Arrays:
            self.parameters.put(parameters)
            output, state, given = call(traced.get("hidden", hidden), state, shared | taken)
            return {"hidden": output, **trimmed(state), **given}

        traced = {"hidden": hidden} if self.needs_input_gradient else {}
        taken = differentiable({name: shared[name] for name in call.taken()})
        with self.parameters.restored() as parameters:
            applied = self.parameters.as_applied(parameters, hidden)
            return pull_back(run, [traced, state, taken, applied], cotangents)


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
    block: TrainedBlock,
    inputs: BlockInputs,
    cotangents: list[mx.array],
    shared: Shared,
    pace: Pace,
) -> Arrays:
    """Return the gradients of the block's parameters, and consume its `inputs`.

    Those of several tiles are summed in float32. Those of a single tile keep their own type.
    If the block needs its input's gradient, `cotangents` turn from the output's into the input's.
    """
    total: Arrays = {}
    d_states: dict[int | None, Arrays] = {}  # By the tile that left the state.
    for call, state in _states_last_first(block.calls, inputs, shared.values, pace):
        tile = call.tile
        d_outputs = {"hidden": cotangents[tile.number], **d_states.pop(tile.number, {})}
        d_outputs |= _given_grads(call, shared)
        seen = ObservedInputs()
        experts = Deferred()
        with call.activations.observed(seen), backward_in_parts(experts):
            d_hidden, d_state, d_taken, grads = block.pull_back_tile(
                call, inputs.pop(), state, shared.values, d_outputs
            )
        cotangents[tile.number] = d_hidden.get("hidden", cotangents[tile.number])
        siblings = d_states.pop(_parent(tile), {})
        d_states[_parent(tile)] = d_state | {
            name: grad + d_state[name] for name, grad in siblings.items()
        }
        total = add(total, grads) if len(block.calls) > 1 else grads
        shared.grads = add(shared.grads, d_taken)
        del grads, state, d_outputs, d_taken, d_state, siblings
        experts.catch_up(pace)
        _launch_feed_forward(seen, total, pace)
        # Frees the recomputed activations and the input.
        pace.launch(d_hidden, d_states[_parent(tile)], total, shared.grads)
    return total


def _launch_feed_forward(seen: ObservedInputs, grads: Arrays, pace: Pace) -> None:
    """Run a tile up to its widest arrays, and then back through them, ahead of the rest.

    A launch holds most of what it allocates until it ends, so three need half the memory of one.
    """
    if seen.cotangents and sum(x.nbytes for x in seen.inputs) >= WORTH_A_WAIT_BYTES:
        pace.launch(seen.inputs)
        seen.inputs.clear()
        pace.launch(seen.cotangents, of_feed_forward(grads))
    seen.inputs.clear()
    seen.cotangents.clear()


def of_feed_forward(grads: Arrays) -> list[mx.array]:
    """Pick the gradients of a block's feed-forward layers."""
    return [grads[name] for name in grads if _FEED_FORWARD.search(name)]


def differentiable(arrays: Arrays) -> Arrays:
    """Return the arrays that have a floating-point type."""
    return {name: x for name, x in arrays.items() if mx.issubdtype(x.dtype, mx.floating)}


def _parent(tile: Tile) -> int | None:
    return tile.parent.number if tile.parent else None


def _given_grads(call: Call, shared: Shared) -> Arrays:
    """Take out the gradients that later blocks have left for what this call gave them."""
    names = (name for name in call.given() if name in shared.grads)
    return {name: shared.grads.pop(name).astype(shared.values[name].dtype) for name in names}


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
        tile = call.tile
        if tile.is_continued:
            latest[tile.segment] = call(inputs[tile.number], start(tile), shared)[1]
            pace.launch(latest[tile.segment])  # Frees the shorter keys and values.
            snapshots[tile.number] = overwritten(latest[tile.segment])
    for call in reversed(calls):
        snapshots.pop(call.tile.number, None)
        yield call, trimmed(start(call.tile))
