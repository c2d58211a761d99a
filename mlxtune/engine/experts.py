"""mlx-lm's mixtures of experts, with a backward pass that needs little memory.

A token that goes to k experts becomes k rows, which are sorted by expert. Autodiff keeps a copy of
the input for each row, and each row's output for the router's gradient. Here only the inputs of the
activation function are kept, and the rest is computed again without the experts' own products.

For that, the router's weights are applied before the last layer, which is linear, and not after it.
Their gradient then comes from that layer's input, so no backward pass reads the experts' outputs.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from math import ceil
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear, SwitchMLP

from mlxtune.engine.activations import differentiated_at_once
from mlxtune.engine.pace import Deferred
from mlxtune.engine.patches import swapped
from mlxtune.engine.shortcuts import WithShortcut
from mlxtune.engine.trees import Arrays, Parameters, pull_back

# For one part of a backward pass: its rows of the input, and of the activation function's inputs.
PART_BYTES = 32 * 2**20

_FIRST_LAYERS = "up_proj.", "gate_proj.", "fc1."
_MLX_LM_CALLS = {SwitchGLU: SwitchGLU.__call__, SwitchMLP: SwitchMLP.__call__}
_launches: list[Deferred] = []  # The last is for the mixtures that are being called.


@contextmanager
def lean_experts() -> Iterator[None]:
    """Take over the calls of mlx-lm's `SwitchGLU` and `SwitchMLP`."""
    with swapped(SwitchGLU, "__call__", _call), swapped(SwitchMLP, "__call__", _call):
        yield


