"""The flags of `mlxtune export`."""

import argparse


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="The run's folder, which has the last adapter, or its folder best when validation was"
        " best earlier. A numbered save works too.",
    )

    what = parser.add_argument_group("what to write")
    what.add_argument(
        "--format",
        required=True,
        choices=("peft", "merged", "gguf"),
        help="An adapter for PEFT, a whole model, or an adapter for llama.cpp and Ollama.",
    )
    what.add_argument(
        "--output", required=True, metavar="PATH", help="A new folder, or for gguf a new file."
    )
    what.add_argument(
        "--base-gguf",
        default="./base.gguf",
        metavar="NAME",
        help="For gguf: the base model in the Modelfile, a GGUF file or a name of Ollama's.",
    )
    what.add_argument("--model", help="The base model, if it is no longer where the run found it.")
    what.add_argument(
        "--trust-remote-code", action="store_true", help="Run code that comes with the model."
    )

    precision = parser.add_argument_group("a merged model's precision")
    precision.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="Default: the base model's."
    )
    precision.add_argument("--quantize", action="store_true", help="Store it quantized.")
    precision.add_argument(
        "--q-bits", type=int, choices=(2, 3, 4, 5, 6, 8), help="Default: the base model's, or 4."
    )
    precision.add_argument(
        "--q-group-size", type=int, choices=(32, 64, 128), help="Default: the base model's, or 64."
    )
    precision.add_argument(
        "--no-eval",
        action="store_true",
        help="Do not compare its held-out loss with the adapter's.",
    )
