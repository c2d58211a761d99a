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
from pathlib import Path
from typing import TYPE_CHECKING

from mlxtune import errors
from mlxtune.commands.table import parse
from mlxtune.errors import MlxtuneError, OutOfMemoryError, first_line
from mlxtune.text import printable

if TYPE_CHECKING:
    from mlxtune.config import Config

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    _make_output_safe()
    arguments = parse(sys.argv[1:] if argv is None else argv)
    arguments.command_line = sys.orig_argv[1:] if argv is None else ["-m", "mlxtune", *argv]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It misses PyTorch; we do not.
    from mlxtune.output.terminal import printing_notices

    try:
        errors.on_command_line = True
        with printing_notices():
            for short, flag in arguments.abbreviations.items():
                log.warning("%s is read as %s.", short, flag)
            code = _COMMANDS[arguments.command](arguments) or 0
        if arguments.command != "lora":  # A run's result is its folder, whatever was printed.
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

    flags = read_flags(arguments)
    if "model" in flags and arguments.command != "init":
        flags.setdefault("allow_changed_base", True)
    return load_config(arguments.config or {}, flags)


def _lora(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.commands.train import train_with_restarts

    train_with_restarts(config, arguments.command_line)


def _plan(arguments: argparse.Namespace) -> int:
    config = _config(arguments)
    from mlxtune.session.preview import preview

    with redirect_stdout(sys.stderr):  # Some models print as they load.
        forecast = preview(config)
    text = json.dumps(forecast.as_json(), indent=2) if arguments.json else forecast.as_text()
    print(printable(text))
    return 0 if forecast.fits else OutOfMemoryError.exit_code


def _data(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.commands import data
    from mlxtune.config.remembered import remembered

    config = remembered(config)
    data.print_jsonl(config) if arguments.jsonl else data.print_report(config, arguments.samples)


def _init(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.commands.init.command import init

    with redirect_stdout(sys.stderr):
        init(config, arguments.output)


def _eval(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.commands.eval.command import evaluate

    evaluate(arguments, config)


def _chat(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.commands.chat import chat

    chat(arguments, config)


def _sweep(arguments: argparse.Namespace) -> None:
    from mlxtune.commands.sweep.command import sweep
    from mlxtune.config.flags import read_flags

    sweep(arguments.config or {}, read_flags(arguments), arguments.grid)


def _report(arguments: argparse.Namespace) -> None:
    from mlxtune.atomic import writable
    from mlxtune.config.stored import run_folder
    from mlxtune.output.report.page import write_comparison, write_report

    places = (Path(run).expanduser() for run in arguments.runs)
    runs = [p if run_folder(p) == p.resolve() else run_folder(p) for p in places]
    output = writable("--output", arguments.output) if arguments.output else None
    page = write_comparison(runs, output) if runs[1:] else write_report(runs[0], output)
    print(printable(str(page)))


def _export(arguments: argparse.Namespace) -> None:
    from mlxtune.commands.export import export

    export(arguments)


def _cache(arguments: argparse.Namespace) -> None:
    from mlxtune.commands.cache import clear_cache, show_cache

    clear_cache() if arguments.clear else show_cache()


def _bench_checkpointing(arguments: argparse.Namespace) -> None:
    from mlxtune.commands.bench.command import bench_checkpointing

    bench_checkpointing(arguments)


def _doctor(arguments: argparse.Namespace) -> int:
    from mlxtune.commands.doctor.command import doctor

    return doctor(arguments.json)


_COMMANDS: dict[str, Callable[[argparse.Namespace], int | None]] = {
    "init": _init,
    "data": _data,
    "plan": _plan,
    "lora": _lora,
    "eval": _eval,
    "chat": _chat,
    "sweep": _sweep,
    "report": _report,
    "export": _export,
    "cache": _cache,
    "bench-checkpointing": _bench_checkpointing,
    "doctor": _doctor,
}
