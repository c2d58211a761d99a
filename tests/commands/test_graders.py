"""The built-in metrics."""

import pytest

from mlxtune.data.cases import Case
from mlxtune.graders.builtin import BUILT_IN

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'


@pytest.mark.parametrize(
    ("name", "answer", "expected", "verdict"),
    [
        ("exact", "<think>\n\n</think>\n\nParis\n", " Paris", True),
        ("exact", "paris", "Paris", False),
        ("contains", "It is PARIS.", "Paris", True),
        ("contains", "<think>Paris?</think>Rome", "Paris", False),
        ("contains", "anything", "", None),
        ("number", "2 and 3 make $1,234.50.", "#### 1234.5", True),
        ("number", "5-3", "3", True),
        ("number", "It is -3", "3", False),
        ("number", "3, or rather 4", "3", False),
        ("number", "3", "three", None),
        ("json", ' {"a": [1]}\n', None, True),
        ("json", '{"a": NaN}', None, False),
        ("json", "[" * 100_000, None, False),
        ("json", "{} and more", None, False),
        (
            "tool_call",
            '<tool_call>{"arguments":{"b":2,"a":1},"name":"add"}</tool_call>',
            CALL,
            True,
        ),
        (
            "tool_call",
            '[{"function": {"name": "add", "parameters": {"a": 1, "b": 2}}}]',
            CALL,
            True,
        ),
        ("tool_call", '{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": 2}"}', CALL, True),
        ("tool_call", CALL.replace("2", "3"), CALL, False),
        ("tool_call", CALL * 2, CALL, False),
        ("tool_call", CALL, "No call.", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_verdicts(name, answer, expected, verdict):
    assert BUILT_IN[name](answer, Case("a:1", "", [], expected)) is verdict


def test_a_call_that_is_not_written_as_json_has_to_match_to_the_letter():
    case = Case("a:1", "", [], "add(a=1)", [{"name": "add", "arguments": {"a": 1}}])
    assert [BUILT_IN["tool_call"](text, case) for text in ("add(a=1)", "add(a=2)")] == [True, False]
