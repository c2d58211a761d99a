"""Named arrays: the engine keeps parameters, state and gradients in flat dictionaries."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

Arrays = dict[str, mx.array]

_WIDENED_AT_ONCE_BYTES = 16 * 2**20


def trainable(module: nn.Module) -> Arrays:
    """Return a module's trainable parameters by their paths."""
    return dict(tree_flatten(module.trainable_parameters()))


def nested(arrays: Arrays, like: dict[str, Any]) -> dict[str, Any]:
    """Put `arrays` into the shape of a module's parameter tree."""
    return tree_map_with_path(lambda path, _: arrays[path], like)


class Parameters:
    """Where a model keeps what trains. Walking its tree for that takes milliseconds each time."""

    def __init__(self, model: nn.Module) -> None:
        def key(node: Any, part: str) -> Any:
            return int(part) if isinstance(node, list) else part

        self._places: dict[str, tuple[Any, Any]] = {}
        for name in trainable(model):
            *path, leaf = name.split(".")
            owner = model
            for part in path:
                owner = owner[key(owner, part)]
            self._places[name] = owner, key(owner, leaf)

    def __len__(self) -> int:
        return len(self._places)

    def where(self, test: Callable[[str], bool]) -> Self:
        """Select the parameters whose names pass the `test`."""
        chosen = copy.copy(self)
        chosen._places = {name: place for name, place in self._places.items() if test(name)}
        return chosen

    def get(self) -> Arrays:
        return {name: owner[key] for name, (owner, key) in self._places.items()}

    def put(self, values: Arrays) -> None:
        for name, value in values.items():
            owner, key = self._places[name]
            owner[key] = value

    def as_applied(self, values: Arrays, x: mx.array) -> Arrays:
        """Cast those `values` that their layers cast anyway, before they apply them to `x`.

        Their gradients then come in the narrower type, in which they were computed.
        """
        applied = dict(values)
        for name, value in values.items():
            owner, _ = self._places[name]
            if cast_for := getattr(type(owner), "cast_for", None):
                applied[name] = cast_for(x, value)
        return applied

    @contextmanager
    def restored(self) -> Iterator[Arrays]:
        """Yield the values, and put them back: a tracer left in a module would keep its graph."""
        values = self.get()
        try:
            yield values
        finally:
            self.put(values)


def add(total: Arrays, more: Arrays) -> Arrays:
    """Sum by name, in float32."""
    summed = dict(total)
    for name, value in more.items():
        value = value.astype(mx.float32)
        summed[name] = summed[name] + value if name in summed else value
    return summed


def widen(grads: Arrays) -> None:
    """Turn all of `grads` into float32, with no more than a group of them in both types at once."""
    narrow = {name: grad for name, grad in grads.items() if grad.dtype != mx.float32}
    for names in in_groups(narrow, _WIDENED_AT_ONCE_BYTES):
        mx.synchronize()  # Until then, the last launch holds what it has read.
        grads |= {name: narrow.pop(name).astype(mx.float32) for name in names}
        mx.eval([grads[name] for name in names])


def in_groups(arrays: Arrays, group_bytes: int) -> list[list[str]]:
    """Divide the sorted names into groups of about `group_bytes`, which bounds temporaries."""
    groups: list[list[str]] = []
    size = group_bytes
    for name in sorted(arrays):
        if size >= group_bytes:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += arrays[name].nbytes
    return groups


def with_cotangents(values: list[mx.array], cotangents: list[mx.array]) -> mx.array:
    """Make a scalar to differentiate, whose gradient for `values` is `cotangents` uncopied."""

    @mx.custom_function
    def stand_in(*_: mx.array) -> mx.array:
        return mx.array(0.0)

    @stand_in.vjp
    def _(*_: Any) -> list[mx.array]:
        return given

    given = [mx.stop_gradient(cotangent) for cotangent in cotangents]
    return cast(mx.array, stand_in(*values))


def noting_cotangent(x: mx.array, seen: list[mx.array]) -> mx.array:
    """Return `x` itself. If the backward pass comes by, its cotangent is added to `seen`."""

    @mx.custom_function
    def same(x: mx.array) -> mx.array:
        return x

    @same.vjp
    def _(_: Any, cotangent: mx.array, __: Any) -> mx.array:
        seen.append(cotangent)
        return cotangent

    return cast(mx.array, same(x))


def pull_back(
    function: Callable[..., Arrays], primals: list[Arrays], cotangents: Arrays
) -> list[Arrays]:
    """Run `mx.vjp` on named arrays. Outputs without a cotangent are never computed."""

    def regroup(flat: list[mx.array]) -> list[Arrays]:
        values = iter(flat)
        return [{name: next(values) for name in group} for group in primals]

    def flat_function(*flat: mx.array) -> list[mx.array]:
        outputs = function(*regroup(list(flat)))
        return [outputs[name] for name in cotangents]

    flat_primals = [value for group in primals for value in group.values()]
    return regroup(mx.vjp(flat_function, flat_primals, list(cotangents.values()))[1])
