"""The command line: arguments in, an exit code out.

A command imports what it needs when it is chosen, so that `--help` answers at once.
"""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from mlxtune import errors
from mlxtune.bench.flags import add_bench_flags
from mlxtune.errors import MlxtuneError, OutOfMemoryError, first_line
from mlxtune.export.flags import add_export_flags
from mlxtune.text import printable

if TYPE_CHECKING:
    from mlxtune.config import Config

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    _make_output_safe()
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    arguments.command_line = sys.orig_argv[1:] if argv is None else ["-m", "mlxtune", *argv]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It misses PyTorch; we do not.
    from mlxtune.output.terminal import notices

    try:
        errors.on_command_line = True
        with notices():
            for short, flag in arguments.abbreviations.items():
                log.warning("%s is read as %s.", short, flag)
            code = arguments.command(arguments) or 0
        if arguments.command is not _lora:  # A run's result is its folder, whatever was printed.
            sys.stdout.flush()
        return code
    except MlxtuneError as error:
        _complain(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As with `| head`.
        return 1
    except OSError as error:
        what = error.filename or "Reading or writing failed"
        advice = "Check the disk, and where the output goes."
        _complain(f"{what}: {error.strerror or first_line(error)}. {advice}")
        return 1
    finally:
        errors.on_command_line = False
        _let_go_of_closed_output()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parser(argv)
    abbreviations: dict[str, str] = {}
    if argv and argv[0] in commands:
        argv, abbreviations = _spelled_out(argv, commands[argv[0]])
    arguments, unknown = parser.parse_known_args(argv)
    arguments.abbreviations = abbreviations
    if unknown:
        is_config = "config" in arguments and unknown[0].endswith((".yaml", ".yml"))
        hint = ". Put -c before a config." * is_config
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
    return arguments


def _spelled_out(
    argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[list[str], dict[str, str]]:
    """The arguments with each flag in full, and the abbreviations that were found."""
    actions = parser._option_string_actions
    words, found = list(argv), {}
    for index, word in enumerate(takewhile("--".__ne__, argv)):
        written, equals, value = word.partition("=")
        if not written.startswith("--") or written in actions:
            continue
        start = written.replace("_", "-")
        fits = [f for f in actions if f.startswith(start) and actions[f].help != argparse.SUPPRESS]
        if start in actions:
            fits = [start]
        elif "--config" in actions:
            from mlxtune.config.flags import is_later

            fits = [flag for flag in fits if not is_later(flag)] or fits
        if len(fits) > 1:
            parser.error(f"{printable(written)} could be {', '.join(fits)}. Write it in full.")
        if fits:
            found[written], words[index] = fits[0], fits[0] + equals + value
    return words, found


def _make_output_safe() -> None:
    """A stream may be closed from the start, or unable to show some characters."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, stream := Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _complain(message: str) -> None:
    with suppress(OSError):
        print(f"error: {printable(message)}", file=sys.stderr)


def _let_go_of_closed_output() -> None:
    """Python's own last flush would fail, and replace the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _config(arguments: argparse.Namespace) -> "Config":
    from mlxtune.config import load_config
    from mlxtune.config.flags import read_flags

    return load_config(arguments.config or {}, read_flags(arguments))


def _lora(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.training.restart import train_with_restarts

    train_with_restarts(config, arguments.command_line)


def _plan(arguments: argparse.Namespace) -> int:
    config = _config(arguments)
    from mlxtune.training.preview import preview

    with redirect_stdout(sys.stderr):  # Some models print as they load.
        forecast = preview(config)
    text = json.dumps(forecast.as_json(), indent=2) if arguments.json else forecast.as_text()
    print(printable(text))
    return 0 if forecast.fits else OutOfMemoryError.exit_code


def _data(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.config.remembered import remembered
    from mlxtune.data import show

    config = remembered(config)
    show.print_jsonl(config) if arguments.jsonl else show.print_report(config, arguments.samples)


def _report(arguments: argparse.Namespace) -> None:
    from mlxtune.output.report.page import write_report

    print(printable(str(write_report(Path(arguments.run).expanduser()))))


def _export(arguments: argparse.Namespace) -> None:
    from mlxtune.export.command import export

    export(arguments)


def _cache(arguments: argparse.Namespace) -> None:
    from mlxtune.caches import clear_cache, show_cache

    clear_cache() if arguments.clear else show_cache()


def _bench_checkpointing(arguments: argparse.Namespace) -> None:
    from mlxtune.bench.command import bench_checkpointing

    bench_checkpointing(arguments)


def _doctor(arguments: argparse.Namespace) -> int:
    from mlxtune.doctor.command import doctor

    return doctor(arguments.json)


def _parser(
    argv: Sequence[str],
) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The program's parser, and each command's."""
    parser = argparse.ArgumentParser(
        prog="mlxtune", description="LoRA fine-tuning on MLX that fits in memory and finishes."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[..., int | None], summary: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        """Without a `usage`, the command takes the settings."""
        line = f"%(prog)s {usage or '[-c FILE] [flags]'}"
        sub = commands.add_parser(
            name, help=summary, description=summary, usage=line, allow_abbrev=False
        )
        sub.set_defaults(command=command)
        if not usage and name in argv:
            from mlxtune.config.flags import add_flags

            add_flags(sub)
        return sub

    add("lora", _lora, "Train or test an adapter.")

    plan = add("plan", _plan, "Say whether and how a run fits in memory.")
    plan.add_argument("--json", action="store_true", help="Print the plan as a JSON object.")

    data = add("data", _data, "Show exactly what will be trained on.")
    data.add_argument("--jsonl", action="store_true", help="Print every row's tokens instead.")
    data.add_argument("--samples", type=int, default=2, metavar="N", help="Rows to show: 2.")

    report = add("report", _report, "Write a run's report.html, also while it runs.", "RUN")
    report.add_argument("run", metavar="RUN", help="The run's folder, which is its adapter_path.")

    usage = "RUN --format FORMAT --output PATH [flags]"
    add_export_flags(add("export", _export, "Write the result for other tools.", usage))

    cache = add("cache", _cache, "Show what is kept on disk between runs.", "[--clear]")
    cache.add_argument("--clear", action="store_true", help="Delete it. No run's result is in it.")

    summary = "Compare ways to run a step."
    add_bench_flags(add("bench-checkpointing", _bench_checkpointing, summary, "[flags]"))

    summary = "Check that mlxtune works right on this machine. It takes about two minutes."
    doctor = add("doctor", _doctor, summary, "[--json FILE]")
    meaning = "Also write the results here; - for standard output alone."
    doctor.add_argument("--json", metavar="FILE", help=meaning)
    return parser, commands.choices
