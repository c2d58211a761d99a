"""Activation functions for a pass that is differentiated.

Under a gradient transform MLX runs a compiled function uncompiled, and autodiff keeps every
intermediate. In a feed-forward layer those are the widest arrays of a block, and the cheapest to
compute again.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations

from mlxtune.engine.patches import swapped
from mlxtune.engine.trees import noting_cotangent

Activation = Callable[..., mx.array]
Recipe = Callable[[mx.array], mx.array]
"""Computes an array again, but no sooner than the cotangent that it is given."""

_SWIGLU = activations.swiglu
_KNOWN = _SWIGLU, activations.precise_swiglu, activations.swiglu_oai, nn.gelu_approx, nn.gelu
_recipes: dict[int, Recipe] = {}  # By the `id` of an array, for as long as that array lives.


def recipe_of(x: mx.array) -> Recipe | None:
    """Return how to compute `x` again, if it is an activation function's output.

    With that, the next layer's backward pass can do without keeping `x`.
    """
    return _recipes.get(id(x))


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
            return _swiglu(traced, recompute=False) if function is _SWIGLU else function(*traced)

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

    def call(function: Activation, *inputs: mx.array) -> mx.array:
        return _swiglu(inputs, recompute=False) if function is _SWIGLU else function(*inputs)

    _handlers.append(call)
    try:
        yield
    finally:
        _handlers.pop()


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
    return _with_recipe(output, lambda after: parts(after)[1] * up)


def _recomputed(function: Activation, *inputs: mx.array) -> mx.array:
    """Call `function` as `mx.checkpoint` would, but let the second call wait for the cotangent."""
    if function is _SWIGLU:
        return _swiglu(inputs, recompute=True)
    opaque = mx.custom_function(lambda *arrays: function(*arrays))

    @opaque.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> Sequence[mx.array]:
        return mx.vjp(function, mx.depends(list(inputs), [cotangent]), [cotangent])[1]

    output = cast(mx.array, opaque(*inputs))
    return _with_recipe(output, lambda after: function(*mx.depends(list(inputs), [after])))


def _with_recipe(output: mx.array, recipe: Recipe) -> mx.array:
    _recipes[id(output)] = recipe
    weakref.finalize(output, _recipes.pop, id(output))
    return output
