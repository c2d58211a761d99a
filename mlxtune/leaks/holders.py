"""Name what holds a growing number of MLX's arrays, by comparing two censuses of them."""

import io
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.leaks import heap
from mlxtune.leaks.holder_names import Name, Names
from mlxtune.text import count, size

_MOST_NAMED = 3
_LONGEST_PATH = 200  # Objects further down a chain count towards the one at this depth.
_GRAPH_STACK_BYTES = 2**29  # MLX follows a graph by recursion. Only what it uses takes memory.


@dataclass
class Holder:
    """An object, with all the arrays whose shortest path goes through it.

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
            what = graph if self.operations else f"an array of {size(self.bytes)}"
        else:
            arrays = count(round(self.arrays), "array")
            what = f"a {self.kind.__name__} of {arrays} ({size(self.bytes)})"
            if self.operations:
                what += f" with {graph}"
        return f"{self.name}, {what}"


@dataclass(frozen=True)
class _Gain:
    """How much more a holder has than before: `bytes`, and a `number` of arrays and operations."""

    holder: Holder
    bytes: float
    number: float

    @property
    def amount(self) -> float:
        return self.bytes + self.number


@dataclass(frozen=True)
class Census:
    """Who holds MLX's arrays at one time, in names and figures that keep nothing alive.

    `compiled` names the user's compiled functions. It `is_whole` unless a search was cut short.
    """

    root: Holder
    compiled: list[str]
    is_whole: bool

    @classmethod
    def take(cls, ignored: Iterable[object] = ()) -> "Census":
        found = heap.walk(ignored)
        operations = _count_operations([found.objects[index] for index in found.leaves])
        tree = _Tree(found)
        compiled = list[str]()
        deadline = time.monotonic() + heap.LONGEST_SECONDS
        for index in found.leaves:
            if time.monotonic() > deadline:
                return cls(tree.root, compiled, is_whole=False)
            if type(found.objects[index]) is not heap.COMPILED:
                tree.add(index, operations.get(id(found.objects[index]), 0))
            elif tree.is_users(index):
                _, holder = tree.holders(index)[-1]
                compiled.append(holder.name)
        return cls(tree.root, compiled, found.is_whole and len(operations) == len(found.leaves))

    def culprit(self, before: "Census | None", grown_bytes: float) -> str | None:
        """Name what accounts for the growth since `before`.

        Without an earlier census, name what holds that much outside a model.
        """

        def misfit(gain: _Gain) -> tuple[bool, float]:
            """Prefer a holder that has more arrays, and then the gain nearest to the growth."""
            return gain.number <= 0, abs(gain.amount - grown_bytes)

        gains = list(_gains(self.root, before.root if before else None))
        # Far more than has grown is no gain: the shortest path to those arrays has changed.
        gains = [gain for gain in gains if gain.bytes <= 8 * grown_bytes]
        gains.sort(key=lambda gain: -gain.amount)
        large = [gain for gain in gains if gain.amount >= grown_bytes / 2]
        if large:
            return str(min(large, key=misfit).holder)

        collectors = [gain.holder for gain in gains if gain.number > 0][:_MOST_NAMED]
        if not collectors:
            return None
        names = "; and ".join(map(str, collectors))
        explains_little = sum(gain.bytes for gain in gains) < grown_bytes / 2
        if explains_little and not any(holder.operations for holder in collectors):
            names += ", which are probably slices that pin larger arrays"
        return names


def _gains(now: Holder, before: Holder | None) -> Iterator[_Gain]:
    """Yield the gains of the innermost holders that account for what this one has gained."""
    then = before or Holder()
    more_arrays = now.arrays - then.arrays
    gain = _Gain(now, now.bytes - then.bytes, more_arrays + now.operations - then.operations)
    is_new_model = not before and issubclass(now.kind, nn.Module | optim.Optimizer)
    if is_new_model or (now.is_container and gain.amount <= 0):
        return
    if now.kind is mx.array:
        if gain.amount > 0:
            yield gain
        return

    def is_an_item(key: str, part: Holder) -> bool:
        """Tell whether it is one of the many things that a container collects."""
        if part.kind is mx.array:
            return more_arrays > 0
        return key not in then.parts and part.arrays < 0.9 * now.arrays

    has_items = False
    inner: list[_Gain] = []
    for key, part in now.parts.items():
        if now.is_container and is_an_item(key, part):
            has_items = True
        else:
            inner.extend(_gains(part, then.parts.get(key)))
    if has_items and sum(each.amount for each in inner) < gain.amount / 2:
        yield gain
    else:
        yield from inner


class _Tree:
    """Makes `Holder`s of the objects in a `Heap` that lead to arrays."""

    def __init__(self, found: heap.Heap) -> None:
        self.root = Holder()
        self._objects = found.objects
        self._parents = found.parents
        self._holders: dict[int, Holder] = {}
        self._names = Names()

    def add(self, index: int, operations: int) -> None:
        """Count an array towards each holder on its path."""
        times = 1.0  # An item of a long container also stands for those that were not visited.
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
        """Tell whether an object is the user's, and not part of MLX, mlxtune or another library."""
        scope, *between, _ = (value for value, _ in self.holders(index))
        files = [value.__code__.co_filename for value in between if type(value) is FunctionType]
        is_inside = any(str(type(value).__module__).startswith("mlx") for value in between)
        return not is_inside and (scope.is_users or not all(map(heap.is_library, files)))

    def holders(self, index: int) -> list[tuple[Any, Holder]]:
        """List the objects from the scope down to this one, each with its holder."""
        indices = [index]
        while self._parents[indices[-1]] >= 0:
            indices.append(self._parents[indices[-1]])
        indices = indices[::-1][:_LONGEST_PATH]
        path = [self._objects[each] for each in indices]
        parent = self.root
        for depth, each in enumerate(indices, 1):
            if each not in self._holders:
                self._holders[each] = self._part(parent, path[:depth])
            parent = self._holders[each]
        return [(value, self._holders[each]) for value, each in zip(path, indices, strict=True)]

    def _part(self, parent: Holder, path: list[Any]) -> Holder:
        """Return the holder of a path's last object, as a part of `parent`."""
        step = self._names.of(path) if len(path) > 1 else Name(path[0].prefix, path[0].place)
        kind = mx.array if issubclass(type(path[-1]), mx.array) else type(path[-1])
        if not step.text and step.place is None and kind is not mx.array:
            return parent  # Python makes an instance's `__dict__` only when it is asked for.
        has_fields = step.text == ".__closure__" or issubclass(kind, nn.Module)
        is_container = issubclass(kind, heap.CONTAINERS) and not has_fields
        if step.place is None:
            holder = Holder(parent.path + step.text, parent.place, kind, is_container)
        else:
            holder = Holder(step.text, step.place, kind, is_container)
        return parent.parts.setdefault(step.text + (step.place or ""), holder)


def _count_operations(values: list[Any]) -> dict[int, int]:
    """Count the operations that wait in each array's graph, by identity and while time lasts."""
    found: dict[int, int] = {}
    deadline = time.monotonic() + heap.LONGEST_SECONDS

    def measure() -> None:
        with suppress(MemoryError):
            for value in values:
                if time.monotonic() >= deadline:
                    return
                drawing = io.StringIO()
                if type(value) is not heap.COMPILED:
                    mx.export_to_dot(drawing, value)
                found[id(value)] = drawing.getvalue().count("shape=rectangle")

    previous = threading.stack_size(_GRAPH_STACK_BYTES)
    try:
        with suppress(RuntimeError):  # The system may refuse such a thread.
            thread = threading.Thread(target=measure)
            thread.start()
            thread.join()
    finally:
        threading.stack_size(previous)
    return found
