"""The settings in a run's `adapter_config.json`, whether mlxtune or mlx-lm wrote it."""

import json
import os
from pathlib import Path
from typing import Any

from mlxtune.config.migrations import from_format_1
from mlxtune.config.objectives import SELF
from mlxtune.config.schema import Config, HubSet, LoraParameters
from mlxtune.errors import InputError, first_line
from mlxtune.places import BEST_FOLDER, SETTINGS_FILE, TEMPLATE_FILE

FORMAT_VERSION = 2
SHAPE = ("fine_tune_type", "num_layers", "lora_parameters", "train_projector")
"""The settings without which an adapter's weights mean nothing."""
SHORT_KEYS = "mlxtune_keys"
"""The `keys` in our own form, where those of `lora_parameters` are whole paths for mlx-vlm."""
VALIDATION_ROWS_FILE = "validation_rows.jsonl"
"""Where a run keeps the rows that it validates on, if they were passed from Python."""
BUILT_IN_TEMPLATES = ("chatml", "none")
PATHS = ("model", "data", "chat_template", "resume_adapter_file", "teacher")

# mlx-lm also stores the keys that it ignored, so only those that it acts on are believed.
_OF_MLX_LM = {
    *SHAPE,
    "model",
    "data",
    "hf_dataset",
    "mask_prompt",
    "text_feature",
    "prompt_feature",
    "completion_feature",
    "chat_feature",
    "max_seq_length",
    "batch_size",
    "seed",
}
# These say what one command does, and not what the run is.
OF_THE_COMMAND = {"train", "test", "resume", "overwrite", "adapter_path", "allow_changed_base"}


def settings_file(place: Path) -> Path:
    """Return the path of an adapter's settings, given its folder or its file."""
    is_file = place.is_file() or (place.suffix == ".safetensors" and not place.is_dir())
    return (place.parent if is_file else place) / SETTINGS_FILE


def run_folder(place: Path) -> Path:
    """Return the folder of the run that saved the adapter at `place`."""
    folder = settings_file(place).parent.resolve()
    is_best = folder.name == BEST_FOLDER and (folder.parent / SETTINGS_FILE).exists()
    return folder.parent if is_best else folder


def read_stored(place: Path) -> dict[str, Any] | None:
    """Return the settings that are stored with an adapter, or None if it has no such file.

    Empty ones are left out, and paths are made to hold from the working directory.
    """
    path = settings_file(place)
    try:
        stored = json.loads(path.read_bytes())
        version = stored.get("mlxtune_format_version", FORMAT_VERSION)
        run = run_folder(place)
        if version == 1:
            stored = from_format_1(stored, run)
        if version <= FORMAT_VERSION:
            values = _with_paths_located(_settings_among(stored, path), stored, run)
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


def _settings_among(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Pick out the entries that are settings of the run, under the names that `Config` has."""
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
    hub_sets = values.pop("hf_dataset", None)
    if hub_sets:
        values["hf_dataset"] = hub_sets if is_ours else _hub_sets_of_mlx_lm(hub_sets)
    if not is_ours:
        values.setdefault("mask_prompt", False)  # That is mlx-lm's default.
    return values


def _hub_sets_of_mlx_lm(stored: Any) -> list[dict[str, Any]]:
    """Convert mlx-lm's `hf_dataset`, which is one set or a list, and may call a path `name`."""
    entries = stored if isinstance(stored, list) else [stored]
    hub_sets = []
    for entry in entries:
        entry = {"path": entry.get("name")} | entry
        hub_sets.append(
            {key: value for key, value in entry.items() if value and key in HubSet.model_fields}
        )
    return hub_sets


def _working_directories(stored: dict[str, Any], run: Path) -> list[Path]:
    """Return the folders in which the run may have been started, the likelier one first."""
    folders = []
    # If the run's folder still ends in the adapter_path that it was given, all has moved together.
    written = Path(stored.get("adapter_path") or "/").parts
    if written and run.parts[1:][-len(written) :] == written:
        folders.append(run.parents[len(written) - 1])
    if stored.get("mlxtune_working_directory"):
        folders.append(Path(stored["mlxtune_working_directory"]))
    return folders


def _with_paths_located(
    values: dict[str, Any], stored: dict[str, Any], run: Path
) -> dict[str, Any]:
    """Make relative paths hold from here. They start in the folder where the run was started."""
    folders = _working_directories(stored, run)

    def locate(name: str) -> str:
        for folder in folders:
            if (folder / name).exists():
                found = str(folder / name)
                return name if same_place(found, name) else found
        return name

    for key in PATHS:
        if values.get(key) and is_path(key, values[key]):
            values[key] = locate(values[key])
    for key in ("data", "hf_dataset"):
        if isinstance(values.get(key), list):
            values[key] = [entry | {"path": locate(entry["path"])} for entry in values[key]]
    return values


def is_path(key: str, value: Any) -> bool:
    """Tell whether a setting's value is a path, and not the name of something built in."""
    built_in = {"chat_template": BUILT_IN_TEMPLATES, "teacher": (SELF,)}.get(key, ())
    return key in PATHS and isinstance(value, str) and value not in built_in


def _with_template(values: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    """Add the text of the run's chat template to its record."""
    files = [folder / TEMPLATE_FILE for folder in folders if (folder / TEMPLATE_FILE).is_file()]
    if files and "run_record" in values:
        values["run_record"]["prompt_format"]["template"] = files[0].read_text("utf-8-sig")
    return values


def same_place(first: str, second: str) -> bool:
    """Tell whether two paths lead to the same file or folder, which need not exist."""
    return os.path.realpath(first) == os.path.realpath(second)
