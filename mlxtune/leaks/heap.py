"""Walk Python's objects from the stack and the modules, and find the path to every array.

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
_OUR_FOLDER = f"{Path(__file__).parent.parent}/"
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    _OUR_FOLDER,
    "<frozen",
)


def is_library(file: str) -> bool:
    """Tell whether a source file is one of Python's, of an installed package's or of ours."""
    return file.startswith(_LIBRARIES)


@dataclass(eq=False)
class Scope:
    """The variables of a module or of a running function.

    In a message, a variable's name stands between `prefix` and `place`.
    """

    prefix: str
    place: str
    variables: dict[str, Any]
    is_users: bool
    is_our_function: bool = False


@dataclass
class Heap:
    """A tree of `objects`, in which each has the shortest path from a `Scope`.

    `parents` has the index of each one's parent, or -1. `leaves` are the indices of the arrays and
    the compiled functions. The heap `is_whole` unless the walk ran out of time or room before it
    came to the libraries' own modules.
    """

    objects: list[Any] = field(default_factory=list)
    parents: "array[int]" = field(default_factory=lambda: array("i"))
    leaves: list[int] = field(default_factory=list)
    is_whole: bool = True


def walk(ignored: Iterable[object]) -> Heap:
    """Find the objects that the program can reach, apart from the `ignored` ones.

    The user's modules and the running functions go first, so that they give the names. Our own
    functions follow one at a time, from the outermost. So a run's arrays have the same paths
    wherever in the run the walk starts, and are not taken for new ones.
    """
    heap = Heap()
    deadline = time.monotonic() + LONGEST_SECONDS
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    scopes = [_globals(module) for module in modules]
    seen = {*map(id, ignored), *map(id, modules), *(id(scope.variables) for scope in scopes)}
    functions = list(_locals(seen))
    program = [scope for scope in scopes if scope.is_users]
    program.extend(scope for scope in functions if not scope.is_our_function)
    ours = [[scope] for scope in functions if scope.is_our_function]
    for roots in (program, *ours):
        if not _add_reachable(heap, roots, seen, deadline):
            heap.is_whole = False
            return heap
    _add_reachable(heap, [scope for scope in scopes if not scope.is_users], seen, deadline)
    return heap


def _add_reachable(heap: Heap, roots: list[Scope], seen: set[int], deadline: float) -> bool:
    """Add what `roots` lead to, breadth first. Return False if time or room runs out."""
    objects = heap.objects
    waiting = deque(range(len(objects), len(objects) + len(roots)))
    objects.extend(roots)
    heap.parents.extend([-1] * len(roots))
    while waiting:
        if len(objects) > MOST_OBJECTS or time.monotonic() > deadline:
            return False
        parent = waiting.popleft()
        for child in _children(objects[parent]):
            kind = type(child)
            if kind in _PLAIN or id(child) in seen:
                continue
            seen.add(id(child))
            index = len(objects)
            objects.append(child)
            heap.parents.append(parent)
            if kind is COMPILED or issubclass(kind, mx.array):
                heap.leaves.append(index)
            # An instance may have a `__dict__` or not, which must not lengthen its paths.
            if kind is dict:
                waiting.appendleft(index)
            else:
                waiting.append(index)
    return True


def length(value: object) -> int:
    """Return a container's length by the built-in type's own method, and 0 for anything else."""
    base: Any = next((kind for kind in CONTAINERS if issubclass(type(value), kind)), None)
    return base.__len__(value) if base else 0


def newest(container: Any, view: Callable[[Any], Any] = dict.values) -> list[Any]:
    """List a container's last items, newest first. A dictionary's come from this `view` of it."""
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
        return Scope("the global ", "", variables, is_users=True)
    return Scope(f"{name}.", "", variables, is_users=isinstance(file, str) and not is_library(file))


def _locals(seen: set[int]) -> Iterator[Scope]:
    """Yield the variables of every running function in every thread."""
    for frame in chain.from_iterable(map(_callers, sys._current_frames().values())):
        variables = frame.f_locals
        if id(variables) in seen:  # Those of a module, which has its scope already.
            continue
        code = frame.f_code
        yield Scope(
            prefix="",
            place=f" in {code.co_name}()",
            variables=dict(variables),
            is_users=not is_library(code.co_filename),
            is_our_function=code.co_filename.startswith(_OUR_FOLDER),
        )
        if type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED:
            variables.clear()  # Before Python 3.13 this is a copy, which would keep all alive.


def _callers(top: FrameType) -> list[FrameType]:
    """List a thread's frames from the outermost down to where the watching of memory begins."""
    stack = [frame for frame, _ in traceback.walk_stack(top)][::-1]
    here = Path(__file__).parent
    return list(takewhile(lambda frame: Path(frame.f_code.co_filename).parent != here, stack))
