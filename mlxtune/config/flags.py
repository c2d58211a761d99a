"""A command-line flag for every setting."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mlxtune.config import other_trainers
from mlxtune.config.schema import Config
from mlxtune.config.yaml_file import LISTS_OF_NAMES, parse_yaml

_LISTS = ("sample_prompts", "rewards", "reward_weights", "tools", *LISTS_OF_NAMES)
_NESTED = (
    "chat_template_kwargs",
    "hf_dataset",
    "image_processor_kwargs",
    "lora_parameters",
    "lr_schedule",
    "optimizer_config",
)


def add_flags(
    parser: argparse.ArgumentParser,
    shown: Collection[str] | None,
    common: Sequence[str],
    shows_defaults: bool,
) -> None:
    """Add `--config`, a flag for each setting, and hidden flags with other trainers' names.

    All of them work, but the help can be limited to the settings and `[groups]` that are `shown`.
    The `common` settings come first, in a group of their own.
    """
    first_group = parser.add_argument_group("what most runs need") if common else parser
    first_group.add_argument(
        "-c", "--config", metavar="FILE", help="A YAML file; flags win over it."
    )
    for name in common:
        first_group.add_argument(flag_of(name), **_options(name, shows_defaults))
    for title, fields in groups().items():
        group = parser.add_argument_group(title)
        for name in fields:
            if flag_of(name) in parser._option_string_actions:
                continue  # It is a common one, or the command means another thing by it.
            options = _options(name, shows_defaults)
            if shown is not None and f"[{title}]" not in shown and name not in shown:
                options["help"] = argparse.SUPPRESS
            group.add_argument(flag_of(name), **options)
    # Users of mlx-lm write --adapter for --adapter-path.
    for name in sorted(other_trainers.NAMES - {"adapter"}):
        parser.add_argument(
            flag_of(name),
            nargs="?",
            const="true",
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


def _options(name: str, shows_default: bool) -> dict[str, Any]:
    """Return the options of `add_argument` for a setting."""
    field = Config.model_fields[name]
    meaning = str(field.description)
    if field.default and shows_default:
        meaning += f" Default: {default_text(field)}."
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": meaning.replace("`", "")}
    if field.annotation in (bool, bool | None):
        options["action"] = argparse.BooleanOptionalAction
    elif choices(field.annotation):
        options["metavar"] = "|".join(choices(field.annotation))
    else:
        options["metavar"] = "YAML" if name in _NESTED else "VALUE"
    return options


def flags_starting_with(start: str, flags: Collection[str]) -> list[str]:
    """Return the flags that an abbreviation may stand for. Other trainers' must be in full."""
    if start in flags:
        return [start]
    theirs = {flag_of(name) for name in other_trainers.NAMES}
    return [flag for flag in flags if flag.startswith(start) and flag not in theirs]


def read_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given as flags."""
    return {
        name: _read_value(name, value)
        for name, value in vars(arguments).items()
        if name in Config.model_fields or name in other_trainers.NAMES
    }


def as_typed(arguments: argparse.Namespace, without: Collection[str]) -> list[str]:
    """Return the words that would give the same settings again, `without` some of them."""
    words = []
    for name in read_flags(arguments):
        value = getattr(arguments, name)
        if name in without:
            continue
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        elif value.startswith("-"):
            words.append(f"{flag_of(name)}={value}")
        else:
            words += [flag_of(name), value]
    return words


def _read_value(name: str, value: Any) -> Any:
    """Parse a flag's text if it is YAML. Other texts are converted when they are validated."""
    field = Config.model_fields.get(name)
    if value == "null" and field and field.default is None:
        return None
    is_yaml = name in _NESTED or name in other_trainers.REFUSED
    may_be_list = field is None or name in _LISTS
    if is_yaml or (may_be_list and value.startswith("[")):
        value, _ = parse_yaml(value, flag_of(name), name)
    elif name == "prompt_feature" and ", " not in value:  # With a space, it is part of a name.
        value = value.split(",") if "," in value else value
    return value


def groups() -> dict[str, dict[str, FieldInfo]]:
    """Return the settings by the title of their group, in the order in which they are defined."""
    return {
        group.__name__.removesuffix("Settings").lower(): group.model_fields
        for group in reversed(Config.__bases__)
        if issubclass(group, BaseModel)
    }


def default_text(field: FieldInfo) -> str:
    """Return a setting's default as it would be written in a config."""
    default = field.default
    if isinstance(default, BaseModel):
        pairs = [f"{key}: {value}" for key, value in default if value is not None]
        return "{" + ", ".join(pairs) + "}"
    return str(default).lower() if isinstance(default, bool) else str(default)


def choices(annotation: Any) -> tuple[str, ...]:
    """Return the values that a `Literal` allows, also an optional one. Other types have none."""
    if type(None) in get_args(annotation):
        annotation = get_args(annotation)[0]
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
