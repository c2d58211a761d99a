"""Take over calls for a while. Each of these undoes itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import mlx.nn as nn


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of `owner`, and put the old value back afterwards."""
    original = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def intercept(modules: Sequence[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send calls of these modules to `handler(module, *args, **kwargs)`.

    Each instance briefly gets a subclass of its own class, so attributes, `isinstance` and
    parameter names hold, and no class that other models use is touched.
    """
    classes: list[type] = [type(module) for module in modules]
    try:
        for module, cls in zip(modules, classes, strict=True):
            module.__dict__["_handler"] = handler
            object.__setattr__(module, "__class__", _intercepting(cls))
        yield
    finally:
        for module, cls in zip(modules, classes, strict=True):
            object.__setattr__(module, "__class__", cls)
            module.__dict__.pop("_handler", None)


def original(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an intercepted module as if it were not intercepted."""
    return module.__class__.__base__.__call__(module, *args, **kwargs)


@cache
def _intercepting(cls: type) -> type:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        return module.__dict__["_handler"](module, *args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call})
