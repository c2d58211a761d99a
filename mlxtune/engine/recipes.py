"""Arrays that a backward pass computes again, so that they need not wait for it in memory.

That suits whatever takes no matrix product, and is made of arrays that are kept anyway.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlxtune.engine.patches import swapped
from mlxtune.engine.shortcuts import WithShortcut

T = TypeVar("T")
Recipe = Callable[[mx.array], mx.array]
"""Computes an array again, but no sooner than the cotangent that it is given."""


class Recomputable(WithShortcut):
    """An array whose shortcut is its recipe. Its product with a like array has a recipe too."""

    def __init__(self, value: mx.array, recipe: Recipe) -> None:
        super().__init__(value, once(recipe))

    def __mul__(self, other: Any) -> mx.array:
        is_alike = isinstance(other, mx.array) and other.shape == self.shape
        if self.shortcut and is_alike and other.dtype == self.dtype:
            return _gated(self, self.shortcut, copy(other))
        return super().__mul__(other)


def recipe_of(x: mx.array) -> Recipe | None:
    """Return how to compute `x` again, if that is known."""
    return x.shortcut if isinstance(x, Recomputable) else None


def once(compute: Callable[[mx.array], T]) -> Callable[[mx.array], T]:
    """Share one result among all who ask. It waits for the cotangent of the first."""
    results: list[T] = []

    def shared(after: mx.array) -> T:
        if not results:
            results.append(compute(after))
        return results[0]

    return shared


@contextmanager
def recipes_for_norms() -> Iterator[None]:
    """Give a recipe to the output of each norm."""
    with ExitStack() as stack:
        for name in ("rms_norm", "layer_norm"):
            stack.enter_context(swapped(mx.fast, name, partial(_normed, getattr(mx.fast, name))))
        yield


def _normed(norm: Callable[..., mx.array], x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
    x = copy(x)  # A second handle: some blocks go on to change theirs in place.
    return Recomputable(
        norm(x, *args, **kwargs), lambda after: norm(mx.depends(x, after), *args, **kwargs)
    )


def _gated(gate: mx.array, recipe: Recipe, other: mx.array) -> mx.array:
    """Multiply two arrays, and keep only the `other` for the backward pass."""
    product = mx.custom_function(mx.multiply)

    @product.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> tuple[mx.array, mx.array]:
        return cotangent * other, cotangent * recipe(cotangent)

    return Recomputable(cast(mx.array, product(gate, other)), lambda after: recipe(after) * other)
