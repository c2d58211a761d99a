"""The benchmark's flags."""

import argparse


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter  # Too slow to import for `--help`.

    return int(TypeAdapter(ByteSize).validate_python(text))


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the step").add_argument
    add("--model", help="A folder or a name on the Hub. Default: a small built-in model.")
    add("--seq-len", type=count, nargs="+", action="extend", help="Default: 256 512 1024.")
    add("--batch-size", type=count, default=1, help="Default: %(default)s.")
    add("--num-layers", type=int, default=-1, help="Blocks with adapters. Default: all.")
    add("--rank", type=count, help="Default: 8, or 1 for the built-in model, which is narrow.")
    add("--tile-tokens", type=count, help="Default: just enough for the device.")
    add = parser.add_argument_group("measuring").add_argument
    add("--steps", type=count, default=2, help="Timed steps, after a first. Default: %(default)s.")
    add(
        "--memory-budget", type=size, help="Stop a row at this size. Default: 80%% of what is free."
    )
    add(
        "--cpu-float32",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="On the CPU, convert weights to float32 for every method.",
    )
    add("--offload", action="store_true", help="Add a row with block inputs on disk.")
    add = parser.add_argument_group("output").add_argument
    add("--plot", metavar="FILE", help="Draw memory against length, as .svg, .png or .pdf.")
    add("--json", metavar="FILE", help="Also write the results here; - for standard output alone.")