@contextmanager
def backward_in_parts(launches: Deferred) -> Iterator[None]:
    """Have the mixtures that are called in here go back through a part of their rows at a time.

    Each part is one of the `launches`, so that it is freed before the next begins.
    """
    _launches.append(weakref.proxy(launches))  # A graph must not keep alive what keeps it.
    try:
        yield
    finally:
        _launches.pop()


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return a mixture's layers: those that feed its activation function, and then the last.

    There are none if the module is not a mixture, or has a layer that may not be linear.
    """
    if isinstance(module, SwitchGLU):
        layers = [module.up_proj, module.gate_proj, module.down_proj]
    elif isinstance(module, SwitchMLP):
        layers = [module.fc1, module.fc2]
    else:
        return []
    kinds = SwitchLinear, QuantizedSwitchLinear
    return layers if all(isinstance(base_of(layer), kinds) for layer in layers) else []


def base_of(layer: nn.Module) -> nn.Module:
    """Return the layer that an adapter wraps, or else the layer itself."""
    return layer.get("linear", layer)


def _call(module: nn.Module, x: mx.array, indices: mx.array) -> mx.array:
    if not layers_of(module) or x.shape[:-1] != indices.shape[:-1]:
        kind = SwitchGLU if isinstance(module, SwitchGLU) else SwitchMLP
        return _MLX_LM_CALLS[kind](module, x, indices)
    mixture = _Mixture(module, x, indices)
    return _Outputs(mixture.outputs(), mixture.weighted_sum)


class _Outputs(WithShortcut):
    """Each token's outputs of its experts, of shape (..., k, hidden size).

    Models end a mixture with `(outputs * weights[..., None]).sum(axis=-2)`. This class and the next
    follow that, so that neither array is ever computed. Any other code gets their values.
    """

    def __mul__(self, other: Any) -> mx.array:
        product = super().__mul__(other)
        if self.shortcut and isinstance(other, mx.array) and other.shape == (*self.shape[:-1], 1):
            return _WeightedOutputs(product, partial(self.shortcut, copy(other)))
        return product

    __rmul__ = __mul__


class _WeightedOutputs(WithShortcut):
    """The experts' outputs times the router's weights."""

    def sum(self, axis: Any = None, keepdims: bool = False, **options: Any) -> mx.array:
        if self.shortcut and axis in (-2, self.ndim - 2) and not keepdims and not options:
            return self.shortcut().astype(self.dtype)
        return super().sum(axis, keepdims, **options)


class _Mixture:
    """One call of a mixture, with its tokens `x` and the `indices` of each token's experts.

    A slot is a token's place for one of its experts. Sorting the slots by expert gives the rows.
    """

    def __init__(self, module: nn.Module, x: mx.array, indices: mx.array) -> None:
        layers = layers_of(module)
        *self._first_layers, self._last_layer = layers
        self._activation = module.activation
        self._parameters = Parameters(module)
        self._values = self._parameters.get()
        self._launches = _launches[-1] if _launches else None
        # With dropout, a layer draws from a state of its own, and so can draw the same mask again.
        self._random_states = {
            id(layer): mx.random.randint(0, 2**31 - 1, (2,), mx.uint32)
            for layer in layers
            if "dropout" in layer and layer.dropout.training and layer.dropout._p_1 < 1
        }

        self._x = x.reshape(-1, 1, x.shape[-1])
        self._indices = mx.stop_gradient(indices)
        by_slot = self._indices.flatten()
        self._slots = mx.argsort(by_slot)  # For each row, as the next two are.
        self._experts = by_slot[self._slots]
        self._tokens = self._slots // indices.shape[-1]
        self._rows = mx.argsort(self._slots)  # For each slot.
        self._kept = self._project(self._x[self._tokens], self._experts)

    def outputs(self) -> mx.array:
        """Return each token's outputs of its experts."""
        return self._differentiable(weights=None)

    def weighted_sum(self, weights: mx.array) -> mx.array:
        """Return the sum of each token's outputs, by `weights` of shape (..., k, 1)."""
        total = self._differentiable(weights.reshape(-1, 1, 1))
        biases = base_of(self._last_layer).get("bias")
        if biases is None:
            return total
        is_chosen = self._indices[..., None] == mx.arange(biases.shape[0])
        return total + (is_chosen * weights).sum(axis=-2) @ biases  # No row needs a copy of one.

    def _differentiable(self, weights: mx.array | None) -> mx.array:
        """Return the outputs, or their sum by each slot's weight, with our own backward pass."""
        inputs = {"x": self._x, **self._values}
        if weights is not None:
            inputs["weights"] = weights

        @mx.custom_function
        def run(*_: mx.array) -> mx.array:
            by_row = None if weights is None else weights[self._slots]
            rows = self._finish(self._kept, by_row, self._experts)
            outputs = rows[self._rows].reshape(*self._indices.shape, -1)
            return outputs if weights is None else outputs.sum(axis=-2)

        @run.vjp
        def _(_: Any, cotangent: mx.array, __: Any) -> list[mx.array]:
            grads = self._backward(weights, cotangent.reshape(-1, 1, cotangent.shape[-1]))
            return [grads[name].astype(value.dtype) for name, value in inputs.items()]

        return cast(mx.array, run(*inputs.values()))

    def _project(self, rows: mx.array, experts: mx.array) -> list[mx.array]:
        """Compute the inputs of the activation function for some rows."""
        return [self._apply(layer, rows, experts) for layer in self._first_layers]

    def _finish(
        self, projected: Sequence[mx.array], weights: mx.array | None, experts: mx.array
    ) -> mx.array:
        """Compute some rows' outputs. With `weights` they are scaled, and lack the last bias."""
        with differentiated_at_once():
            hidden = self._activation(*projected)
        if weights is None:
            return self._apply(self._last_layer, hidden, experts)
        with _without_bias(base_of(self._last_layer)):
            return self._apply(self._last_layer, (hidden * weights).astype(hidden.dtype), experts)

    def _apply(self, layer: nn.Module, rows: mx.array, experts: mx.array) -> mx.array:
        if id(layer) not in self._random_states:
            return layer(rows, experts, sorted_indices=True)
        with _drawing_from(self._random_states[id(layer)]):
            return layer(rows, experts, sorted_indices=True)

    def _backward(self, weights: mx.array | None, cotangent: mx.array) -> Arrays:
        """Return the gradients of `x`, the `weights` and the parameters, by their names."""
        # Nothing is to be computed again before the backward pass has come here.
        x, *values = mx.depends([self._x, *self._values.values()], [cotangent])
        kept = mx.depends(self._kept, [cotangent])
        parameters = self._parameters.as_applied(dict(zip(self._values, values, strict=True)), x)

        def back_through(part: slice) -> tuple[Arrays, Arrays]:
            slots, tokens = self._slots[part], self._tokens[part]
            rows = {"x": x[tokens], "experts": self._experts[part]}
            if weights is not None:
                rows["weights"] = weights[slots]
            d_outputs = cotangent[slots if weights is None else tokens]
            return self._pull_back(rows, [each[part] for each in kept], parameters, d_outputs)

        if self._launches is not None and len(parts := self._parts()) > 1:
            return self._in_parts(back_through, parts, self._launches)
        d_rows, grads = back_through(slice(None))
        return grads | self._by_token({name: d_row[self._rows] for name, d_row in d_rows.items()})

    def _parts(self) -> list[slice]:
        """Cut the sorted rows. An expert's rows stay together, so its products get no smaller."""
        if self._random_states:  # A mask is drawn for all rows at once.
            return [slice(None)]
        nbytes = self._x.nbytes * self._indices.shape[-1] + sum(x.nbytes for x in self._kept)
        size = ceil(self._slots.size / ceil(nbytes / PART_BYTES))
        return [slice(start, start + size) for start in range(0, self._slots.size, size)]

    def _in_parts(
        self,
        back_through: Callable[[slice], tuple[Arrays, Arrays]],
        parts: Sequence[slice],
        launches: Deferred,
    ) -> Arrays:
        """Go back through each part in a launch of its own, and put their gradients together."""
        d_slots: Arrays = {}
        grads: Arrays = {}
        before = self._kept
        for part in parts:
            launches.launch(before)  # Frees the last part, or the block's way up to the first.
            d_rows, part_grads = back_through(part)
            for name, d_row in d_rows.items():
                if name not in d_slots:
                    d_slots[name] = mx.zeros((self._slots.size, *d_row.shape[1:]), d_row.dtype)
                d_slots[name][self._slots[part]] = d_row
            # Two parts share one expert at most, so for all others this adds zeros.
            for name, grad in part_grads.items():
                grads[name] = grads[name] + grad if name in grads else grad
            before = [*map(copy, d_slots.values()), *grads.values()]  # Those change in place.
        grads |= self._by_token(d_slots)
        launches.launch(list(grads.values()))  # Frees what was kept, and the slots' gradients.
        return grads

    def _by_token(self, d_slots: Arrays) -> Arrays:
        """Sum the gradients of `x` over each token's slots. The weights keep theirs by slot."""
        d_x = d_slots["x"].reshape(len(self._x), -1, self._x.shape[-1])
        return d_slots | {"x": d_x.sum(axis=1, keepdims=True)}

    def _pull_back(
        self, rows: Arrays, kept: Sequence[mx.array], parameters: Arrays, d_outputs: mx.array
    ) -> tuple[Arrays, Arrays]:
        """Return the gradients of some rows' `x` and `weights`, and those of the parameters.

        The layers are called again, but their outputs are never read, and so never computed.
        The rows' experts are an argument too, or `mx.vjp` would walk all of the graph below them.
        """

        def finish(rows: Arrays, kept: Arrays, parameters: Arrays) -> Arrays:
            self._parameters.put(parameters)
            experts = mx.stop_gradient(rows["experts"])
            return {"outputs": self._finish(list(kept.values()), rows.get("weights"), experts)}

        def project(rows: Arrays, parameters: Arrays) -> Arrays:
            self._parameters.put(parameters)
            return _numbered(self._project(rows["x"], mx.stop_gradient(rows["experts"])))

        first = {name: x for name, x in parameters.items() if name.startswith(_FIRST_LAYERS)}
        later = {name: x for name, x in parameters.items() if name not in first}
        with self._parameters.restored():
            d_finished, d_kept, later_grads = pull_back(
                finish, [rows, _numbered(kept), later], {"outputs": d_outputs}
            )
            d_projected, first_grads = pull_back(project, [rows, first], d_kept)
        d_rows = {"x": d_projected["x"]}
        if "weights" in rows:
            d_rows["weights"] = d_finished["weights"]
        return d_rows, first_grads | later_grads


def _numbered(arrays: Sequence[mx.array]) -> Arrays:
    return {str(number): array for number, array in enumerate(arrays)}


@contextmanager
def _without_bias(layer: nn.Module) -> Iterator[None]:
    bias = layer.pop("bias", None)
    try:
        yield
    finally:
        if bias is not None:
            layer["bias"] = bias


@contextmanager
def _drawing_from(state: mx.array) -> Iterator[None]:
    """Draw random numbers from this state, and leave the random stream as it was."""
    stream = cast(Any, mx.random.state)
    before = copy(stream[0])
    stream[0][:] = state
    try:
        yield
    finally:
        stream[0][:] = before
