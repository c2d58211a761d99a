"""Say how a path through Python's objects reads in a program, such as `Tracker.snapshots[3]`."""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from types import CellType, FunctionType, GeneratorType, MemberDescriptorType
from typing import Any, NamedTuple

import mlx.nn as nn

from mlxtune.leaks import heap

_LONGEST_KEY = 40


class Name(NamedTuple):
    """One step in the name of a holder.

    `text` goes on from the parent's name, or with a `place` starts a name of its own. There is no
    text for an object that a program never names, such as an instance's `__dict__`.
    """

    text: str
    place: str | None = None


class Names:
    """Names the steps of paths. It remembers objects by identity, so they must outlive it."""

    def __init__(self) -> None:
        self._keys: dict[int, dict[int, str]] = {}

    def of(self, path: Sequence[Any]) -> Name:
        """Name the last step of a path that begins with a `Scope`."""
        parent, child = path[-2], path[-1]
        if type(parent) is CellType and len(path) > 4 and type(path[-4]) is FunctionType:
            function = path[-4]  # Then come its `__closure__`, one of its cells, and the child.
            cells = [id(cell) for cell in function.__closure__ or ()]
            variable = function.__code__.co_freevars[cells.index(id(parent))]
            return Name(variable, f" in the closure of {function.__name__}()")
        if type(parent) is GeneratorType:
            return Name("a variable", f" of the generator {parent.__name__}()")
        if type(parent) is dict and len(path) > 2 and not self.of(path[:-1]).text:
            parent = path[-3]  # The dictionary is this object's `__dict__`.

        if id(parent) not in self._keys:
            self._keys[id(parent)] = _keys(parent)
        key = self._keys[id(parent)].get(id(child), "")
        if type(parent) is heap.Scope:
            return Name(parent.prefix + key, parent.place)
        owner = parent if issubclass(type(parent), type) else type(parent)
        is_attribute = key.startswith(".")
        if is_attribute and not _is_generic(owner):
            return Name(owner.__name__ + key, "")
        return Name(key)


def _is_generic(owner: type) -> bool:
    """Tell whether a type's name says less than the path to it, as `SimpleNamespace` does."""
    package = str(owner.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or issubclass(owner, nn.Module)


def _keys(parent: Any) -> dict[int, str]:
    """Map the identity of each child to the text that selects it, such as `.name` or `[3]`."""
    kind = type(parent)
    if kind is heap.Scope:
        return {id(value): str(key) for key, value in [*parent.variables.items()]}
    keys = {id(value): f".{name}" for name, value in _attributes(parent).items()}
    if issubclass(kind, nn.Module):
        keys |= {id(value): f".{name}" for name, value in dict.items(parent)}
    elif issubclass(kind, dict):
        keys |= {id(value): f"[{_shown(key)}]" for key, value in heap.newest(parent, dict.items)}
    elif issubclass(kind, list | tuple | deque):
        places = reversed(range(heap.length(parent)))
        items = zip(places, heap.newest(parent), strict=False)
        keys |= {id(value): f"[{place}]" for place, value in items}
    return keys


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's stored attributes, without running any property."""
    if issubclass(type(value), type):
        return dict(vars(value))
    found = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType and name != "__dict__":
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with suppress(AttributeError, TypeError):
        found |= object.__getattribute__(value, "__dict__")
    return found


def _shown(key: object) -> str:
    text = repr(key) if type(key) in (str, int, float) else "..."
    return text if len(text) <= _LONGEST_KEY else f"{text[:_LONGEST_KEY]}..."
