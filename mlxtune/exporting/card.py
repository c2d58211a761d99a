"""A model card, in the Hub's format. It names no path of this machine, and quotes no data."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from mlxtune.exporting.trained import Trained
from mlxtune.text import one_line, printable


@dataclass(frozen=True)
class _Description:
    """What a card says about one kind of export. The first three fields are in the Hub's words."""

    library: str
    relation: str
    task: str
    what: str
    usage: str


_ADAPTERS = {
    "peft": _Description(
        library="peft",
        relation="adapter",
        task="text-generation",
        what="a PEFT adapter",
        usage="peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER)",
    ),
    "gguf": _Description(
        library="gguf",
        relation="adapter",
        task="text-generation",
        what="a GGUF adapter",
        usage="llama-cli --model BASE.gguf --lora ADAPTER.gguf",
    ),
}
# By the library that loads the model.
_MERGED_MODELS = {
    "mlx-lm": _Description(
        library="mlx",
        relation="finetune",
        task="text-generation",
        what="a model",
        usage="mlx_lm.generate --model FOLDER --prompt Hello",
    ),
    "mlx-vlm": _Description(
        library="mlx",
        relation="finetune",
        task="image-text-to-text",
        what="a model",
        usage="mlx_vlm.generate --model FOLDER --prompt Hello --image FILE",
    ),
}
_SETTINGS = "objective", "fine_tune_type", "num_layers", "iters", "batch_size", "learning_rate"


def model_card(trained: Trained, kind: str, name: str, findings: Sequence[str] = ()) -> str:
    """Return the card of an export in the format `kind`.

    `findings` are sentences about what was measured.
    """
    description = _MERGED_MODELS[trained.library] if kind == "merged" else _ADAPTERS[kind]
    base = _public_name(trained.files.name)
    metadata = {
        "library_name": description.library,
        "pipeline_tag": description.task,
        "tags": ["mlxtune"],
    }
    if not Path(trained.files.name).exists():  # The Hub accepts only its own names.
        metadata |= {"base_model": base, "base_model_relation": description.relation}
    usage = description.usage
    if kind == "gguf" and trained.template:
        usage += " --jinja --chat-template-file ADAPTER.gguf.jinja"
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_code(name)}",
        f"This is {description.what} that was tuned from {_code(base)}, and exported with mlxtune"
        f" {version('mlxtune')}. The base model's licence applies to it.",
        f"```\n{usage}\n```",
        "## Training",
        "\n".join(f"- {key}: {_code(str(value))}" for key, value in _settings(trained).items()),
        *_about_prompts(trained),
    ]
    if findings:
        paragraphs += ["## Measurements", *findings]
    return "\n\n".join(paragraphs) + "\n"


def _settings(trained: Trained) -> dict[str, Any]:
    """Return the run's chief settings, for the list under Training."""
    config = trained.config
    settings = {key: getattr(config, key) for key in _SETTINGS if key in config.model_fields_set}
    if config.fine_tune_type != "full":
        settings |= config.lora_parameters.model_dump(include={"rank", "scale"})
    if config.names_data:
        sets = config.hf_dataset or config.data_sets
        settings["data"] = ", ".join(_public_name(entry.path) for entry in sets)
    if trained.files.commit:
        settings["revision"] = trained.files.commit
    return settings


def _about_prompts(trained: Trained) -> list[str]:
    """Return what a user has to know to prompt the model as training did."""
    config = trained.config
    notes = []
    if config.system_prompt:
        notes.append(f"It was trained with the system prompt {_code(config.system_prompt)}.")
    for name, value in config.chat_template_kwargs.items():
        notes.append(f"It was trained with {_code(f'{name}: {json.dumps(value)}')}.")
    if trained.template:
        notes.append("The chat template that comes with it gives the prompts of its training.")
    marker = trained.prompt_format.marker_of_several_tokens if trained.prompt_format else None
    if marker:
        notes.append(f"Its answers end with the text {_code(marker)}. Make that a stop string.")
    return notes


def _public_name(place: str) -> str:
    """Return a name on the Hub as it is, and of a local path only its last part."""
    is_on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", place) and not Path(place).exists()
    return place if is_on_the_hub else Path(place).resolve().name


def _code(text: str) -> str:
    """Format a text as inline code, between more backticks than any run of them inside it."""
    text = printable(one_line(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
