"""Name what holds a growing number of MLX's arrays, by comparing two censuses of them."""

import io
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.leaks import heap
from mlxtune.leaks.holder_names import Name, Names
from mlxtune.text import count, size

_MOST_NAMED = 3
_LONGEST_WAY = 200  # Objects further down a chain count towards the one at this depth.
_GRAPH_STACK_BYTES = 2**29  # MLX follows a graph by recursion. Only what it uses takes memory.


@dataclass
class Holder:
    """An object, with all the arrays to which it is the shortest way.

    `operations` counts those of their graphs that have not been evaluated.
    """

    path: str = ""
    place: str = ""
    kind: type = object
    is_container: bool = False
    arrays: float = 0
    bytes: float = 0
    operations: float = 0
    parts: dict[str, "Holder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path + self.place

    def __str__(self) -> str:
        graph = f"a graph of {count(round(self.operations), 'operation')} that is never evaluated"
        if self.kind is mx.array:
            return f"{self.name}, {graph if self.operations else f'an array of {size(self.bytes)}'}"
        held = f"{count(round(self.arrays), 'array')} ({size(self.bytes)})"
        return f"{self.name}, a {self.kind.__name__} of {held}" + f" with {graph}" * bool(
            self.operations
        )


@dataclass(frozen=True)
class _Gain:
    """How much more a holder has than before: in `bytes`, and in a `number` of things."""

    holder: Holder
    bytes: float
    number: float

    @property
    def amount(self) -> float:
        return self.bytes + self.number


@dataclass(frozen=True)
class Census:
    """Names and figures only, so that it keeps nothing alive. `compiled` names users' functions."""

    root: Holder
    compiled: list[str]
    is_whole: bool

    @classmethod
    def take(cls, ignored: Iterable[object] = ()) -> "Census":
        found = heap.walk(ignored)
        graphs = _operations([found.objects[index] for index in found.leaves])
        tree, compiled = _Tree(found), list[str]()
        deadline = time.monotonic() + heap.LONGEST_SECONDS
        for index in found.leaves:
            if time.monotonic() > deadline:
                return cls(tree.root, compiled, False)
            if type(found.objects[index]) is not heap.COMPILED:
                tree.add(index, graphs.get(id(found.objects[index]), 0))
            elif tree.is_users(index):
                compiled.append(tree.holders(index)[-1][1].name)
        return cls(tree.root, compiled, found.is_whole and len(graphs) == len(found.leaves))

    def culprit(self, before: "Census | None", grown_bytes: float) -> str | None:
        """What accounts for the growth since `before`, or else holds that much outside a model."""
        gains = list(_gains(self.root, before.root if before else None))
        # Far more than has grown is no gain: the shortest way to those arrays has changed.
        gains = [gain for gain in gains if gain.bytes <= 8 * grown_bytes]
        gains.sort(key=lambda gain: -gain.amount)
        if enough := [gain for gain in gains if gain.amount >= grown_bytes / 2]:
            return str(
                min(enough, key=lambda g: (g.number <= 0, abs(g.amount - grown_bytes))).holder
            )
        if some := [gain for gain in gains if gain.number > 0][:_MOST_NAMED]:
            is_little = sum(gain.bytes for gain in gains) < grown_bytes / 2
            are_slices = is_little and not any(gain.holder.operations for gain in some)
            names = "; and ".join(str(gain.holder) for gain in some)
            return names + ", which are probably slices that pin larger arrays" * are_slices
        return None


def _gains(now: Holder, before: Holder | None) -> Iterator[_Gain]:
    """Those of the innermost holders that account for what this one has gained."""
    then = before or Holder()
    more_arrays = now.arrays - then.arrays
    gain = _Gain(now, now.bytes - then.bytes, more_arrays + now.operations - then.operations)
    is_new_model = not before and issubclass(now.kind, nn.Module | optim.Optimizer)
    if is_new_model or (now.is_container and gain.amount <= 0):
        return

    def is_an_item(key: str, part: Holder) -> bool:
        """Whether it is one of the many things that a container collects."""
        if part.kind is mx.array:
            return more_arrays > 0
        return key not in then.parts and part.arrays < 0.9 * now.arrays

    parts = [item for item in now.parts.items() if not (now.is_container and is_an_item(*item))]
    inner = [found for key, part in parts for found in _gains(part, then.parts.get(key))]
    if now.kind is mx.array:
        yield from [gain] * (gain.amount > 0)
    elif len(parts) < len(now.parts) and sum(each.amount for each in inner) < gain.amount / 2:
        yield gain
    else:
        yield from inner


class _Tree:
    """Makes `Holder`s of the objects in a `Heap` that lead to arrays."""

    def __init__(self, found: heap.Heap) -> None:
        self.root = Holder()
        self._objects, self._parents = found.objects, found.parents
        self._holders: dict[int, Holder] = {}
        self._names = Names()

    def add(self, index: int, operations: int) -> None:
        times = 1.0
        counted = None
        for value, holder in reversed(self.holders(index)):
            times *= max(1, heap.length(value) / heap.MOST_ITEMS)
            if holder is counted:
                continue
            counted = holder
            holder.arrays += times
            holder.bytes += times * self._objects[index].nbytes
            holder.operations += times * operations

    def is_users(self, index: int) -> bool:
        """Whether it is no part of an object of MLX's or ours, and no library's own."""
        scope, *between, _ = (value for value, _ in self.holders(index))
        files = [value.__code__.co_filename for value in between if type(value) is FunctionType]
        is_inside = any(str(type(value).__module__).startswith("mlx") for value in between)
        return not is_inside and (scope.is_users or not all(map(heap.is_library, files)))

    def holders(self, index: int) -> list[tuple[Any, Holder]]:
        """From the scope down to this object."""
        indices = [index]
        while self._parents[indices[-1]] >= 0:
            indices.append(self._parents[indices[-1]])
        indices = indices[::-1][:_LONGEST_WAY]
        way, parent = [self._objects[each] for each in indices], self.root
        for depth, each in enumerate(indices, 1):
            if each not in self._holders:
                self._holders[each] = self._part(parent, way[:depth])
            parent = self._holders[each]
        return [(value, self._holders[each]) for value, each in zip(way, indices, strict=True)]

    def _part(self, parent: Holder, way: list[Any]) -> Holder:
        step = self._names.of(way) if len(way) > 1 else Name(way[0].prefix, way[0].place)
        kind = mx.array if issubclass(type(way[-1]), mx.array) else type(way[-1])
        if not step.text and step.place is None and kind is not mx.array:
            return parent  # Python makes an instance's `__dict__` only when it is asked for.
        has_fields = step.text == ".__closure__" or issubclass(kind, nn.Module)
        is_container = issubclass(kind, heap.CONTAINERS) and not has_fields
        name = (
            (parent.path + step.text, parent.place)
            if step.place is None
            else (step.text, step.place)
        )
        return parent.parts.setdefault(
            step.text + (step.place or ""), Holder(*name, kind, is_container)
        )


def _operations(values: list[Any]) -> dict[int, int]:
    """How many operations of each array's graph wait to be evaluated, as far as time allows."""
    found: dict[int, int] = {}
    deadline = time.monotonic() + heap.LONGEST_SECONDS

    def measure() -> None:
        with suppress(MemoryError):
            for value in takewhile(lambda _: time.monotonic() < deadline, values):
                drawing = io.StringIO()
                if type(value) is not heap.COMPILED:
                    mx.export_to_dot(drawing, value)
                found[id(value)] = drawing.getvalue().count("shape=rectangle")

    previous = threading.stack_size(_GRAPH_STACK_BYTES)
    try:
        with suppress(RuntimeError):  # The system may refuse such a thread.
            (thread := threading.Thread(target=measure)).start()
            thread.join()
    finally:
        threading.stack_size(previous)
    return found
