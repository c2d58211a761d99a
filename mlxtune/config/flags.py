"""A command-line flag for every setting."""

import argparse
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mlxtune.config import other_trainers
from mlxtune.config.schema import Config
from mlxtune.config.yaml_file import parse_yaml

_LISTS = ("sample_prompts", "rewards", "reward_weights", "unused_columns")
_NESTED = (
    "chat_template_kwargs",
    "hf_dataset",
    "image_processor_kwargs",
    "lora_parameters",
    "lr_schedule",
    "optimizer_config",
)


def add_flags(
    parser: argparse.ArgumentParser, shown: Collection[str] | None = None, defaults: bool = True
) -> None:
    """All of them work, but the help can be limited to the settings and `[groups]` `shown`."""
    parser.add_argument("-c", "--config", metavar="FILE", help="A YAML file; flags win over it.")
    for title, fields in groups().items():
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if _flag(name) in parser._option_string_actions:  # The command means another thing.
                continue
            options: dict[str, Any] = {"metavar": "YAML" if name in _NESTED else "VALUE"}
            if field.annotation in (bool, bool | None):
                options = {"action": argparse.BooleanOptionalAction}
            elif values := choices(field.annotation):
                options = {"metavar": "|".join(values)}
            default = f" Default: {default_text(field)}." if field.default and defaults else ""
            meaning = f"{field.description}{default}".replace("`", "")
            if shown is not None and f"[{title}]" not in shown and name not in shown:
                meaning = argparse.SUPPRESS
            group.add_argument(_flag(name), default=argparse.SUPPRESS, help=meaning, **options)
    for name in sorted(other_trainers.NAMES):
        hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if name != "adapter":  # Users of mlx-lm write that for --adapter-path.
            parser.add_argument(_flag(name), nargs="?", const="true", **hidden)


def meant_by(start: str, flags: Collection[str]) -> list[str]:
    """Return the flags that an abbreviation may stand for. Other trainers' must be in full."""
    if start in flags:
        return [start]
    theirs = {_flag(name) for name in other_trainers.NAMES}
    return [flag for flag in flags if flag.startswith(start) and flag not in theirs]


def read_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given as flags, and the run that `eval` or `chat` is given."""
    given = vars(arguments)
    flags = {
        name: _value(name, value)
        for name, value in given.items()
        if name in Config.model_fields or name in other_trainers.NAMES
    }
    if run := given.get("run") or given.get("runs", [None])[0]:  # Its objective judges the flags.
        flags |= {"adapter_path": run, "train": False, "test": True}
    return flags


def _value(name: str, value: Any) -> Any:
    field = Config.model_fields.get(name)
    if value == "null" and field and field.default is None:
        return None
    may_be_list = not field or name in _LISTS
    is_yaml = name in (*_NESTED, *other_trainers.REFUSED) or (may_be_list and value.startswith("["))
    return parse_yaml(value, _flag(name))[0] if is_yaml else value


def groups() -> dict[str, dict[str, FieldInfo]]:
    """The settings by the title of their group, in the order in which they are defined."""
    classes = reversed(Config.__bases__)
    return {c.__name__.removesuffix("Settings").lower(): c.model_fields for c in classes}  # type: ignore[attr-defined]


def default_text(field: FieldInfo) -> str:
    default = field.default
    if isinstance(default, BaseModel):
        pairs = (f"{key}: {value}" for key, value in default if value is not None)
        return "{" + ", ".join(pairs) + "}"
    return str(default).lower() if isinstance(default, bool) else str(default)


def choices(kind: Any) -> tuple[str, ...]:
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    return get_args(kind) if get_origin(kind) is Literal else ()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
