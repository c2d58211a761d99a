"""A command-line flag for every setting."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mlxtune.config.schema import Config
from mlxtune.config.yaml_file import parse_yaml

_NESTED = (
    "chat_template_kwargs",
    "hf_dataset",
    "lora_parameters",
    "lr_schedule",
    "optimizer_config",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", metavar="FILE", help="A YAML file; flags win over it.")
    for title, fields in groups().items():
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            options: dict[str, Any] = {"metavar": "YAML" if name in _NESTED else "VALUE"}
            if field.annotation in (bool, bool | None):
                options = {"action": argparse.BooleanOptionalAction}
            elif values := choices(field.annotation):
                options = {"metavar": "|".join(values)}
            default = f" Default: {default_text(field)}." if field.default else ""
            meaning = f"{field.description}{default}".replace("`", "")
            group.add_argument(_flag(name), default=argparse.SUPPRESS, help=meaning, **options)


def read_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    return {
        name: parse_yaml(value, _flag(name))[0] if name in _NESTED else value
        for name, value in vars(arguments).items()
        if name in Config.model_fields
    }


def groups() -> dict[str, dict[str, FieldInfo]]:
    grouped: dict[str, dict[str, FieldInfo]] = {}
    for name, field in Config.model_fields.items():
        assert isinstance(field.json_schema_extra, dict)
        grouped.setdefault(str(field.json_schema_extra["group"]), {})[name] = field
    return grouped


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
