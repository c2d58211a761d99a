"""The commands and their flags. Only the chosen command's are built, so that help is quick."""

import argparse
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from mlxtune.commands.bench.flags import add_bench_flags
from mlxtune.exporting.flags import add_export_flags
from mlxtune.text import printable

Parser = argparse.ArgumentParser

_RUN = "A run's folder, its best, a numbered save, or an adapter of mlx-lm's, with its settings."
_FOR_INFERENCE = ("model", "trust_remote_code", "memory_budget", "system_prompt")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The result has the `command`'s name, and the `abbreviations` of flags that were used."""
    parser = Parser(
        prog="mlxtune", description="LoRA fine-tuning on MLX that fits in memory and finishes."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="Show the versions in use.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    abbreviations: dict[str, str] = {}
    for name, (summary, usage, add_flags) in _COMMANDS.items():
        own = commands.add_parser(
            name, help=summary, description=summary, usage=f"%(prog)s {usage}", allow_abbrev=False
        )
        if name in argv[:1]:
            add_flags(own)
            argv, abbreviations = _spelled_out(argv, own)
    arguments, unknown = parser.parse_known_args(argv)
    arguments.abbreviations = abbreviations
    if unknown:
        is_config = "config" in arguments and unknown[0].endswith((".yaml", ".yml"))
        hint = ". Put -c before a config." * is_config
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
    return arguments


class _Version(argparse.Action):
    def __call__(self, parser: Parser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"mlxtune {version('mlxtune')} (mlx {version('mlx')}, mlx-lm {version('mlx-lm')})")
        parser.exit()


def _spelled_out(argv: Sequence[str], parser: Parser) -> tuple[list[str], dict[str, str]]:
    """The arguments with each flag in full, and the abbreviations that were found."""
    flags = parser._option_string_actions
    words, found = list(argv), {}
    for index, word in enumerate(takewhile("--".__ne__, argv)):
        written, equals, value = word.partition("=")
        if not written.startswith("--") or written in flags:
            continue
        from mlxtune.config.flags import meant_by

        fits = meant_by(written.replace("_", "-"), flags)
        if len(fits) > 1:
            parser.error(f"{printable(written)} could be {', '.join(fits)}. Write it in full.")
        if fits:
            found[written], words[index] = fits[0], fits[0] + equals + value
    return words, found


def _settings(parser: Parser, *shown: str, defaults: bool = True) -> None:
    from mlxtune.config.flags import add_flags

    add_flags(parser, shown or None, defaults)
    if shown:
        parser.epilog = "Any other setting works as a flag too. mlxtune lora --help lists them."


def _init(parser: Parser) -> None:
    parser.add_argument(
        "--output", default="config.yaml", metavar="FILE", help="Default: config.yaml."
    )
    _settings(
        parser,
        "model",
        "data",
        "adapter_path",
        "memory_budget",
        "trust_remote_code",
        defaults=False,
    )


def _plan(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the plan as a JSON object.")
    shown = "model", "q_bits", "data", "max_seq_length", "batch_size", "num_layers", "rank"
    _settings(parser, *shown, "[memory]")


def _data(parser: Parser) -> None:
    parser.add_argument("--jsonl", action="store_true", help="Print every row's tokens instead.")
    parser.add_argument("--samples", type=int, default=2, metavar="N", help="Rows to show: 2.")
    _settings(parser, "model", "objective", "[data]")


def _eval(parser: Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help=_RUN)
    meaning = "exact, contains, number, json, tool_call, or FILE.py:FUNCTION. Default: exact."
    add("--metric", nargs="+", action="extend", default=[], metavar="NAME", help=meaning)
    add("--rows", type=int, default=200, metavar="N", help="The most rows: 200. -1 for all.")
    add("--max-tokens", type=int, default=256, metavar="N", help="The longest answer: 256.")
    add("--json", action="store_true", help="Print the results as a JSON object.")
    _settings(parser, "data", *_FOR_INFERENCE, defaults=False)


def _chat(parser: Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=_RUN)
    add("--prompt", metavar="TEXT", help="Answer this and end.")
    meaning = "Show the model this image with the first message. It can be given several times."
    add("--image", action="append", default=[], dest="images", metavar="FILE", help=meaning)
    add("--base", action="store_true", help="Talk to the base model, without the adapter.")
    add("--max-tokens", type=int, default=1024, metavar="N", help="The longest answer: 1024.")
    add(
        "--temp",
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="The temperature. Default: 0.",
    )
    meaning = "As in mlx-lm. Default: 1."
    add("--top-p", type=float, default=1.0, dest="nucleus", metavar="P", help=meaning)
    _settings(parser, *_FOR_INFERENCE, "chat_template_kwargs", defaults=False)


def _sweep(parser: Parser) -> None:
    meaning = "A setting and its values to try. Several make a grid of all combinations."
    grid: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY=V1,V2"}
    parser.add_argument("--grid", required=True, help=meaning, **grid)
    _settings(parser, "adapter_path")


def _report(parser: Parser) -> None:
    meaning = "A run's folder, which is its adapter_path. Several runs share one page."
    parser.add_argument("runs", nargs="+", metavar="RUN", help=meaning)
    parser.add_argument("--output", metavar="FILE", help="Default: in the first run's folder.")


def _cache(parser: Parser) -> None:
    parser.add_argument("--clear", action="store_true", help="Delete it. No run's result is in it.")


def _doctor(parser: Parser) -> None:
    meaning = "Also write the results here; - for standard output alone."
    parser.add_argument("--json", metavar="FILE", help=meaning)


class _Command(NamedTuple):
    summary: str
    usage: str
    add_flags: Callable[[Parser], None]


_WITH_CONFIG = "[-c FILE] [flags]"
_COMMANDS = {
    "init": _Command(
        "Write a config that suits a model, your data and this machine.",
        "--model MODEL --data DATA [--output FILE]",
        _init,
    ),
    "data": _Command("Show exactly what will be trained on.", _WITH_CONFIG, _data),
    "plan": _Command("Say whether and how a run fits in memory.", _WITH_CONFIG, _plan),
    "lora": _Command("Train or test an adapter.", _WITH_CONFIG, _settings),
    "eval": _Command("Compare runs with their base model.", "RUN... [flags]", _eval),
    "chat": _Command(
        "Talk to the tuned model.", "RUN [--prompt TEXT] [--image FILE] [flags]", _chat
    ),
    "sweep": _Command(
        "Try several settings, and finish the best.", "-c FILE --grid KEY=V1,V2 ... [flags]", _sweep
    ),
    "report": _Command("Show runs in a web page, also while they train.", "RUN...", _report),
    "export": _Command(
        "Write the result for other tools.",
        "RUN --format FORMAT --output PATH [flags]",
        add_export_flags,
    ),
    "cache": _Command("Show what is kept on disk between runs.", "[--clear]", _cache),
    "bench-checkpointing": _Command(
        "Compare the memory and time of a step with mlx-lm's.", "[flags]", add_bench_flags
    ),
    "doctor": _Command(
        "Check that mlxtune works right on this machine. It takes about two minutes.",
        "[--json FILE]",
        _doctor,
    ),
}
