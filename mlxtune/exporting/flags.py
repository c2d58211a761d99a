"""The flags of `mlxtune export`."""

import argparse


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="An adapter's folder, or one save in it.")
    add = parser.add_argument_group("what to write").add_argument
    add(
        "--format",
        required=True,
        choices=("peft", "merged", "gguf"),
        help="An adapter for PEFT, a whole model, or an adapter for llama.cpp and Ollama.",
    )
    add("--output", required=True, metavar="PATH", help="A new folder, or for gguf a new file.")
    meaning = "For gguf: the base model in the Modelfile, a GGUF file or a name of Ollama's."
    add("--base-gguf", default="./base.gguf", metavar="NAME", help=meaning)
    add("--model", help="The base model, if it is no longer where the run found it.")
    add("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    add = parser.add_argument_group("a merged model's precision").add_argument
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="Default: the base model's.")
    add("--quantize", action="store_true", help="Store it quantized.")
    add("--q-bits", type=int, choices=(2, 3, 4, 5, 6, 8), help="Default: the base model's, or 4.")
    add("--q-group-size", type=int, choices=(32, 64, 128), help="Default: the base model's, or 64.")
    add(
        "--no-eval",
        action="store_true",
        help="Do not compare its held-out loss with the adapter's.",
    )
