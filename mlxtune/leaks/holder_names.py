"""Say how a way through Python's objects reads in a program, such as `Tracker.snapshots[3]`."""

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
    """`text` goes on from the parent's name. With a `place`, it starts a name of its own.

    There is no text for an object that a program never names, such as an instance's `__dict__`.
    """

    text: str
    place: str | None = None


class Names:
    """Remembers each parent's keys, so the objects must outlive it."""

    def __init__(self) -> None:
        self._keys: dict[int, dict[int, str]] = {}

    def of(self, way: Sequence[Any]) -> Name:
        """The last step of a way that begins with a `Scope`."""
        *_, parent, child = way
        if type(parent) is CellType and len(way) > 4 and type(function := way[-4]) is FunctionType:
            number = [*map(id, function.__closure__ or ())].index(id(parent))
            variable = function.__code__.co_freevars[number]
            return Name(variable, f" in the closure of {function.__name__}()")
        if type(parent) is GeneratorType:
            return Name("a variable", f" of the generator {parent.__name__}()")
        if type(parent) is dict and len(way) > 2 and not self.of(way[:-1]).text:
            parent = way[-3]
        if id(parent) not in self._keys:
            self._keys[id(parent)] = _keys(parent)
        key = self._keys[id(parent)].get(id(child), "")
        owner = parent if issubclass(type(parent), type) else type(parent)
        if type(parent) is heap.Scope:
            return Name(parent.prefix + key, parent.place)
        if key.startswith(".") and not _is_generic(owner):
            return Name(owner.__name__ + key, "")
        return Name(key)


def _is_generic(owner: type) -> bool:
    """Whether a type's name tells less than the way to its instance, as `SimpleNamespace` does."""
    package = str(owner.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or issubclass(owner, nn.Module)


def _keys(parent: Any) -> dict[int, str]:
    """By the identity of each child."""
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
        keys |= {id(x): f"[{place}]" for x, place in zip(heap.newest(parent), places, strict=False)}
    return keys


def _attributes(value: Any) -> dict[str, Any]:
    """Those that are stored, so that no property runs."""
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
