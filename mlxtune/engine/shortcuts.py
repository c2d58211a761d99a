"""An array that a model's code can use as any other, and that tells the engine something more."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

_CHANGES_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul"


class WithShortcut(mx.array):
    """An ordinary lazy array, whose `shortcut` is a leaner way to it or to a result made from it.

    A change in place drops the shortcut, which would start from the old values.
    """

    def __init__(self, value: mx.array, shortcut: Callable[..., mx.array]) -> None:
        super().__init__(value)
        super().__setitem__(..., value)  # In place of the copy that the constructor makes.
        self.shortcut: Callable[..., mx.array] | None = shortcut


def _dropping_the_shortcut(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: WithShortcut, *args: Any) -> Any:
        self.shortcut = None
        return change(self, *args)

    return method


for _change in _CHANGES_IN_PLACE.split():
    _name = f"__{_change}__"
    setattr(WithShortcut, _name, _dropping_the_shortcut(getattr(mx.array, _name)))
