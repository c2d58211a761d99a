"""What an entry in the table of commands consists of, and how it turns arguments into a call.

`--help` has to answer at once. So pydantic is imported only for a command that takes settings, and
a command's own module, which may import MLX, only when the command runs.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlxtune.text import printable

if TYPE_CHECKING:
    from mlxtune.config import Config


class Flag:
    """A flag or a positional argument, written as for argparse's `add_argument`."""

    def __init__(self, *names: str, **options: Any) -> None:
        self.names = names
        self.options = options


@dataclass(frozen=True, kw_only=True)
class SettingFlags:
    """Gives a command `-c FILE` and a flag for every setting, and says which its help shows.

    `shown` names settings, and whole groups of them as `[group]`. None stands for all.
    The `common` ones open the help, in a group of their own.
    """

    shown: tuple[str, ...] | None = None
    common: tuple[str, ...] = ()
    shows_defaults: bool = True


@dataclass(frozen=True, kw_only=True)
class Command:
    """An entry in the table of commands.

    `module` is a module in `mlxtune.commands` with a function `run(arguments)`, which returns an
    exit code, or None for success. With `read_config`, the call is `run(arguments, config)`.
    `flag_groups` has further flags, by their heading in the help.
    """

    module: str
    summary: str
    usage: str
    aliases: Sequence[str] = ()
    flags: Sequence[Flag] = ()
    flag_groups: Mapping[str, Sequence[Flag]] = field(default_factory=dict)
    settings: SettingFlags | None = None
    read_config: Callable[[argparse.Namespace], "Config"] | None = None
    fails_if_output_is_lost: bool = True

    def run(self, arguments: argparse.Namespace) -> int:
        """Run the command, and return its exit code."""
        # The config comes first, so that a mistake in it is reported without waiting for MLX.
        config = self.read_config(arguments) if self.read_config else None
        module = import_module(f"mlxtune.commands.{self.module}")
        code = module.run(arguments) if config is None else module.run(arguments, config)
        return code or 0


def config_as_written(arguments: argparse.Namespace) -> "Config":
    """Return the settings of the config file and the flags, and no others."""
    from mlxtune.config.flags import read_flags
    from mlxtune.config.sources import load_config

    return load_config(arguments.config or {}, read_flags(arguments))


def config_for_training(arguments: argparse.Namespace) -> "Config":
    """Return the settings of a run that is to be trained or tested."""
    from mlxtune.config.sources import load_config

    return load_config(arguments.config or {}, _flags_accepting_the_named_model(arguments))


def config_for_inference(arguments: argparse.Namespace) -> "Config":
    """Return the settings that are given for using a run, or the first of several."""
    from mlxtune.config.sources import load_config_for_inference

    run = arguments.runs[0] if "runs" in arguments else arguments.run
    flags = _flags_accepting_the_named_model(arguments)
    return load_config_for_inference(run, arguments.config or {}, flags)


def _flags_accepting_the_named_model(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings among the flags, where `--model` implies `--allow-changed-base`."""
    from mlxtune.config.flags import read_flags

    flags = read_flags(arguments)
    if "model" in flags:
        flags.setdefault("allow_changed_base", True)
    return flags


def parse_arguments(argv: Sequence[str], commands: Mapping[str, Command]) -> argparse.Namespace:
    """Parse a command line. Only the chosen command's flags are built.

    In the result, `command` is the command's key in `commands`, also if an alias was typed.
    `abbreviations` gives the full name of each flag that was shortened.
    """
    parser = argparse.ArgumentParser(
        prog="mlxtune", description="LoRA fine-tuning on MLX that fits in memory and finishes."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="Show the versions in use.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    abbreviations: dict[str, str] = {}
    for name, command in commands.items():
        subparser = subparsers.add_parser(
            name,
            aliases=command.aliases,
            help=command.summary,
            description=command.summary,
            usage=f"%(prog)s {command.usage}",
            allow_abbrev=False,
            add_help=False,
        )
        subparser.set_defaults(command=name)
        if argv and argv[0] in (name, *command.aliases):
            subparser.prog = f"mlxtune {argv[0]}"
            _add_flags(subparser, command)
            argv, abbreviations = _expand_abbreviations(argv, subparser)
    arguments, unknown = parser.parse_known_args(argv)
    arguments.abbreviations = abbreviations
    if unknown:
        message = f"unrecognized arguments: {printable(' '.join(unknown))}"
        if "config" in arguments and unknown[0].endswith((".yaml", ".yml")):
            message += ". Put -c before a config."
        parser.error(message)
    return arguments


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"mlxtune {version('mlxtune')} (mlx {version('mlx')}, mlx-lm {version('mlx-lm')})")
        parser.exit()


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    help_flag = Flag("-h", "--help", action="help", help="show this help message and exit")
    flags = [help_flag, *command.flags]
    if command.settings and command.settings.common:
        # Flags without a group would stand above the common ones.
        _add_setting_flags(parser, command.settings)
        _add_groups(parser, {**command.flag_groups, "other": flags})
        return
    for flag in flags:
        parser.add_argument(*flag.names, **flag.options)
    _add_groups(parser, command.flag_groups)
    if command.settings:
        _add_setting_flags(parser, command.settings)


def _add_groups(parser: argparse.ArgumentParser, groups: Mapping[str, Sequence[Flag]]) -> None:
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            group.add_argument(*flag.names, **flag.options)


def _add_setting_flags(parser: argparse.ArgumentParser, settings: SettingFlags) -> None:
    from mlxtune.config.flags import add_flags

    add_flags(parser, settings.shown, settings.common, settings.shows_defaults)
    if settings.shown is not None:
        parser.epilog = "Any other setting works as a flag too. mlxtune lora --help lists them."


def _expand_abbreviations(
    argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[list[str], dict[str, str]]:
    """Return the arguments with each flag in full, and the abbreviations that were found."""
    flags = parser._option_string_actions
    expanded = list(argv)
    abbreviations = {}
    for index, word in enumerate(argv):
        if word == "--":
            break
        written, equals, value = word.partition("=")
        if not written.startswith("--") or written in flags:
            continue
        from mlxtune.config.flags import flags_starting_with

        matches = flags_starting_with(written.replace("_", "-"), flags)
        if len(matches) > 1:
            parser.error(f"{printable(written)} could be {', '.join(matches)}. Write it in full.")
        if matches:
            abbreviations[written] = matches[0]
            expanded[index] = matches[0] + equals + value
    return expanded, abbreviations
