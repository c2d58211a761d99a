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
LISTS_OF_NAMES = ("classes", "prompt_feature", "unused_columns")
"""In these settings' lists, `no` and `007` are the texts that they look like."""

Lines = dict[tuple[str, ...], int]
"""The number of each key's line, by the key's path."""


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number and `2026-01-31` as text, as people mean them."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in rules if not tag.endswith(":timestamp")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    """Quotes a text that `_Loader` would take for a number."""


_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def read_yaml(path: Path) -> tuple[Any, Lines]:
    """Return a config file's content, and the line of each key."""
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


def parse_yaml(content: bytes | str, name: str, key: str = "") -> tuple[Any, Lines]:
    """Return the value of a YAML text, and the line of each key. Errors start with `name`.

    `key` is the setting, if the text is the value of one.
    """
    try:
        _check_depth(content, name)
        root = yaml.compose(content, _Loader)
        if root is None:
            return None, {}
        lines = _key_lines(root, name)
        _keep_names_as_written(root, key)
        return _Loader("").construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, name)) from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: {first_line(error)}. Save the file as UTF-8 text.") from None
    except ValueError as error:
        raise InputError(f"{name}: {first_line(error)}. Correct that value.") from None


def yaml_value(value: Any) -> str:
    """Write a value on one line, in a form that every YAML reader takes for the same value."""
    has_escapes = "\\" in repr(value)  # Only double quotes keep such a text on one line.
    as_list = yaml.dump(
        [value],
        Dumper=_Dumper,
        sort_keys=False,
        default_flow_style=True,
        default_style='"' if has_escapes else None,
        allow_unicode=True,
        width=math.inf,
    )
    return as_list.strip().removeprefix("[").removesuffix("]")


def yaml_line(key: str, value: Any) -> str:
    return f"{key}: {yaml_value(value)}"


def _explain(error: yaml.MarkedYAMLError, name: str) -> str:
    problem = error.problem or ""
    mark = error.problem_mark
    start = error.context_mark
    where = f"{name}:{mark.line + 1}" if mark else name
    if start and mark and start.line != mark.line:
        problem += f", {error.context} from line {start.line + 1}"
    if "'\\t'" in problem:
        return f"{where}: YAML does not allow a tab here. Use spaces."
    return f"{where}: {problem}. Check the indentation, the quotes and the space after each colon."


def _check_depth(content: bytes | str, name: str) -> None:
    depth = 0
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise InputError(f"{name}: settings may be nested {MAX_DEPTH} deep at most.")


def _keep_names_as_written(node: yaml.Node, key: str) -> None:
    """Mark the entries of the `LISTS_OF_NAMES` as texts."""
    if isinstance(node, yaml.MappingNode):
        for inner_key, value in node.value:
            _keep_names_as_written(value, inner_key.value.replace("-", "_"))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if isinstance(item, yaml.ScalarNode) and key in LISTS_OF_NAMES:
                item.tag = "tag:yaml.org,2002:str"
            _keep_names_as_written(item, "")


def _key_lines(root: yaml.Node, name: str) -> Lines:
    """Find the line of each key. Refuse repeated keys, and aliases that expand too far."""
    lines: Lines = {}
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    for path, node in pending:  # The list grows as the nodes' children are found.
        if len(pending) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(
                f"{name}: a config may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep, at"
                " most. Remove aliases that repeat themselves."
            )
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                pending.append(((*path, str(index)), item))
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
