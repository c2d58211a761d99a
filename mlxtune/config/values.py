"""The kinds of value that settings have, with what each accepts."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FiniteFloat,
    TypeAdapter,
    WrapSerializer,
    WrapValidator,
)


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _expand_home(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if "\0" in text:
        raise ValueError("a path cannot hold a null character")
    return str(Path.home()) + text[1:] if text.startswith("~/") else text


def _all_or_some(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("it should be at least 1, or -1 for all")
    return value


def _at_least_a_megabyte(value: Any, read: Callable[[Any], int]) -> int:
    size = read(value)
    if size >= 10**6:
        return size
    has_unit = str(value).strip()[-1].isalpha()
    if has_unit:
        raise ValueError("it should be at least 1MB")
    raise ValueError("it should be a size with its unit, such as 12GB")


def _wired(value: Any) -> str | int:
    if value == "auto":
        return "auto"
    if value in ("off", False):  # YAML reads a bare `off` as false.
        return "off"
    try:
        return int(TypeAdapter(Budget).validate_python(value))
    except ValueError:
        raise ValueError("it should be auto, off, or a size of at least 1MB, such as 8GB") from None


def _auto_or_not(value: Any) -> str | bool:
    try:
        return "auto" if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("it should be auto, true or false") from None


def _bits(value: int) -> int:
    if value not in (2, 3, 4, 5, 6, 8):
        raise ValueError("it should be 2, 3, 4, 5, 6 or 8")
    return value


def _prompts(value: Any) -> int | list[Any]:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str):
        return int(value) if value.isdecimal() else [value]
    if isinstance(value, list | tuple) and all(isinstance(each, str | list) for each in value):
        return list(value)
    raise ValueError(
        "it should be a number, or a list in which each prompt is a text in quotes or a list of"
        " messages"
    )


def as_list(value: Any) -> Any:
    """Make a list of one value alone, or of a text with commas between several."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _one_or_several_columns(value: Any) -> str | tuple[str, ...]:
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not names or not all(type(name) in (str, int) for name in names):
        raise ValueError("it should be a column's name, or a list of names such as [subject, body]")
    if len({str(name).lower() for name in names}) < len(names):
        raise ValueError("it should name each column once")
    return str(names[0]) if len(names) == 1 else tuple(map(str, names))


def _classes(value: Any) -> tuple[str, ...]:
    """Read labels as the model writes them. `auto` is the empty tuple, until rows are read."""
    if isinstance(value, str) and value == "auto":
        return ()
    value = as_list(value.tolist() if hasattr(value, "tolist") else value)
    is_list = isinstance(value, list | tuple | range)
    if not is_list or not all(isinstance(each, str | int | float) for each in value):
        raise ValueError("it should be auto, or a list of labels such as [billing, login]")
    labels = tuple(str(each).lower() if isinstance(each, bool) else str(each) for each in value)
    if len(labels) < 2:
        raise ValueError("it should be auto, or a list of at least two labels")
    if len(set(labels)) < len(labels) or not all(label.strip() for label in labels):
        raise ValueError("it should have each label once, and none that is empty")
    return labels


def _joined_by_commas(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


Whole = Annotated[int, BeforeValidator(_not_a_truth_value)]
Number = Annotated[FiniteFloat, BeforeValidator(_not_a_truth_value)]
Count = Annotated[Whole, Field(ge=1)]
Batches = Annotated[Whole, AfterValidator(_all_or_some)]
Size = Annotated[ByteSize, BeforeValidator(_not_a_truth_value), Field(ge=0)]
Budget = Annotated[Size, WrapValidator(_at_least_a_megabyte)]
Wired = Annotated[Literal["auto", "off"] | int, BeforeValidator(_wired)]
AutoOrNot = Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_not)]
Bits = Annotated[Whole, AfterValidator(_bits)]
Prompts = Annotated[int | list[Any], BeforeValidator(_prompts)]
Location = Annotated[str, BeforeValidator(_expand_home)]
Columns = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Names = Annotated[str, BeforeValidator(_joined_by_commas)]
PromptColumns = Annotated[str | tuple[str, ...], BeforeValidator(_one_or_several_columns)]
Classes = Annotated[
    tuple[str, ...],
    BeforeValidator(_classes),
    WrapSerializer(lambda labels, write: write(labels) if labels else "auto"),
]
