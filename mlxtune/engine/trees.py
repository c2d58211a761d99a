"""Named arrays: the engine keeps parameters, state and gradients in flat dictionaries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path, tree_unflatten

Arrays = dict[str, mx.array]


def trainable(module: nn.Module) -> Arrays:
    return dict(tree_flatten(module.trainable_parameters()))


def nested(arrays: Arrays, like: dict[str, Any]) -> dict[str, Any]:
    """`arrays` in the shape of a module's parameter tree."""
    return tree_map_with_path(lambda path, _: arrays[path], like)


def assign(module: nn.Module, parameters: Arrays) -> None:
    if parameters:
        module.update(tree_unflatten(list(parameters.items())))


@contextmanager
def restoring(module: nn.Module, parameters: Arrays) -> Iterator[None]:
    """Put `parameters` back afterwards: a tracer left in a module would keep its graph."""
    try:
        yield
    finally:
        assign(module, parameters)


def add(total: Arrays, more: Arrays) -> Arrays:
    """Sum by name, in float32."""
    summed = dict(total)
    for name, value in more.items():
        value = value.astype(mx.float32)
        summed[name] = summed[name] + value if name in summed else value
    return summed


def pull_back(
    function: Callable[..., Arrays], primals: list[Arrays], cotangents: Arrays
) -> list[Arrays]:
    """`mx.vjp` for named arrays. Outputs without a cotangent are never computed."""

    def regroup(flat: list[mx.array]) -> list[Arrays]:
        values = iter(flat)
        return [{name: next(values) for name in group} for group in primals]

    def flat_function(*flat: mx.array) -> list[mx.array]:
        outputs = function(*regroup(list(flat)))
        return [outputs[name] for name in cotangents]

    flat_primals = [value for group in primals for value in group.values()]
    return regroup(mx.vjp(flat_function, flat_primals, list(cotangents.values()))[1])
