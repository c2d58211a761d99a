"""Find the tool calls in an answer: between the tags of mlx-lm's parsers, or as plain JSON.

The tags in the text choose the parser, and not the model, since a run may use another template.
"""

import ast
import json
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from mlx_lm import tool_parsers
from mlx_lm.tool_parsers import glm47, mistral, qwen3_coder

Tools = list[Any] | None
"""The schemas of the functions on offer. They give arguments a type where a format has none."""

_JSON_START = re.compile(r'(?:\[\s*+)?\{\s*+"')
_JSON_CALL_START = re.compile(r'"name"\s*+:\s*+"[\w.-]++"\s*+,\s*+"(?:arguments|parameters)"\s*+:')
_NAME = re.compile(r"\s*+[\w.-]++\s*+(?:<arg_key>|$)")
_CALL_ID = re.compile(r'(?:\[CALL_ID\]|\}, ?"id": ?")([A-Za-z0-9]{9})\b')  # Mistral's two forms.
_MOST_TRIES = 256
# On broken markup, the time of mlx-lm's patterns grows with the square or the cube of the length.
_LONGEST_MARKUP = 32_000
_MOST_REPEATS = 128
_REPEATED_MARKUP = re.compile(r"call:|arg_key>|<\|open\|>|<atem:|<param|<invoke|<function")


@dataclass(frozen=True)
class Call:
    """A function's name, and its arguments as JSON values."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def of(cls, written: Any) -> "Call | None":
        """Read a call from a JSON object. Its arguments may be JSON in a string."""
        if not isinstance(written, dict) or not isinstance(written.get("name"), str):
            return None
        name = written["name"]
        arguments = written.get("arguments", written.get("parameters"))
        try:
            # Python's literals include sets and bytes, which are refused on the way through JSON.
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            arguments = json.loads(text.strip() or "null")
        except (ValueError, TypeError, RecursionError):
            return None
        if arguments is None:
            return cls(name, {})
        return cls(name, arguments) if isinstance(arguments, dict) else None


@dataclass(frozen=True)
class _Format:
    """How a family of models marks its calls.

    Calls stand between `start` and `end`. Without an `end`, they last to the end of the text.
    """

    start: str
    end: str
    parse: Callable[[str, Tools], Any]


def split_calls(text: str, tools: Tools = None) -> tuple[str, list[Call]]:
    """Return the text without its calls, and the calls. One that is malformed stays in the text.

    So does one in JSON without tags, unless there are `tools`: it may be the answer itself.
    """
    rest, calls = _split_tagged(text, tools)
    if not calls:
        rest, calls = _split_json(text, tools)
        if not tools:
            return text, calls
    if not calls:
        return text, []
    return rest.strip(), calls


def has_broken_call(text: str, tools: Tools = None) -> bool:
    """Tell whether the text that `split_calls` has left over has the start of a call.

    JSON without tags counts only if there are `tools`.
    """
    has_tag = any(form.start in text for form in _formats())
    return has_tag or bool(tools and _JSON_CALL_START.search(text))


def call_ids(text: str) -> list[str]:
    """Return the ids that a model has given to its calls, as Mistral's do."""
    return _CALL_ID.findall(text)


@cache
def _formats() -> list[_Format]:
    """Return the formats of all of mlx-lm's parsers and Olmo's, one for each opening tag."""
    by_start = {}
    for found in pkgutil.iter_modules(tool_parsers.__path__):
        module = import_module(f"{tool_parsers.__name__}.{found.name}")
        start = module.tool_call_start
        by_start[start] = _Format(start, module.tool_call_end, module.parse_tool_call)
    for name in ("tool_call", "seed:tool_call"):
        by_start[f"<{name}>"] = _Format(f"<{name}>", f"</{name}>", _parse_shared_tag)
    by_start["[TOOL_CALLS]"] = _Format("[TOOL_CALLS]", "", _parse_mistral)
    by_start["<function_calls>"] = _Format("<function_calls>", "</function_calls>", _parse_olmo)
    return list(by_start.values())


