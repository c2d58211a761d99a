"""The settings in a run's `adapter_config.json`, whether mlxtune or mlx-lm wrote it."""

import json
import os
from pathlib import Path
from typing import Any

from mlxtune.config.migrations import from_format_1
from mlxtune.config.schema import Config, HubSet, LoraParameters
from mlxtune.errors import InputError, first_line
from mlxtune.places import BEST_FOLDER, SETTINGS_FILE, TEMPLATE_FILE

FORMAT_VERSION = 2
SHAPE = ("fine_tune_type", "num_layers", "lora_parameters", "train_projector")
"""The settings without which an adapter's weights mean nothing."""
SHORT_KEYS = "mlxtune_keys"
"""The `keys` in our own form, where those of `lora_parameters` are whole paths for mlx-vlm."""
BUILT_IN_TEMPLATES = ("chatml", "none")
PATHS = ("model", "data", "chat_template", "resume_adapter_file", "teacher")

# mlx-lm also stores the keys that it ignored, so only those that it acts on are believed.
_OF_MLX_LM = {*SHAPE, "model", "data", "hf_dataset", "mask_prompt"}
_OF_MLX_LM |= {"text_feature", "prompt_feature", "completion_feature", "chat_feature"}
_OF_MLX_LM |= {"max_seq_length", "batch_size", "seed"}
# These say what one command does, and not what the run is.
OF_THE_COMMAND = {"train", "test", "resume", "overwrite", "adapter_path", "allow_changed_base"}


def settings_file(place: Path) -> Path:
    """`place` is a folder with an adapter, or an adapter file in one."""
    is_file = place.is_file() or (place.suffix == ".safetensors" and not place.is_dir())
    return (place.parent if is_file else place) / SETTINGS_FILE


def run_folder(place: Path) -> Path:
    """The folder of the run that saved the adapter at `place`."""
    folder = settings_file(place).parent.resolve()
    is_best = folder.name == BEST_FOLDER and (folder.parent / SETTINGS_FILE).exists()
    return folder.parent if is_best else folder


def read_stored(place: Path) -> dict[str, Any] | None:
    """The settings that are not empty, with paths that hold here. None if there is no file."""
    path = settings_file(place)
    try:
        stored = json.loads(path.read_bytes())
        version, run = stored.get("mlxtune_format_version", FORMAT_VERSION), run_folder(place)
        if version == 1:
            stored = from_format_1(stored, run)
        if version <= FORMAT_VERSION:
            values = _located(_settings(stored, path), stored, run)
            return _with_template(values, [path.parent, run])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check that it can be read.") from None
    except (ValueError, AttributeError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Restore it.") from None
    raise InputError(f"{path} was written by a newer mlxtune. Upgrade to read it.")


def _settings(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    if "peft_type" in stored:
        raise InputError(f"{path} describes an adapter of PEFT's. Name one of mlxtune or mlx-lm.")
    is_ours = "mlxtune_format_version" in stored
    names = Config.model_fields.keys() - OF_THE_COMMAND if is_ours else _OF_MLX_LM
    values = {key: value for key, value in stored.items() if key in names and value is not None}
    if not values.get("data"):
        values.pop("data", None)
    values["num_layers"] = max(stored.get("num_layers", stored.get("lora_layers", -1)), -1)
    values.setdefault("fine_tune_type", "dora" if stored.get("use_dora") else "lora")
    lora = LoraParameters().model_dump() | values.get("lora_parameters", {})
    lora["keys"] = stored.get(SHORT_KEYS, lora["keys"])
    values["lora_parameters"] = {key: lora[key] for key in LoraParameters.model_fields}
    if (hub := values.pop("hf_dataset", None)) and not is_ours:
        sets = hub if isinstance(hub, list) else [hub]
        named = ({"path": entry.get("name")} | entry for entry in sets)
        hub = [
            {k: v for k, v in entry.items() if v and k in HubSet.model_fields} for entry in named
        ]
    if hub:
        values["hf_dataset"] = hub
    if not is_ours:
        values.setdefault("mask_prompt", False)  # That is mlx-lm's default.
    return values


def _located(values: dict[str, Any], stored: dict[str, Any], run: Path) -> dict[str, Any]:
    """A relative path starts where the run was started, which may have moved with the run."""
    written = Path(stored.get("adapter_path") or "/").parts
    is_in_place = written and run.parts[1:][-len(written) :] == written
    homes = [run.parents[len(written) - 1]] if is_in_place else []
    homes += [Path(home)] if (home := stored.get("mlxtune_working_directory")) else []

    def locate(name: str) -> str:
        found = next((home / name for home in homes if (home / name).exists()), None)
        return name if found is None or same_place(str(found), name) else str(found)

    for key in PATHS:
        is_built_in = key == "chat_template" and values.get(key) in BUILT_IN_TEMPLATES
        if values.get(key) and isinstance(values[key], str) and not is_built_in:
            values[key] = locate(values[key])
    for key in ("data", "hf_dataset"):
        if isinstance(values.get(key), list):
            values[key] = [entry | {"path": locate(entry["path"])} for entry in values[key]]
    return values


def _with_template(values: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    """Add the text of the run's chat template to its record."""
    files = [folder / TEMPLATE_FILE for folder in folders if (folder / TEMPLATE_FILE).is_file()]
    if files and "run_record" in values:
        values["run_record"]["prompt_format"]["template"] = files[0].read_text("utf-8-sig")
    return values


def same_place(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
