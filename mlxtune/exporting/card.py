"""A model card, in the Hub's format. It names no path of this machine, and quotes no data."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import yaml

from mlxtune.exporting.trained import Trained
from mlxtune.text import one_line, printable

_KINDS = {
    "merged": ("mlx", "finetune", "a model", "mlx_lm.generate --model FOLDER --prompt Hello"),
    "peft": (
        "peft",
        "adapter",
        "a PEFT adapter",
        "peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER)",
    ),
    "gguf": (
        "gguf",
        "adapter",
        "a GGUF adapter",
        "llama-cli --model BASE.gguf --lora ADAPTER.gguf",
    ),
}
_SETTINGS = "objective", "fine_tune_type", "num_layers", "iters", "batch_size", "learning_rate"


def model_card(trained: Trained, kind: str, name: str, findings: Sequence[str] = ()) -> str:
    """`findings` are sentences about what was measured."""
    library, relation, what, usage = _KINDS[kind]
    shape, base = trained.shape, _public_name(trained.files.name)
    task = "text-generation"
    if trained.files.image_registry:
        task, usage = "image-text-to-text", usage.replace("mlx_lm", "mlx_vlm") + " --image FILE"
    facts = {"library_name": library, "pipeline_tag": task, "tags": ["mlxtune"]}
    if not Path(trained.files.name).exists():  # The Hub accepts only its own names.
        facts |= {"base_model": base, "base_model_relation": relation}
    settings = {key: getattr(shape, key) for key in _SETTINGS if key in shape.model_fields_set}
    if shape.fine_tune_type != "full":
        settings |= shape.lora_parameters.model_dump(include={"rank", "scale"})
    if shape.names_data:
        sets = shape.hf_dataset or shape.data_sets
        settings["data"] = ", ".join(_public_name(entry.path) for entry in sets)
    if trained.files.commit:
        settings["revision"] = trained.files.commit
    if kind == "gguf" and trained.template:
        usage += " --jinja --chat-template-file ADAPTER.gguf.jinja"
    paragraphs = [
        f"---\n{yaml.safe_dump(facts, sort_keys=False)}---",
        f"# {_code(name)}",
        f"This is {what} that was tuned from {_code(base)}, and exported with mlxtune"
        f" {version('mlxtune')}. The base model's licence applies to it.",
        f"```\n{usage}\n```",
        "## Training",
        "\n".join(f"- {key}: {_code(str(value))}" for key, value in settings.items()),
        *_about_prompts(trained),
        *["## Measurements"] * bool(findings),
        *findings,
    ]
    return "\n\n".join(paragraphs) + "\n"


def _about_prompts(trained: Trained) -> list[str]:
    shape, notes = trained.shape, []
    if shape.system_prompt:
        notes.append(f"It was trained with the system prompt {_code(shape.system_prompt)}.")
    for name, value in shape.chat_template_kwargs.items():
        notes.append(f"It was trained with {_code(f'{name}: {json.dumps(value)}')}.")
    if trained.template:
        notes.append("The chat template that comes with it gives the prompts of its training.")
    if trained.prompt_format and (marker := trained.prompt_format.marker_of_several_tokens):
        notes.append(f"Its answers end with the text {_code(marker)}. Make that a stop string.")
    return notes


def _public_name(place: str) -> str:
    is_on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", place) and not Path(place).exists()
    return place if is_on_the_hub else Path(place).resolve().name


def _code(text: str) -> str:
    """Markdown takes everything literally between backticks that outnumber those inside."""
    text = printable(one_line(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
