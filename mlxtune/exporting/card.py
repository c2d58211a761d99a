"""A model card, in the Hub's format. It names no path of this machine, and quotes no data."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.utils import disable_progress_bars

from mlxtune import notices
from mlxtune.exporting.card_evaluation import evaluation_paragraphs
from mlxtune.exporting.next_steps import ways_to_run
from mlxtune.exporting.trained import Trained
from mlxtune.model.files import ModelFiles
from mlxtune.text import one_line, printable


@dataclass(frozen=True)
class _Description:
    """What a card says about one format. The first two fields are in the Hub's words."""

    library: str
    relation: str
    what: str


_DESCRIPTIONS = {
    "gguf": _Description("gguf", "finetune", "a model in GGUF format"),
    "merged": _Description("mlx", "finetune", "a model"),
    "peft": _Description("peft", "adapter", "a PEFT adapter"),
    "gguf-adapter": _Description("gguf", "adapter", "a GGUF adapter"),
}
_SETTINGS = "objective", "fine_tune_type", "num_layers", "iters", "batch_size", "learning_rate"


def model_card(trained: Trained, format: str, name: str, findings: Sequence[str] = ()) -> str:
    """Return the card of an export, whose file or folder has this `name`.

    `findings` are sentences about what the export measured.
    """
    description = _DESCRIPTIONS[format]
    base = _public_name(trained.files.name)
    takes_images = format == "merged" and trained.library == "mlx-vlm"
    licence = _licence(trained.files)
    metadata = {
        "library_name": description.library,
        "pipeline_tag": "image-text-to-text" if takes_images else "text-generation",
        "tags": ["mlxtune"],
        **licence,
    }
    if not Path(trained.files.name).exists():  # The Hub accepts only its own names.
        metadata |= {"base_model": base, "base_model_relation": description.relation}
    terms = "The base model's licence applies to it."
    if licence:
        title = licence.get("license_name", licence["license"])
        terms = f"The base model's licence, {_code(title)}, applies to it."
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_code(name.removesuffix('.gguf'))}",
        f"This is {description.what} that was tuned from {_code(base)}, and exported with mlxtune"
        f" {version('mlxtune')}. {terms}",
        "## Use",
        *_usage(trained, format, name),
        "## Training",
        "\n".join(f"- {key}: {_code(str(value))}" for key, value in _settings(trained).items()),
        *_about_prompts(trained),
    ]
    if measured := [*evaluation_paragraphs(trained.stored.path), *findings]:
        paragraphs += ["## Evaluation", *measured]
    return "\n\n".join(paragraphs) + "\n"


def _licence(files: ModelFiles) -> dict[str, str]:
    """Return the entries about the licence in the base model's own card, if it has any."""
    try:
        card = files.folder / "README.md"
        if files.commit and not card.exists():
            with disable_progress_bars():
                card = Path(hf_hub_download(files.name, card.name, revision=files.commit))
        stated = metadata_load(card) or {}
    except Exception:  # The Hub's client passes on errors of its HTTP library.
        stated = {}
    licence = {
        key: stated[key]
        for key in ("license", "license_name", "license_link")
        if isinstance(stated.get(key), str)
    }
    if "license" not in licence:
        notices.inform(
            "licence-unknown",
            f"No licence was found for {files.name}. Before you publish, add it to the card.",
        )
        return {}
    if not licence.get("license_link", "http").startswith("http"):  # A file beside the base.
        file = licence.pop("license_link")
        if files.commit:
            page = f"https://huggingface.co/{files.name}/blob/{files.commit}"
            licence["license_link"] = f"{page}/{file}"
    return licence


def _usage(trained: Trained, format: str, name: str) -> list[str]:
    """Return paragraphs with the commands that run a downloaded copy."""
    output = Path(name) if format.startswith("gguf") else Path()
    paragraphs = ["Download these files, and run the commands in their folder."]
    for purpose, commands in ways_to_run(trained, format, output, Path("Modelfile")).items():
        lines = [f"    {printable(one_line(command))}" for command in commands]
        paragraphs += [f"{purpose}:", "\n".join(lines)]
    return paragraphs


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
