"""What a user's class of environments offers: `reset`, and tools, `get_reward` or `step`."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlxtune.agents.tools import schemas_of
from mlxtune.errors import InputError, TerminatedError
from mlxtune.user_code.files import describe_error, name_of
from mlxtune.user_code.threads import TimeLimitError, divert_printing
from mlxtune.user_code.worker import Worker

Factory = Callable[[], Any]


class EnvironmentClass:
    """Learns from one object of a factory what all of them offer.

    `schemas` describe the run's other `tools`, and then the methods in `tool_names`.
    """

    def __init__(
        self, factory: Factory, tools: Sequence[Callable[..., Any]], timeout: float
    ) -> None:
        self.factory = factory
        divert_printing()
        example = self.run(factory, Worker(timeout))
        self.name = type(example).__name__
        # They are looked for in the class, since a look at the object would run its properties.
        methods = [name for name, _ in inspect.getmembers(type(example), inspect.isfunction)]
        if "reset" not in methods:
            raise InputError(
                f"The environment {self.name} has no method reset. Add def reset(self, **row)."
            )
        self.resets_side_by_side = inspect.iscoroutinefunction(example.reset)
        self.has_step = "step" in methods and not _is_tool(example.step)
        self.has_get_reward = "get_reward" in methods
        self.gives_reward = self.has_step or self.has_get_reward
        self.tool_names = [
            name
            for name in methods
            if not (self.has_step or name.startswith("_") or name in ("reset", "get_reward"))
        ]
        self.schemas = schemas_of([*tools, *(getattr(example, name) for name in self.tool_names)])

    def run(self, function: Callable[[], Any], worker: Worker, origin: str | None = None) -> Any:
        """Call the factory, or a method that is no tool. A failure is not the model's fault."""
        try:
            return worker.call(function)
        except TimeLimitError:
            raise InputError(
                f"{_described(function)} did not finish in {worker.timeout:g} seconds"
                f"{f' on {origin}' if origin else ''}. Correct it, or raise tool_timeout."
            ) from None
        except (KeyboardInterrupt, TerminatedError):
            raise
        except BaseException as error:
            what = describe_error(error, Path(_file_of(function)))
            raise InputError(
                f"{_described(function)} failed{f' on {origin}' if origin else ''}: {what}."
                " Correct the environment."
            ) from error


def _is_tool(step: Callable[..., Any]) -> bool:
    """Tell whether `step` is a tool of that name, as TRL allows: one that returns a text."""
    return inspect.signature(step).return_annotation in (str, "str")


def _described(function: Any) -> str:
    """Return a function's name as `FILE.py:CLASS.METHOD`."""
    within = getattr(function, "func", function)
    name = getattr(within, "__qualname__", name_of(function)).rpartition("<locals>.")[2]
    file = _file_of(function)
    return f"{file}:{name}" if file else name


def _file_of(function: Any) -> str:
    try:
        return inspect.getfile(inspect.unwrap(getattr(function, "func", function)))
    except (TypeError, OSError):
        return ""
