"""A stored run's tools and environment run only if the user names them again.

Anyone may have written a run's settings, so they cannot give permission to run code. Throughout,
`given` is what the user has set, `config` is that completed from the run, and `passed` names the
arguments in which a program has passed functions.
"""

import shlex
from collections.abc import Collection
from typing import Any

from mlxtune import errors, notices
from mlxtune.config.flags import flag_of
from mlxtune.config.schema import Config
from mlxtune.errors import InputError

_ARGUMENTS = {"tools": "tools", "environment": "environment_factory"}
"""Each setting that names code, and the argument that takes its place in Python."""
_LIMITS = ("max_turns", "tool_timeout")


def passed_among(**arguments: Any) -> list[str]:
    """Return the names of those arguments in which a program has passed something."""
    return [name for name, value in arguments.items() if value]


def episode_flags(config: Config) -> list[str] | None:
    """Return the flags that name a run's tools and environment, or None if a program passed any."""
    if set(_ARGUMENTS.values()) & set(config.run_record.passed_from_python):
        return None
    flags = []
    for setting in _ARGUMENTS:
        if getattr(config, setting):
            flags += [flag_of(setting), _written(config, setting)]
    return flags


def refuse_unnamed_code(config: Config, given: Config, passed: Collection[str]) -> None:
    """Raise if the run would go without the tools or the environment that it trained with."""
    if unnamed := _unnamed(config, given, passed):
        switches = " and ".join(_turning_off(setting) for setting in unnamed)
        raise InputError(f"{_how_to_name(config, unnamed)} To go without, pass {switches}.")


def note_unnamed_code(config: Config, given: Config) -> None:
    """Warn if the run goes without the tools or the environment that it trained with."""
    if unnamed := _unnamed(config, given, passed=()):
        notices.warn(
            "code-not-named", f"{_how_to_name(config, unnamed)} Until then, the model only talks."
        )


def note_single_answers(config: Config) -> None:
    """Warn that a run with tools or an environment is used where no episode is played."""
    if config.has_turns:
        notices.warn(
            "episodes-not-played",
            "The run has tools or an environment, which are not used here: the model answers each"
            " prompt once. mlxtune eval and mlxtune chat play whole episodes.",
        )


def with_only_named_code(config: Config, given: Config, passed: Collection[str]) -> Config:
    """Take out the code that only the stored run names, and record what a program has passed."""
    changes: dict[str, Any] = {
        setting: None
        for setting in _ARGUMENTS
        if getattr(config, setting) and setting not in given.model_fields_set
    }
    if set(passed) != set(config.run_record.passed_from_python):
        record = {"passed_from_python": tuple(sorted(passed))}
        changes["run_record"] = config.run_record.model_copy(update=record)
    config = config.model_copy(update=changes)
    if config.has_turns:
        return config
    stored_limits = (set(_LIMITS) & config.model_fields_set) - given.model_fields_set
    return config.model_copy(
        update={name: Config.model_fields[name].default for name in stored_limits}
    )


def _unnamed(config: Config, given: Config, passed: Collection[str]) -> list[str]:
    """Return the settings whose code the run had, and of which the user has said nothing."""
    return [
        setting
        for setting, argument in _ARGUMENTS.items()
        if getattr(config, setting) or argument in config.run_record.passed_from_python
        if setting not in given.model_fields_set and argument not in passed
    ]


def _how_to_name(config: Config, settings: list[str]) -> str:
    had = " and ".join("tools" if each == "tools" else "an environment" for each in settings)
    names = [_naming(config, setting) for setting in settings]
    joined = " ".join(names) if errors.on_command_line else " and ".join(names)
    return (
        f"{config.adapter_path} was trained with {had}, and code runs only if you name it. If you"
        f" trust it, pass {joined}."
    )


def _naming(config: Config, setting: str) -> str:
    """Return what names a setting's code, on the command line or in Python."""
    if errors.on_command_line:
        placeholder = "FILE.py:FUNCTION" if setting == "tools" else "FILE.py:CLASS"
        return shlex.join([flag_of(setting), _written(config, setting) or placeholder])
    if written := _written(config, setting):
        return f"the setting {setting} as {written!r}"
    return f"the same {_ARGUMENTS[setting]}"


def _turning_off(setting: str) -> str:
    if errors.on_command_line:
        return f"{flag_of(setting)} null"
    return f"the setting {setting} as {[] if setting == 'tools' else None}"


def _written(config: Config, setting: str) -> str:
    return ",".join(config.tools or ()) if setting == "tools" else config.environment or ""
