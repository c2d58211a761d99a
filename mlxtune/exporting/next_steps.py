"""The commands that use an export, ready to paste into a shell."""

import re
import shlex
from pathlib import Path

from mlxtune.exporting.trained import Trained
from mlxtune.text import printable

BASE_GGUF = "BASE.gguf"
"""Stands for the base model's GGUF file, if the user has not named it."""


def next_steps(trained: Trained, format: str, output: Path, base_gguf: str | None = None) -> str:
    """Return how to run and publish an export, once it has been written to `output`."""
    modelfile = _beside(output, "Modelfile", "Modelfile")
    steps = ways_to_run(trained, format, output, modelfile, base_gguf)
    steps["To publish it, once you have read its card"] = _uploads(format, output, modelfile)
    lines = []
    for purpose, commands in steps.items():
        lines += [f"{purpose}:", *(f"  {printable(command)}" for command in commands)]
    return "\n".join(lines)


def ways_to_run(
    trained: Trained, format: str, output: Path, modelfile: Path, base_gguf: str | None = None
) -> dict[str, list[str]]:
    """Return the commands that run an export, by what they are for."""
    place = _argument(output)
    if format == "gguf":
        name = _plain_name(output)
        return {
            "To chat in Ollama": [
                f"ollama create {name} -f {_argument(modelfile)}",
                f"ollama run {name}",
            ],
            "To add it to LM Studio": [f"lms import --copy {place}"],
            "To serve it with llama.cpp": [f"llama-server --model {place}"],
        }
    if format == "gguf-adapter":
        base = _argument(Path(base_gguf or BASE_GGUF))
        command = f"llama-server --model {base} --lora {place}"
        if trained.template:
            command += f" --chat-template-file {_argument(Path(f'{output}.jinja'))}"
        return {"To serve it with llama.cpp, on a GGUF file of the base model": [command]}
    if format == "peft":
        program = (
            "import peft, sys; print(peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]))"
        )
        return {"To load it with PEFT": [f"python -c {shlex.quote(program)} {place}"]}
    if trained.library == "mlx-vlm":
        return {
            "To ask about an image of yours": [
                f"mlx_vlm.generate --model {place} --prompt 'What is this?' --image image.jpg"
            ]
        }
    return {
        "To try it": [f"mlx_lm.generate --model {place} --prompt Hello"],
        "To serve it over an API like OpenAI's": [f"mlx_lm.server --model {place}"],
    }


def _uploads(format: str, output: Path, modelfile: Path) -> list[str]:
    """Return the commands that put an export on the Hub, with its card as the front page."""
    upload = f"hf upload {_plain_name(output)}"
    if not format.startswith("gguf"):
        return [f"{upload} {_argument(output)} ."]
    files = {output: output.name, _beside(output, "md", "README.md"): "README.md"}
    template = Path(f"{output}.jinja")
    if format == "gguf":
        files[modelfile] = "Modelfile"
    elif template.exists():
        files[template] = template.name
    return [f"{upload} {_argument(file)} {_argument(Path(name))}" for file, name in files.items()]


def _beside(output: Path, suffix: str, usual_name: str) -> Path:
    """Return a file that comes with a GGUF file. It is named after that, or has its usual name."""
    named_after = Path(f"{output}.{suffix}")
    return named_after if named_after.exists() else output.parent / usual_name


def _plain_name(output: Path) -> str:
    """Return a name for the model that both Ollama and the Hub accept."""
    words = re.findall("[a-z0-9]+", output.resolve().name.lower().removesuffix(".gguf"))
    return "-".join(words)[:80].rstrip("-") or "tuned-model"


def _argument(path: Path) -> str:
    """Quote a path for the shell, so that no program takes it for a flag either."""
    text = str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
