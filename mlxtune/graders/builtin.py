"""The graders that come with mlxtune. Each gives None for a row that it cannot judge."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from mlxtune.data.cases import Case
from mlxtune.data.encode import reasoning

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_OBJECT_START = re.compile(r'\{\s*"')


def _exact(answer: str, case: Case) -> bool | None:
    return None if case.expected is None else _final(answer) == _final(case.expected)


def _contains(answer: str, case: Case) -> bool | None:
    expected = _final(case.expected or "").casefold()
    return expected in _final(answer).casefold() if expected else None


def _number(answer: str, case: Case) -> bool | None:
    expected = _last_number(case.expected or "")
    return None if expected is None else _last_number(answer) == expected


def _json(answer: str, _: Case) -> bool:
    try:
        json.loads(_final(answer), parse_constant=int)  # This refuses NaN, as JSON does.
    except (ValueError, RecursionError):
        return False
    return True


def _tool_call(answer: str, case: Case) -> bool | None:
    """Calls that a template does not write as JSON have to match to the letter."""
    if not (expected := [*map(_plain, case.calls)] or [*_calls(case.expected or "")]):
        return None
    return [*_calls(answer)] == expected or _exact(answer, case)


BUILT_IN: dict[str, Callable[[str, Case], bool | None]] = {
    "exact": _exact,
    "contains": _contains,
    "number": _number,
    "json": _json,
    "tool_call": _tool_call,
}


def _final(text: str) -> str:
    """An answer without its reasoning, and without the white space around it."""
    return text.rpartition(reasoning.CLOSE)[2].strip()


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(_final(text))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _calls(text: str) -> Iterator[tuple[Any, Any]]:
    """The JSON objects in a text that name a function, whatever tags or lists are around them."""
    text, at = _final(text), 0
    while start := _OBJECT_START.search(text, at):
        at = start.end()
        with suppress(ValueError, RecursionError):
            found, end = json.JSONDecoder().raw_decode(text, start.start())
            if "name" in found:
                at = end
                yield _plain(found)


def _plain(call: dict[str, Any]) -> tuple[Any, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    return call["name"], arguments
