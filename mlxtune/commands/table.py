"""The commands and their flags.

To add a command, write a module here with a function `run`, and give it an entry in `COMMANDS`.
"""

import argparse
from collections.abc import Sequence

from mlxtune.commands.arguments import (
    Command,
    Flag,
    SettingFlags,
    config_as_written,
    config_for_inference,
    config_for_training,
    parse_arguments,
)

_RUN = (
    "The run's folder, which has the last adapter, or its folder best if validation was best"
    " earlier. A numbered save works too, as does an adapter of mlx-lm's."
)
_JSON_FILE = "Also write the results here; - for standard output alone."
_FOR_INFERENCE = ("model", "trust_remote_code", "memory_budget", "system_prompt")
_OF_EPISODES = ("tools", "environment", "max_turns", "tool_timeout")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result's `command` is a key of `COMMANDS`."""
    return parse_arguments(argv, COMMANDS)


# argparse uses these two functions' names in its messages, as in "invalid count value".
def count(text: str) -> int:
    """Read a whole number from 1 up."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> int:
    """Read a size such as `12GB`, in bytes."""
    from pydantic import ByteSize, TypeAdapter  # Too slow to import for `--help`.

    return int(TypeAdapter(ByteSize).validate_python(text))


COMMANDS = {
    "init": Command(
        module="init",
        summary="Write a config that suits a model, your data and this machine.",
        usage="--model MODEL --data DATA [--output FILE]",
        flags=[
            Flag("--output", default="config.yaml", metavar="FILE", help="Default: config.yaml.")
        ],
        settings=SettingFlags(
            shown=("model", "data", "adapter_path", "memory_budget", "trust_remote_code"),
            shows_defaults=False,
        ),
        read_config=config_as_written,
    ),
    "questions": Command(
        module="questions",
        summary="Have a model write questions and answers about your documents.",
        usage="--model MODEL --data PATH --output FILE [flags]",
        flags=[
            Flag(
                "--output",
                required=True,
                metavar="FILE",
                help="A .jsonl file. If this command wrote it, only what is missing is added.",
            ),
            Flag(
                "--per-fact",
                type=count,
                metavar="N",
                help="The questions to try for each fact. Fewer take less time.",
            ),
        ],
        settings=SettingFlags(
            shown=("model", "data", "q_bits", "seed", "memory_budget", "trust_remote_code"),
            shows_defaults=False,
        ),
        read_config=config_as_written,
    ),
    "data": Command(
        module="data",
        summary="Show exactly what will be trained on.",
        usage="[-c FILE] [flags]",
        flags=[
            Flag("--jsonl", action="store_true", help="Print every row's tokens instead."),
            Flag("--samples", type=int, default=2, metavar="N", help="Rows to show: 2."),
        ],
        settings=SettingFlags(shown=("model", "objective", "[data]")),
        read_config=config_for_training,
    ),
    "plan": Command(
        module="plan",
        summary="Say whether and how a run fits in memory.",
        usage="[-c FILE] [flags]",
        flags=[Flag("--json", action="store_true", help="Print the plan as a JSON object.")],
        settings=SettingFlags(
            shown=(
                "model",
                "q_bits",
                "data",
                "max_seq_length",
                "batch_size",
                "num_layers",
                "rank",
                "[memory]",
            )
        ),
        read_config=config_for_training,
    ),
    "lora": Command(
        module="train",
        summary="Train or test an adapter.",
        usage="[-c FILE] [flags]",
        aliases=["train"],
        settings=SettingFlags(
            common=(
                "model",
                "data",
                "adapter_path",
                "iters",
                "epochs",
                "batch_size",
                "learning_rate",
                "max_seq_length",
                "rank",
                "num_layers",
                "q_bits",
                "resume",
            )
        ),
        read_config=config_for_training,
        fails_if_output_is_lost=False,  # A run's result is its folder, whatever was printed.
    ),
    "eval": Command(
        module="eval",
        summary="Compare runs with their base model.",
        usage="RUN... [flags]",
        flags=[
            Flag("runs", nargs="+", metavar="RUN", help=_RUN),
            Flag(
                "--metric",
                nargs="+",
                action="extend",
                default=[],
                metavar="NAME",
                help="exact, contains, f1, number, json, tool_call, or FILE.py:FUNCTION."
                " Default: exact, or f1 for questions about documents.",
            ),
            Flag(
                "--rows", type=int, default=200, metavar="N", help="The most rows: 200. -1 for all."
            ),
            Flag(
                "--max-tokens", type=int, default=256, metavar="N", help="The longest answer: 256."
            ),
            Flag("--json", action="store_true", help="Print the results as a JSON object."),
        ],
        settings=SettingFlags(shown=("data", *_FOR_INFERENCE, *_OF_EPISODES), shows_defaults=False),
        read_config=config_for_inference,
    ),
    "chat": Command(
        module="chat",
        summary="Talk to the tuned model.",
        usage="RUN [--prompt TEXT] [--image FILE] [flags]",
        flags=[
            Flag("run", metavar="RUN", help=_RUN),
            Flag("--prompt", metavar="TEXT", help="Answer this and end."),
            Flag(
                "--image",
                action="append",
                default=[],
                dest="images",
                metavar="FILE",
                help="Show the model this image with the first message. It can be given several"
                " times.",
            ),
            Flag(
                "--base", action="store_true", help="Talk to the base model, without the adapter."
            ),
            Flag(
                "--max-tokens",
                type=int,
                default=1024,
                metavar="N",
                help="The longest answer: 1024.",
            ),
            Flag(
                "--temp",
                "--temperature",
                type=float,
                default=0.0,
                metavar="T",
                help="The temperature. Default: 0.",
            ),
            # Under the name top_p, it would be taken for the setting.
            Flag(
                "--top-p",
                type=float,
                default=1.0,
                dest="nucleus",
                metavar="P",
                help="As in mlx-lm. Default: 1.",
            ),
        ],
        settings=SettingFlags(
            shown=(*_FOR_INFERENCE, "chat_template_kwargs", *_OF_EPISODES), shows_defaults=False
        ),
        read_config=config_for_inference,
    ),
    "predict": Command(
        module="predict",
        summary="Answer every row of a file.",
        usage="RUN --data FILE --output FILE [flags]",
        flags=[
            Flag("run", metavar="RUN", help=_RUN),
            Flag(
                "--output",
                required=True,
                metavar="FILE",
                help="Gets the rows with a column prediction. It ends in .csv, .jsonl or .parquet.",
            ),
            Flag(
                "--max-tokens",
                type=count,
                default=256,
                metavar="N",
                help="The longest answer: 256.",
            ),
        ],
        settings=SettingFlags(shown=("data", *_FOR_INFERENCE), shows_defaults=False),
        read_config=config_for_inference,
    ),
    "sweep": Command(
        module="sweep.command",
        summary="Try several settings, and finish the best.",
        usage="-c FILE --grid KEY=V1,V2 ... [flags]",
        flags=[
            Flag(
                "--grid",
                required=True,
                nargs="+",
                action="extend",
                metavar="KEY=V1,V2",
                help="A setting and its values to try. Several make a grid of all combinations.",
            )
        ],
        settings=SettingFlags(shown=("adapter_path",)),
    ),
    "report": Command(
        module="report",
        summary="Show runs in a web page, also while they train.",
        usage="RUN...",
        flags=[
            Flag(
                "runs",
                nargs="+",
                metavar="RUN",
                help="A run's folder, which is its adapter_path. Several runs share one page.",
            ),
            Flag("--output", metavar="FILE", help="Default: in the first run's folder."),
        ],
    ),
    "export": Command(
        module="export",
        summary="Write the result for other tools.",
        usage="RUN --format FORMAT --output PATH [flags]",
        flags=[Flag("run", metavar="RUN", help=_RUN)],
        flag_groups={
            "what to write": [
                Flag(
                    "--format",
                    required=True,
                    choices=("gguf", "merged", "peft", "gguf-adapter"),
                    help="The whole model as one file for Ollama, LM Studio and llama.cpp, or as a"
                    " folder for mlx-lm and transformers. Or an adapter, for PEFT or llama.cpp.",
                ),
                Flag(
                    "--output",
                    required=True,
                    metavar="PATH",
                    help="A new folder, or for a GGUF a new file.",
                ),
                Flag(
                    "--base-gguf",
                    metavar="NAME",
                    help="For gguf-adapter: the base model's GGUF file, for the command that uses"
                    " both.",
                ),
                Flag("--model", help="The base model, if it is no longer where the run found it."),
                Flag(
                    "--trust-remote-code",
                    action="store_true",
                    help="Run code that comes with the model.",
                ),
            ],
            "a whole model's precision": [
                Flag(
                    "--dtype",
                    choices=("float32", "bfloat16", "float16"),
                    help="Default: the base model's.",
                ),
                Flag("--quantize", action="store_true", help="Store it quantized."),
                Flag(
                    "--q-bits",
                    type=int,
                    choices=(2, 3, 4, 5, 6, 8, 16),
                    help="Default: the base model's, or 4. For gguf: 4, 5, 8 or 16.",
                ),
                Flag(
                    "--q-group-size",
                    type=int,
                    choices=(32, 64, 128),
                    help="Default: the base model's, or 64.",
                ),
                Flag(
                    "--no-eval",
                    action="store_true",
                    help="Do not compare its held-out loss with the adapter's.",
                ),
            ],
        },
    ),
    "cache": Command(
        module="cache",
        summary="Show what is kept on disk between runs.",
        usage="[--clear]",
        flags=[Flag("--clear", action="store_true", help="Delete it. No run's result is in it.")],
    ),
    "bench-checkpointing": Command(
        module="bench.command",
        summary="Compare the memory and time of a step with mlx-lm's.",
        usage="[flags]",
        flag_groups={
            "the step": [
                Flag(
                    "--model",
                    help="A folder or a name on the Hub. Default: a small built-in model.",
                ),
                Flag(
                    "--seq-len",
                    type=count,
                    nargs="+",
                    action="extend",
                    help="Default: 256 512 1024.",
                ),
                Flag("--batch-size", type=count, default=1, help="Default: %(default)s."),
                Flag(
                    "--num-layers", type=int, default=-1, help="Blocks with adapters. Default: all."
                ),
                Flag(
                    "--rank",
                    type=count,
                    help="Default: 8, or 1 for the built-in model, which is narrow.",
                ),
                Flag("--tile-tokens", type=count, help="Default: just enough for the device."),
            ],
            "measuring": [
                Flag(
                    "--steps",
                    type=count,
                    default=2,
                    help="Timed steps, after a first. Default: %(default)s.",
                ),
                Flag(
                    "--memory-budget",
                    type=size,
                    help="Stop a row at this size. Default: 80%% of what is free.",
                ),
                Flag(
                    "--cpu-float32",
                    action=argparse.BooleanOptionalAction,
                    default=True,
                    help="On the CPU, convert weights to float32 for every method.",
                ),
                Flag("--offload", action="store_true", help="Add a row with block inputs on disk."),
            ],
            "output": [
                Flag(
                    "--plot",
                    metavar="FILE",
                    help="Draw memory against length, as .svg, .png or .pdf.",
                ),
                Flag("--json", metavar="FILE", help=_JSON_FILE),
            ],
        },
    ),
    "doctor": Command(
        module="doctor.command",
        summary="Check mlxtune on this machine, and race it against mlx-lm, in a few minutes.",
        usage="[--json FILE]",
        flags=[Flag("--json", metavar="FILE", help=_JSON_FILE)],
    ),
}