def _parse_mistral(body: str, tools: Tools) -> Any:
    """Read `name[CALL_ID]id[ARGS]{...}` too, in which mlx-lm takes the id for the name."""
    return mistral.parse_tool_call(re.sub(r"\[CALL_ID\]\w*", "", body), tools)


def _parse_olmo(body: str, tools: Tools) -> list[dict[str, Any]]:
    """Read one call in Python's syntax from each line. Nothing is run: arguments are literals."""
    calls = []
    for line in ast.parse(body.strip()).body:
        call = line.value if isinstance(line, ast.Expr) else None
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError("not a call with named arguments")
        arguments = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
        calls.append({"name": ast.unparse(call.func), "arguments": arguments})
    return calls


def _literal(node: ast.expr) -> Any:
    """Return a value that is written as in Python, or as in JSON."""
    return ast.literal_eval(_JsonWords().visit(node))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))  # true, false and null


def _parse_shared_tag(body: str, tools: Tools) -> Any:
    """Read what is in `<tool_call>`, a tag that three formats share."""
    if body.lstrip().startswith("<function="):
        return qwen3_coder.parse_tool_call(body.strip(), tools)
    if _NAME.match(body):  # GLM's parser would make a call of any text at all.
        return glm47.parse_tool_call(body, tools)
    return json.loads(body)


def _split_tagged(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """Return the text without the calls that stand between tags, and those calls."""
    present = [form for form in _formats() if form.start in text]
    if not present:
        return text, []
    form = min(present, key=lambda each: text.index(each.start))
    rest, *sections = text.split(form.start, _MOST_TRIES)
    calls = []
    for section in sections:
        if form.end:
            body, end, after = section.partition(form.end)
            found = _parsed(form, body, tools) if end else []
        else:
            found, after = _parsed(form, section, tools), ""
        if found:
            calls += found
            rest += after
        else:
            rest += form.start + section
    return rest, calls


def _parsed(form: _Format, body: str, tools: Tools) -> list[Call]:
    """Return the calls between one pair of tags, or none if any of them is malformed."""
    try:
        written = json.loads(body)
    except (ValueError, RecursionError):
        if len(body) > _LONGEST_MARKUP or len(_REPEATED_MARKUP.findall(body)) > _MOST_REPEATS:
            return []
        try:
            with warnings.catch_warnings(action="ignore"):  # Of odd escapes in Python's literals.
                written = form.parse(body, tools)
        except Exception:  # Each parser fails in its own way.
            return []
    if not isinstance(written, list):
        written = [written]
    calls = []
    for each in written:
        call = Call.of(each)
        if call is None:
            return []
        calls.append(call)
    return calls


def _split_json(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """Return the text without the calls that are plain JSON, and those calls."""
    rest = ""
    kept_from = 0
    calls = []
    for start, end, value in _json_values(text):
        if found := _calls_within(value, tools):
            calls += found
            rest += text[kept_from:start]
            kept_from = end
    return rest + text[kept_from:], calls


def _json_values(text: str) -> Iterator[tuple[int, int, Any]]:
    """Yield the start, the end and the value of each object or list of objects in a text."""
    at = 0
    for _ in range(_MOST_TRIES):
        found = _JSON_START.search(text, at)
        if not found:
            return
        try:
            value, at = json.JSONDecoder().raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            at = max(error.pos, found.end())
        except (ValueError, RecursionError):
            return
        else:
            yield found.start(), at, value


def _calls_within(value: Any, tools: Tools) -> list[Call]:
    """Return the calls in a JSON value, whatever lists and objects are around them."""
    calls = []
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            call = Call.of(value) if _is_meant_as_call(value, tools) else None
            if call:
                calls.append(call)
            else:
                waiting += reversed(value.values())
    return calls


def _is_meant_as_call(value: dict[str, Any], tools: Tools) -> bool:
    """Tell a call from a function's schema, and from any other object that has a name."""
    if "arguments" in value or ("parameters" in value and "description" not in value):
        return True
    functions = (tool.get("function") for tool in tools or [])
    names = [function.get("name") for function in functions if isinstance(function, dict)]
    return value.keys() == {"name"} and value["name"] in names
