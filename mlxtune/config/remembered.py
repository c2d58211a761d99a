"""Complete a config from the run that it resumes or tests, or the adapter that it continues."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.config.record import BaseRecord, FormatRecord, RunRecord
from mlxtune.config.schema import Config
from mlxtune.config.sources import PAIRS, overlaid, validated
from mlxtune.config.stored import (
    BUILT_IN_TEMPLATES,
    OF_THE_COMMAND,
    SHAPE,
    VALIDATION_ROWS_FILE,
    is_path,
    read_stored,
    run_folder,
    same_place,
    settings_file,
)
from mlxtune.errors import InputError, as_option
from mlxtune.text import one_line

Reader = Callable[[Path], dict[str, Any] | None]
"""Gives the settings stored with an adapter. Among several ranks, it gives those of the first."""

_OF_THE_PROMPTS = ("chat_template", "chat_template_kwargs", "system_prompt")
_OF_THE_MASKS = ("train_on", "mask_prompt")
# The keys of these groups belong together, so a group that is given replaces the stored one.
_REPLACED_WHOLE = {"lr_schedule", "chat_template_kwargs", "image_processor_kwargs"}


def remembered(config: Config, read: Reader = read_stored) -> Config:
    """Add the stored settings of the run that a config reopens, or the adapter that it continues.

    What the config sets wins over what is stored, and each difference is named.
    """
    return _with_stored_settings(config, read).with_rows(config.given_rows)


def _with_stored_settings(config: Config, read: Reader) -> Config:
    run = None
    if "run_record" in config.model_fields_set:  # It may be that of another run.
        config = config.model_copy(update={"run_record": RunRecord()})
    if config.adapter_path and (config.resume or not config.trains):
        run = stored_config(Path(config.adapter_path), read)
    if run:
        config = _with_run(config, run)
    place = config.resume_adapter_file
    if not config.trains or not place:
        return config
    if run and _same("resume_adapter_file", run.resume_adapter_file, place):
        return config  # The run has taken over the adapter's settings already.
    adapter = stored_config(Path(place), read)
    return continuing(config, adapter, str(Path(place))) if adapter else config


def stored_config(place: Path, read: Reader = read_stored) -> Config | None:
    """Return the settings that the adapter at `place` was trained with, or None if it has none."""
    values = read(place)
    if values is None:
        return None
    return validated(values, lambda *_: str(settings_file(place)))


def _with_run(config: Config, run: Config) -> Config:
    """Complete a config from the stored `run` that it resumes, tests or uses."""
    file = settings_file(Path(config.adapter_path))
    given = _given(config)
    if run.run_record.began_in_format_1 and given.get("optimizer") == "adamw_torch":
        given["optimizer"] = "adamw"  # That is what torch's names meant when the run began.
    if given.get("classes") == "auto" and run.classes:
        del given["classes"]  # The run has found them.
    stored = _chosen_by(run)
    # Anyone may have written the file, so it cannot give permission to run code.
    was_trusted = stored.pop("trust_remote_code", False)
    if was_trusted and "trust_remote_code" not in given:
        allowing = as_option("trust_remote_code")
        notices.warn(
            "trust-not-inherited",
            f"The run trusted the model's own code. Pass {allowing} to allow that.",
        )
    if not config.trains:
        shape = {key: value for key, value in _flat(run).items() if key.startswith(SHAPE)}
        for change in _differences(shape, _flat(config, exclude_unset=True)):
            notices.warn(
                "shape-differs", f"The adapter is tested as it was trained, although {change}."
            )
        given = {key: value for key, value in given.items() if key not in SHAPE}
    merged = _merged(stored, given, run, run.run_record, str(file))
    notices.inform("settings-remembered", f"Settings that were not given are those of {file}.")
    if config.trains or config.test:  # Other commands take such flags for granted.
        _note_changes_to_run(run, merged, given)
    kept_rows = run_folder(Path(config.adapter_path)) / VALIDATION_ROWS_FILE
    if not config.trains and not merged.names_data and kept_rows.is_file():
        return merged.model_copy(update={"data": str(kept_rows)})
    return merged


def _chosen_by(run: Config) -> dict[str, Any]:
    """Return the settings that a run has chosen. A default stays unset, as it was at the start."""
    chosen = run.model_dump(mode="json", exclude_defaults=True)
    # The objective's own default would replace a beta that equals the field's.
    if run.method.beta not in (None, Config.model_fields["beta"].default):
        chosen["beta"] = run.beta
    if "data" in run.model_fields_set:
        chosen.setdefault("data", run.data)
    return chosen


def _note_changes_to_run(run: Config, merged: Config, given: dict[str, Any]) -> None:
    before = _flat(run)
    ignored = {*OF_THE_COMMAND, "trust_remote_code"}
    ignored |= {loser for loser, winner in PAIRS if getattr(merged, winner)}
    # mlx-lm's file, or an older one of ours, does not tell of every setting.
    untold = given.keys() - run.model_fields_set
    ignored |= {key for key in untold if before.get(key) is not None}
    after = {key: value for key, value in _flat(merged).items() if key not in ignored}
    changes = _differences(before, after)
    if changes:
        notices.warn(
            "settings-differ",
            f"Settings differ from those of the stored run: {'; '.join(changes)}.",
        )


def continuing(config: Config, adapter: Config, place: str) -> Config:
    """Give a config the base, shape, prompt format and masking of the `adapter` that it continues.

    A conflict in the shape is refused. For the rest, what the config sets wins.
    """
    fixed = ["fine_tune_type"]
    if adapter.fine_tune_type != "full":
        fixed += ["lora_parameters.rank", "lora_parameters.scale"]
    before = _flat(adapter)
    given = _flat(config, exclude_unset=True)
    conflicts = _differences(before, {key: given[key] for key in fixed if key in given})
    if conflicts:
        raise InputError(
            f"Cannot continue {place}: {'; '.join(conflicts)}. Leave that out, and the adapter"
            " brings its own."
        )

    brought = _brought_by(adapter)
    if adapter.classes and config.method.rows == "examples":
        brought["classes"] = adapter.classes
    merged = _merged(brought, _given(config), adapter, _inherited_record(adapter, config), place)
    if "model" in adapter.model_fields_set and not same_place(adapter.model, merged.model):
        notices.warn(
            "base-differs",
            f"{place} was trained on {adapter.model}, and continues on {merged.model}.",
        )
    after = _flat(merged)
    inherited = [key for key in (*_OF_THE_PROMPTS, *_OF_THE_MASKS) if key in brought]
    changes = _differences(before, {key: after[key] for key in inherited})
    if changes:
        notices.warn(
            "adapter-settings-differ",
            f"Settings differ from those of {place}: {'; '.join(changes)}.",
        )
    unchanged = [key for key in inherited if _same(key, before[key], after[key])]
    listed = ", ".join(
        f"{key.removeprefix('lora_parameters.')} {_shown(before[key])}"
        for key in [*fixed, "num_layers", *unchanged]
    )
    notices.inform("settings-remembered", f"{place} brings its settings: {listed}.")
    return merged.with_rows(config.given_rows)


def _brought_by(adapter: Config) -> dict[str, Any]:
    """Return the settings that an adapter passes on to a run that continues it."""
    keys = {*SHAPE, *_OF_THE_PROMPTS, *_OF_THE_MASKS, "model", "revision", "q_bits"}
    if adapter.vision is True:
        keys |= {"vision", "image_processor_kwargs"}
    brought = adapter.model_dump(mode="json", include=keys, exclude_defaults=True)
    brought.get("lora_parameters", {}).pop("dropout", None)
    return brought


def on_another_base(run: Config, model: str) -> Config:
    """Return a stored run's settings, for using it on the model that the user names."""
    changes: dict[str, Any] = {"model": model, "allow_changed_base": True}
    if not same_place(run.model, model):
        record = run.run_record.model_copy(update={"base": BaseRecord()})
        changes |= {"revision": None, "run_record": record}
    return run.model_copy(update=changes)


