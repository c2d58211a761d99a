"""YAML with the line of every key, and limits that are checked before anything is built."""

import math
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from mlxtune.errors import InputError, first_line

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000  # With aliases expanded.

Lines = dict[tuple[str, ...], int]


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number and `2026-01-31` as text, as people mean them."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in rules if not tag.endswith(":timestamp")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    """Quotes a text that `_Loader` would take for a number."""


_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def read_yaml(path: Path) -> tuple[Any, Lines]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path of the config.") from None
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{path}: a config may be {MAX_BYTES // 1024} KiB at most, and this file is larger."
            " Did you mean to pass it as --data?"
        )
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, name: str) -> tuple[Any, Lines]:
    try:
        _check_depth(content, name)
        root = yaml.compose(content, _Loader)
        lines = _key_lines(root, name) if root else {}
        return yaml.load(content, _Loader), lines
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, name)) from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: {first_line(error)}. Save the file as UTF-8 text.") from None
    except ValueError as error:
        raise InputError(f"{name}: {first_line(error)}. Correct that value.") from None


def yaml_value(value: Any) -> str:
    """On one line, in a form that every YAML reader takes for the same value."""
    style: dict[str, Any] = {"default_flow_style": True, "allow_unicode": True, "width": math.inf}
    style["default_style"] = '"' if "\\" in repr(value) else None
    return yaml.dump([value], Dumper=_Dumper, sort_keys=False, **style).strip()[1:-1]


def yaml_line(key: str, value: Any) -> str:
    return f"{key}: {yaml_value(value)}"


def _explain(error: yaml.MarkedYAMLError, name: str) -> str:
    problem, mark, start = error.problem or "", error.problem_mark, error.context_mark
    where = f"{name}:{mark.line + 1}" if mark else name
    if start and mark and start.line != mark.line:
        problem += f", {error.context} from line {start.line + 1}"
    if "'\\t'" in problem:
        return f"{where}: YAML does not allow a tab here. Use spaces."
    return f"{where}: {problem}. Check the indentation, the quotes and the space after each colon."


def _check_depth(content: bytes | str, name: str) -> None:
    depth = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{name}: settings may be nested {MAX_DEPTH} deep at most.")


def _key_lines(root: yaml.Node, name: str) -> Lines:
    lines: Lines = {}
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    for path, node in pending:
        if len(pending) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(
                f"{name}: a config may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep, at"
                " most. Remove aliases that repeat themselves."
            )
        if isinstance(node, yaml.SequenceNode):
            pending.extend(((*path, str(i)), item) for i, item in enumerate(node.value))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"{name}:{line}: a key should be a plain name.")
                place = (*path, key.value)
                if place in lines:
                    raise InputError(
                        f"{name}:{line}: {key.value} is already set on line {lines[place]}."
                        " Keep one of the two."
                    )
                lines[place] = line
                pending.append((place, value))
    return lines
