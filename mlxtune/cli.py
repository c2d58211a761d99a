"""The command line: arguments in, an exit code out.

A command imports what it needs when it is chosen, so that `--help` answers at once.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlxtune.bench.flags import add_bench_flags
from mlxtune.errors import MlxtuneError, OutOfMemoryError
from mlxtune.export.flags import add_export_flags
from mlxtune.text import printable

if TYPE_CHECKING:
    from mlxtune.config import Config


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    arguments.command_line = sys.orig_argv[1:] if argv is None else ["-m", "mlxtune", *argv]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It misses PyTorch; we do not.
    from mlxtune.terminal import notices

    try:
        with notices():
            return arguments.command(arguments) or 0
    except MlxtuneError as error:
        with suppress(OSError):
            print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As with `| head`.
        return 1
    finally:
        _let_go_of_closed_output()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser(argv)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        is_config = "config" in arguments and unknown[0].endswith((".yaml", ".yml"))
        hint = ". Put -c before a config." * is_config
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
    return arguments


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
    from mlxtune.run.restart import train_with_restarts

    train_with_restarts(config, arguments.command_line)


def _plan(arguments: argparse.Namespace) -> int:
    config = _config(arguments)
    from mlxtune.run.preview import preview

    with redirect_stdout(sys.stderr):  # Some models print as they load.
        forecast = preview(config)
    text = json.dumps(forecast.as_json(), indent=2) if arguments.json else forecast.as_text()
    print(printable(text))
    return 0 if forecast.fits else OutOfMemoryError.exit_code


def _data(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from mlxtune.data import show

    show.print_jsonl(config) if arguments.jsonl else show.print_report(config, arguments.samples)


def _report(arguments: argparse.Namespace) -> None:
    from mlxtune.report.page import write_report

    print(printable(str(write_report(Path(arguments.run).expanduser()))))


def _export(arguments: argparse.Namespace) -> None:
    from mlxtune.export.command import export

    export(arguments)


def _bench_checkpointing(arguments: argparse.Namespace) -> None:
    from mlxtune.bench.command import bench_checkpointing

    bench_checkpointing(arguments)


def _doctor(arguments: argparse.Namespace) -> int:
    from mlxtune.doctor.command import doctor

    return doctor(arguments.json)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlxtune", description="LoRA fine-tuning on MLX that fits in memory and finishes."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[..., int | None], summary: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        """Without a `usage`, the command takes the settings."""
        line = f"%(prog)s {usage or '[-c FILE] [flags]'}"
        sub = commands.add_parser(name, help=summary, description=summary, usage=line)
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

    summary = "Compare ways to run a step."
    add_bench_flags(add("bench-checkpointing", _bench_checkpointing, summary, "[flags]"))

    summary = "Check that mlxtune works right on this machine. It takes about two minutes."
    doctor = add("doctor", _doctor, summary, "[--json FILE]")
    meaning = "Also write the results here; - for standard output alone."
    doctor.add_argument("--json", metavar="FILE", help=meaning)
    return parser
