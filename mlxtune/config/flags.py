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

# An abbreviation that was one of these flags stays so, whatever flags come later. Add nothing.
_FIRST_RELEASED = """
    model trust_remote_code cpu_float32 fine_tune_type num_layers lora_parameters
    resume_adapter_file data hf_dataset valid_fraction max_seq_length train_on mask_prompt packing
    group_by_length streaming shuffle_buffer chat_template text_feature prompt_feature
    completion_feature chat_feature train objective beta iters epochs batch_size
    grad_accumulation_steps seed optimizer optimizer_config learning_rate lr_schedule max_grad_norm
    neftune_alpha early_stopping_patience rank_timeout memory_budget on_leak grad_checkpoint
    offload tile_tokens clear_cache_threshold wired_limit steps_per_eval val_batches test
    test_batches adapter_path resume overwrite save_total_limit save_every steps_per_report
    report_to project_name
"""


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
        if not _is_abbreviation(_flag(name)):
            parser.add_argument(_flag(name), nargs="?", const="true", **hidden)


def meant_by(start: str, flags: Collection[str]) -> list[str]:
    """The flags that an abbreviation may stand for. Later ones give way to those first released."""
    names = {f: f.removeprefix("--").removeprefix("no-").replace("-", "_") for f in flags}
    fits = [f for f in flags if f.startswith(start) and names[f] not in other_trainers.NAMES]
    later = {*Config.model_fields} - {*_FIRST_RELEASED.split()}
    return [start] if start in flags else [f for f in fits if names[f] not in later] or fits


def _is_abbreviation(flag: str) -> bool:
    return sum(_flag(name).startswith(flag) for name in _FIRST_RELEASED.split()) == 1


def read_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    return {
        name: _value(name, value)
        for name, value in vars(arguments).items()
        if name in Config.model_fields or name in other_trainers.NAMES
    }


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
