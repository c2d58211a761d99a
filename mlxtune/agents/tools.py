"""A user's functions as tools: their schemas, and what the model is told of a call."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from mlxtune.agents.results import NotTextError, ResultWriter
from mlxtune.errors import InputError, first_line
from mlxtune.user_code.files import name_of
from mlxtune.user_code.threads import TimeLimitError
from mlxtune.user_code.worker import Worker

# What sqlite3 and `signal` say. No call could ever succeed, whatever the model writes.
_BOUND_TO_A_THREAD = {
    "can only be used in that same thread": (
        "Open the database inside the tool or in the environment's reset, or pass"
        " check_same_thread=False to sqlite3.connect."
    ),
    "signal only works in main thread": "Leave out the signal: tool_timeout limits each call.",
}


@dataclass(frozen=True)
class Outcome:
    """What the model is told of a call. An error has the form that TRL gives it."""

    text: str
    has_failed: bool = False
    has_timed_out: bool = False

    @classmethod
    def failure(cls, reason: str, has_timed_out: bool = False) -> "Outcome":
        return cls(str({"error": reason}), has_failed=True, has_timed_out=has_timed_out)


def schemas_of(functions: Sequence[Callable[..., Any]]) -> list[dict[str, Any]]:
    """Describe functions for a chat template, from their type hints and docstrings."""
    schemas = [_schema_of(function) for function in functions]
    names = [schema["function"]["name"] for schema in schemas]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two tools are named {name}. Rename one, or leave it out.")
    return schemas


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    name = name_of(function)
    if not inspect.isroutine(inspect.unwrap(function)):
        raise InputError(f"The tool {name} is not a function. Define one with def that calls it.")
    try:
        return get_json_schema(function)
    except Exception as error:  # It has two errors of its own, and evaluates the type hints.
        fix = (
            "Give each argument a type hint, and write a docstring that describes each under Args:."
        )
        if inspect.ismethod(function):
            fix += " A method whose name starts with _ is not a tool."
        raise InputError(
            f"The tool {name} cannot be described to the model: {first_line(error)}. {fix}"
        ) from None


def call_tool(
    function: Callable[..., Any], arguments: dict[str, Any], worker: Worker, writer: ResultWriter
) -> Outcome:
    """Call a tool. It gets a copy of the arguments, since they stay in the conversation."""
    name = function.__name__
    try:
        result = worker.call(partial(function, **deepcopy(arguments)))
        # The result's `__str__` is the user's code too.
        return Outcome(worker.call(partial(writer.text_of, result, f"The tool {name}")))
    except NotTextError:
        raise
    except TimeLimitError:
        reason = f"Tool {name} did not finish in {worker.timeout:g} seconds."
        return Outcome.failure(reason, has_timed_out=True)
    except BaseException as error:  # Ctrl-C and SIGTERM reach only the main thread, not this one.
        reason = _text_of(error)
        error.__traceback__ = None  # Its frames would keep the episode and its thread alive.
    if not worker.has_lost_its_thread and (problem := thread_problem(name, reason)):
        raise InputError(problem)
    return Outcome.failure(writer.text_of(reason, f"The tool {name}"))


def thread_problem(name: str, text: str) -> str | None:
    """Say what to change if a tool's text shows that it has failed for its thread alone."""
    for symptom, fix in _BOUND_TO_A_THREAD.items():
        if symptom in text:
            return (
                f"The tool {name} works only in the main thread, but tools run side by side in"
                f" threads of their own. {fix}"
            )
    return None


def _text_of(error: BaseException) -> str:
    try:
        return str(error) if isinstance(error, Exception) else repr(error)
    except Exception:
        return type(error).__name__
