"""The command line: arguments in, an exit code out."""

import argparse
import os
import sys
from collections.abc import Sequence

from mlxtune.bench.flags import add_bench_flags
from mlxtune.config import load_config
from mlxtune.config.flags import add_flags, read_flags
from mlxtune.errors import MlxtuneError
from mlxtune.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It misses PyTorch; we do not.
    from mlxtune.terminal import notices

    try:
        with notices():
            arguments.command(arguments)
    except MlxtuneError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


def _lora(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config or {}, read_flags(arguments))
    from mlxtune.run.train import train

    train(config)


def _bench_checkpointing(arguments: argparse.Namespace) -> None:
    from mlxtune.bench.command import bench_checkpointing

    bench_checkpointing(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlxtune", description="LoRA fine-tuning on MLX that fits in memory and finishes."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    lora = commands.add_parser(
        "lora", help="Train or test an adapter.", usage="%(prog)s [-c FILE] [flags]"
    )
    lora.set_defaults(command=_lora)
    add_flags(lora)

    bench = commands.add_parser("bench-checkpointing", help="Compare ways to run a step.")
    bench.set_defaults(command=_bench_checkpointing)
    add_bench_flags(bench)
    return parser
