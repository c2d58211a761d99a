"""Walk Python's objects from the stack and the modules, and find every way that leads to an array.

No code of the objects runs, and nothing is evaluated.
"""

import gc
import inspect
import sys
import sysconfig
import time
import traceback
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

MOST_OBJECTS = 600_000  # The walk holds about 80 bytes for each.
LONGEST_SECONDS = 5
MOST_ITEMS = 2000  # Of a longer container only the newest are visited, and stand for all.

COMPILED = type(mx.compile(lambda: None))
CONTAINERS = (list, tuple, deque, dict)
_PLAIN = {str, bytes, int, float, bool, type(None), CodeType, FrameType}
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parent.parent}/",
    "<frozen",
)


def is_library(file: str) -> bool:
    """Whether a source file is one of Python's, of an installed package's or of ours."""
    return file.startswith(_LIBRARIES)


@dataclass(eq=False)
class Scope:
    """The variables of a module or of a running function. Each is named between these two texts."""

    prefix: str
    place: str
    variables: dict[str, Any]
    is_users: bool


@dataclass
class Heap:
    """A tree of `objects`, in which each has the shortest way from a `Scope`.

    `parents` has the index of each one's parent, or -1. `leaves` are the indices of the arrays and
    the compiled functions. The walk may reach its bounds in the libraries' own modules. Up to there
    the heap `is_whole`, unless it has reached them sooner.
    """

    objects: list[Any] = field(default_factory=list)
    parents: "array[int]" = field(default_factory=lambda: array("i"))
    leaves: list[int] = field(default_factory=list)
    is_whole: bool = True


def walk(ignored: Iterable[object]) -> Heap:
    """It starts from the user's modules and the running functions, so that they give the names."""
    heap, deadline = Heap(), time.monotonic() + LONGEST_SECONDS
    modules = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
    scopes = [_globals(module) for module in modules]
    seen = {*map(id, ignored), *map(id, modules), *(id(scope.variables) for scope in scopes)}
    users = [*(scope for scope in scopes if scope.is_users), *_locals(seen)]
    objects, parents = heap.objects, heap.parents
    for roots in (users, [scope for scope in scopes if not scope.is_users]):
        waiting = deque(range(len(objects), len(objects) + len(roots)))
        objects += roots
        parents.extend([-1] * len(roots))
        while waiting:
            if len(objects) > MOST_OBJECTS or time.monotonic() > deadline:
                heap.is_whole = roots is not users
                return heap
            for child in _children(objects[index := waiting.popleft()]):
                if (kind := type(child)) not in _PLAIN and id(child) not in seen:
                    seen.add(id(child))
                    if kind is COMPILED or issubclass(kind, mx.array):
                        heap.leaves.append(len(objects))
                    # An instance may have a `__dict__` or not, which must not lengthen its ways.
                    (waiting.appendleft if kind is dict else waiting.append)(len(objects))
                    objects.append(child)
                    parents.append(index)
    return heap


def length(value: object) -> int:
    """That of a container, by the built-in type's own method. It is 0 for anything else."""
    base: Any = next((kind for kind in CONTAINERS if issubclass(type(value), kind)), None)
    return base.__len__(value) if base else 0


def newest(container: Any, view: Callable[[Any], Any] = dict.values) -> list[Any]:
    """The last items first. Those of a dictionary are from this `view` of it."""
    items = view(container) if issubclass(type(container), dict) else container
    return list(islice(reversed(items), MOST_ITEMS))


def _children(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind is Scope:
        return list(value.variables.values())
    if kind is np.ndarray:
        return [value.base]  # It may be a view of one of MLX's arrays.
    if issubclass(kind, CONTAINERS) and length(value) > MOST_ITEMS:
        return newest(value)
    return gc.get_referents(value)


def _globals(module: ModuleType) -> Scope:
    variables = object.__getattribute__(module, "__dict__")
    name, file = variables.get("__name__"), variables.get("__file__")
    if name == "__main__":
        return Scope("the global ", "", variables, True)
    return Scope(f"{name}.", "", variables, isinstance(file, str) and not is_library(file))


def _locals(seen: set[int]) -> Iterator[Scope]:
    """Of every running function in every thread."""
    for frame in chain.from_iterable(map(_callers, sys._current_frames().values())):
        if id(live := frame.f_locals) not in seen:
            code = frame.f_code
            yield Scope("", f" in {code.co_name}()", dict(live), not is_library(code.co_filename))
            if type(live) is dict and code.co_flags & inspect.CO_OPTIMIZED:
                live.clear()  # Before Python 3.13 this is a copy, which would keep all alive.


def _callers(top: FrameType) -> list[FrameType]:
    """The outermost first, and down to where the watching of memory begins."""
    stack = [frame for frame, _ in traceback.walk_stack(top)][::-1]
    here = Path(__file__).parent
    return list(takewhile(lambda frame: Path(frame.f_code.co_filename).parent != here, stack))
