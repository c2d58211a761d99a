"""The graders that come with mlxtune. Each gives None for a row that it cannot judge."""

import json
from collections.abc import Callable
from typing import Any

from mlxtune.data.cases import Case
from mlxtune.data.gold_answers import gold_answers
from mlxtune.generation.replies import Reply, parse_reply
from mlxtune.generation.tool_calls import Call
from mlxtune.graders.numbers import final_number
from mlxtune.graders.phrases import has_phrase
from mlxtune.graders.token_f1 import token_f1


def _expected(case: Case) -> Reply:
    return parse_reply(case.expected or "", case.tools)


def _exact(reply: Reply, case: Case) -> bool | None:
    expected = _expected(case)
    if case.expected is None or expected.is_thinking:
        return None
    right = [each.strip() for each in case.accepted or [expected.answer]]
    return not reply.is_thinking and reply.answer.strip() in right


def _contains(reply: Reply, case: Case) -> bool | None:
    right = [each.strip() for each in case.accepted or [_expected(case).answer] if each.strip()]
    return any(has_phrase(reply.answer, each) for each in right) if right else None


def _f1(reply: Reply, case: Case) -> float | None:
    """Score the answer against the best of the row's `answers`, or else against its only one."""
    right = gold_answers(case.columns) or [_expected(case).answer]
    if not any(map(str.strip, right)):
        return None
    if reply.is_thinking:
        return 0.0
    return max(token_f1(reply.answer, each) for each in right)


def _number(reply: Reply, case: Case) -> bool | None:
    expected = final_number(_expected(case).answer)
    if expected is None:
        return None
    given = final_number(reply.answer)
    return given is not None and given.equals(expected)


def _json(reply: Reply, _: Case) -> bool:
    try:
        json.loads(reply.answer.strip(), parse_constant=int)  # This refuses NaN, as JSON does.
    except (ValueError, RecursionError):
        return False
    return True


def _tool_call(reply: Reply, case: Case) -> bool | None:
    """Compare calls. Those in a format that no parser knows have to match to the letter."""
    # Both count, since a format without types reads the row's 1 back as "1".
    in_fields = [call for call in map(Call.of, case.calls) if call]
    in_text = list(_expected(case).calls)
    if not case.calls and not in_text:
        return None
    made = [vars(call) for call in reply.calls]
    for expected in (in_fields, in_text):
        if expected and _is_same_json(made, [vars(call) for call in expected]):
            return True
    return bool(_exact(reply, case))


def _is_same_json(a: Any, b: Any) -> bool:
    """Compare as `==` does, except that true is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_same_json(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same_json, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and a == b


BUILT_IN: dict[str, Callable[[Reply, Case], float | None]] = {
    "exact": _exact,
    "contains": _contains,
    "f1": _f1,
    "number": _number,
    "json": _json,
    "tool_call": _tool_call,
}