def _given(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True, exclude={"run_record"})


def _inherited_record(adapter: Config, config: Config) -> RunRecord:
    """Return what a new run takes over from the record of the adapter that it continues."""
    prompt_format = adapter.run_record.prompt_format
    if "examples" in (config.method.rows, adapter.method.rows):  # Those strings were not joined.
        prompt_format = prompt_format.model_copy(update={"strings_by_objective": False})
    return RunRecord(base=adapter.run_record.base, prompt_format=prompt_format)


def _merged(
    stored: dict[str, Any], given: dict[str, Any], run: Config, record: RunRecord, place: str
) -> Config:
    """Lay the `given` settings over the `stored` ones, and keep what still holds of the record."""

    def differs(key: str) -> bool:
        return key in given and not _same(key, getattr(run, key), given[key])

    dropped = given.keys() & _REPLACED_WHOLE
    if differs("model") or differs("revision"):
        dropped.add("revision")
        record = record.model_copy(update={"base": BaseRecord()})
    if differs("teacher"):
        record = record.model_copy(update={"teacher_commit": None})
    if differs("chat_template") and given["chat_template"] in (None, *BUILT_IN_TEMPLATES):
        record = record.model_copy(update={"prompt_format": FormatRecord()})
    elif given.get("chat_template") not in (None, *BUILT_IN_TEMPLATES):  # The file is read anew.
        prompt_format = record.prompt_format.model_copy(update={"template": None})
        record = record.model_copy(update={"prompt_format": prompt_format})
    kept = {key: value for key, value in stored.items() if key not in dropped}
    return validated(overlaid(kept, given) | {"run_record": record}, lambda *_: place)


def _flat(config: Config, exclude_unset: bool = False) -> dict[str, Any]:
    """Return the settings with a key of its own, such as `lora_parameters.rank`, for each one."""
    values = config.model_dump(mode="json", exclude_unset=exclude_unset, exclude={"run_record"})
    lora = values.pop("lora_parameters", {})
    return values | {f"lora_parameters.{key}": value for key, value in lora.items()}


def _differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Describe each setting that both have, with different values."""
    return [
        f"{key} was {_shown(before[key])} and is now {_shown(value)}"
        for key, value in after.items()
        if key in before and not _same(key, before[key], value)
    ]


def _same(key: str, before: Any, after: Any) -> bool:
    """Tell whether two values of a setting mean the same."""
    if is_path(key, before) and is_path(key, after):
        return same_place(before, after)
    if key == "lora_parameters.keys" and before and after:
        return _name_the_same_layers(before, after)
    if isinstance(before, float) and isinstance(after, float):
        return math.isclose(before, after)
    return bool(before == after)


def _name_the_same_layers(stored: list[str], given: list[str]) -> bool:
    """Compare stored keys, which are spelled out in full, with given ones, which may be endings."""
    matches = [
        (full, ending) for full in stored for ending in given if f".{full}".endswith(f".{ending}")
    ]
    matched_stored = {full for full, _ in matches}
    matched_given = {ending for _, ending in matches}
    return matched_stored == set(stored) and matched_given == set(given)


def _shown(value: Any) -> str:
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 200)
