"""Activation functions for a pass that is differentiated.

Under a gradient transform MLX runs a compiled function uncompiled, and autodiff keeps every
intermediate. In a feed-forward layer those are the widest arrays of a block, and the cheapest to
compute again.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from math import pi, sqrt
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations

from mlxtune.engine.patches import swapped
from mlxtune.engine.recipes import Recomputable, once
from mlxtune.engine.trees import noting_cotangent

Activation = Callable[..., mx.array]

_SWIGLU = activations.swiglu
_KNOWN = _SWIGLU, activations.precise_swiglu, activations.swiglu_oai, nn.gelu_approx, nn.gelu
_GELU = nn.gelu_approx
_GELU_LINEAR = 2 * sqrt(2 / pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@dataclass
class ObservedInputs:
    """The inputs of the activation functions that a pass has called, and their cotangents."""

    inputs: list[mx.array] = field(default_factory=list)
    cotangents: list[mx.array] = field(default_factory=list)


class Activations:
    """The places where a model's code looks these functions up, in order to swap them."""

    def __init__(self, model: nn.Module) -> None:
        namespaces = {sys.modules.get(type(module).__module__) for module in model.modules()}
        known = {id(function) for function in _KNOWN}
        self._places: list[tuple[object, str, Activation]] = []
        for namespace in {*namespaces, nn} - {None}:
            for name, value in vars(namespace).items():
                if id(value) in known:
                    self._places.append((namespace, name, value))
                elif _is_mlx_vlms_swiglu(value):
                    self._places.append((namespace, name, _SWIGLU))

    def recomputed(self) -> AbstractContextManager[None]:
        """Make the functions keep only their inputs, for a backward pass that comes much later."""
        return self._swapped(_recomputed)

    def observed(self, seen: ObservedInputs) -> AbstractContextManager[None]:
        """Note the functions' inputs in `seen`, for a backward pass that follows at once."""

        def call(function: Activation, *inputs: mx.array) -> mx.array:
            seen.inputs += inputs
            traced = [noting_cotangent(x, seen.cotangents) for x in inputs]
            return _at_once(function, *traced)

        return self._swapped(call)

    @contextmanager
    def _swapped(self, handler: Callable[..., mx.array]) -> Iterator[None]:
        def call(function: Activation, *inputs: Any, **options: Any) -> mx.array:
            function = partial(function, **options) if options else function
            arrays = [x for x in inputs if isinstance(x, mx.array)]
            is_usual = len(arrays) == len(inputs) and len({(x.shape, x.dtype) for x in arrays}) == 1
            chosen = _handlers[-1] if _handlers else handler
            return chosen(function, *inputs) if is_usual else function(*inputs)

        with ExitStack() as stack:
            for namespace, name, function in self._places:
                stack.enter_context(swapped(namespace, name, partial(call, function)))
            yield


_handlers: list[Callable[..., mx.array]] = []  # The last of these overrules any other.


@contextmanager
def differentiated_at_once() -> Iterator[None]:
    """Neither recompute nor observe the functions, for a caller with its own backward pass."""
    _handlers.append(_at_once)
    try:
        yield
    finally:
        _handlers.pop()


def _at_once(function: Activation, *inputs: mx.array) -> mx.array:
    """Call `function` for a backward pass that follows at once, so nothing is computed again."""
    return _swiglu(inputs, recompute=False) if function is _SWIGLU else function(*inputs)


def _is_mlx_vlms_swiglu(value: object) -> bool:
    """Tell whether this is mlx-vlm's copy of mlx-lm's `swiglu`."""
    theirs = sys.modules.get("mlx_vlm.models.activations")
    return theirs is not None and value is theirs.swiglu


def _swiglu(inputs: Sequence[mx.array], recompute: bool) -> mx.array:
    """Compute `silu(gate) * up`, with a gradient that reads memory less often than autodiff's."""
    gate, up = inputs
    shared: list[mx.array] = []  # The sigmoid and the SiLU, for whoever asks next.

    def parts(after: mx.array | None) -> list[mx.array]:
        if not shared:
            sigmoid = mx.sigmoid(gate if after is None else mx.depends(gate, after))
            shared.extend([sigmoid, gate * sigmoid])
        return shared

    @mx.custom_function
    def product(_: mx.array, up: mx.array) -> mx.array:
        return parts(None)[1] * up

    @product.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> tuple[mx.array, mx.array]:
        sigmoid, silu = parts(cotangent)
        shared.clear()
        return cotangent * (up * (sigmoid + silu * (1 - sigmoid))), cotangent * silu

    output = cast(mx.array, product(gate, up))
    if not recompute:
        return output
    shared.clear()
    return Recomputable(output, lambda after: parts(after)[1] * up)


def _recomputed(function: Activation, *inputs: mx.array) -> mx.array:
    """Call `function` as `mx.checkpoint` would, but let the second call wait for the cotangent."""
    inputs = tuple(map(copy, inputs))  # Second handles, which no change in place reaches.
    if function is _SWIGLU:
        return _swiglu(inputs, recompute=True)
    if function is _GELU:
        return _gelu(*inputs)
    opaque = mx.custom_function(lambda *arrays: function(*arrays))

    @opaque.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> Sequence[mx.array]:
        return mx.vjp(function, mx.depends(list(inputs), [cotangent]), [cotangent])[1]

    output = cast(mx.array, opaque(*inputs))
    return Recomputable(output, lambda after: function(*mx.depends(list(inputs), [after])))


def _gelu(x: mx.array) -> mx.array:
    """Call `gelu_approx`, with a gradient that reads memory less often than autodiff's.

    The function equals `x * sigmoid(x * factor)`, where the factor is a parabola in `x`.
    """

    @once
    def parts(after: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        factor = _GELU_LINEAR + _GELU_CUBIC * mx.square(mx.depends(x, after))
        sigmoid = mx.sigmoid(x * factor)
        return factor, sigmoid, x * sigmoid

    opaque = mx.custom_function(lambda x: _GELU(x))

    @opaque.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> mx.array:
        factor, sigmoid, gelu = parts(cotangent)
        return cotangent * (sigmoid + gelu * (1 - sigmoid) * (3 * factor - 2 * _GELU_LINEAR))

    return Recomputable(cast(mx.array, opaque(x)), lambda after: parts(after)[2])
