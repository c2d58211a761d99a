"""Complete a config from the run that it resumes or tests, or the adapter that it continues."""

import json
import logging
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
    PATHS,
    SHAPE,
    read_stored,
    same_place,
    settings_file,
)
from mlxtune.errors import InputError, switch
from mlxtune.text import one_line

log = logging.getLogger(__name__)

Reader = Callable[[Path], dict[str, Any] | None]
"""Gives the settings stored with an adapter. Among several ranks, it gives those of the first."""

_OF_THE_PROMPTS = ("chat_template", "chat_template_kwargs", "system_prompt")
_OF_THE_MASKS = ("train_on", "mask_prompt")
# The keys of these groups belong together, so a group that is given replaces the stored one.
_REPLACED_WHOLE = {"lr_schedule", "chat_template_kwargs", "image_processor_kwargs"}


def remembered(config: Config, read: Reader = read_stored) -> Config:
    """What the config sets wins over what is stored, and each difference is named."""
    run = None
    if "run_record" in config.model_fields_set:  # It may be that of another run.
        config = config.model_copy(update={"run_record": RunRecord()})
    if config.adapter_path and (config.resume or not config.trains):
        run = stored_config(Path(config.adapter_path), read)
    if run:
        config = _with_run(config, run)
    adapter = config.resume_adapter_file
    is_new = not run or not _same("resume_adapter_file", run.resume_adapter_file, adapter)
    if config.trains and adapter and is_new:
        config = _with_adapter(config, Path(adapter), read)
    return config


def stored_config(place: Path, read: Reader = read_stored) -> Config | None:
    """The settings that the adapter at `place` was trained with, or None if it has none."""
    values = read(place)
    return None if values is None else validated(values, lambda *_: str(settings_file(place)))


def _with_run(config: Config, run: Config) -> Config:
    file = settings_file(Path(config.adapter_path))
    given = _given(config)
    if run.run_record.began_in_format_1 and given.get("optimizer") == "adamw_torch":
        given["optimizer"] = "adamw"  # That is what torch's names meant when the run began.
    then = {key: value for key, value in _flat(run).items() if key not in OF_THE_COMMAND}
    # A default stays unset, as it was when the run began.
    stored = run.model_dump(mode="json", exclude_defaults=True)
    # Anyone may have written the file, so it cannot give permission to run code.
    if stored.pop("trust_remote_code", False) and "trust_remote_code" not in given:
        allowing = switch("trust_remote_code")
        log.warning("The run trusted the model's own code. Pass %s to allow that.", allowing)
    if run.method.beta not in (None, Config.model_fields["beta"].default):
        stored["beta"] = run.beta
    if "data" in run.model_fields_set:
        stored.setdefault("data", run.data)
    if not config.trains:
        shape = {key: value for key, value in then.items() if key.startswith(SHAPE)}
        for change in _differences(shape, _flat(config, exclude_unset=True)):
            log.warning("The adapter is tested as it was trained, although %s.", change)
        given = {key: value for key, value in given.items() if key not in SHAPE}
    merged = _merged(stored, given, run, run.run_record, str(file))
    log.info("Settings that were not given are those of %s.", file)
    ignored = {loser for loser, winner in PAIRS if getattr(merged, winner)} | {"trust_remote_code"}
    # mlx-lm's file, or an older one of ours, does not tell of every setting.
    ignored |= {k for k in then.keys() & given.keys() - run.model_fields_set if then[k] is not None}
    changes = _differences(then, {k: v for k, v in _flat(merged).items() if k not in ignored})
    if changes and (config.trains or config.test):  # Other commands take such flags for granted.
        notices.warn(
            "settings-differ",
            f"Settings differ from those of the stored run: {'; '.join(changes)}.",
        )
    return merged


def _with_adapter(config: Config, place: Path, read: Reader) -> Config:
    adapter = stored_config(place, read)
    return continuing(config, adapter, str(place)) if adapter else config


def continuing(config: Config, adapter: Config, place: str) -> Config:
    """The config with the base, shape, prompt format and masking of an `adapter` that it continues.

    A conflict in the shape is refused. For the rest, what the config sets wins.
    """
    fixed = ["fine_tune_type"]
    if adapter.fine_tune_type != "full":
        fixed += ["lora_parameters.rank", "lora_parameters.scale"]
    then, now = _flat(adapter), _flat(config, exclude_unset=True)
    if conflicts := [k for k in fixed if k in now and not _same(k, then[k], now[k])]:
        changes = "; ".join(_change(key, then[key], now[key]) for key in conflicts)
        raise InputError(
            f"Cannot continue {place}: {changes}. Leave that out, and the adapter brings its own."
        )
    keys = {*SHAPE, *_OF_THE_PROMPTS, *_OF_THE_MASKS, "model", "revision", "q_bits"}
    if adapter.vision is True:
        keys |= {"vision", "image_processor_kwargs"}
    brought = adapter.model_dump(mode="json", include=keys, exclude_defaults=True)
    brought.get("lora_parameters", {}).pop("dropout", None)
    merged = _merged(brought, _given(config), adapter, _inherited(adapter, config), place)
    if "model" in adapter.model_fields_set and not same_place(adapter.model, merged.model):
        log.warning(
            "%s was trained on %s, and continues on %s.", place, adapter.model, merged.model
        )
    inherited = [key for key in (*_OF_THE_PROMPTS, *_OF_THE_MASKS) if key in brought]
    now = _flat(merged)
    if differences := _differences(then, {key: now[key] for key in inherited}):
        log.warning("Settings differ from those of %s: %s.", place, "; ".join(differences))
    kept = [*fixed, "num_layers", *(k for k in inherited if _same(k, then[k], now[k]))]
    listed = ", ".join(f"{k.removeprefix('lora_parameters.')} {_shown(then[k])}" for k in kept)
    log.info("%s brings its settings: %s.", place, listed)
    return merged


def on_another_base(run: Config, model: str) -> Config:
    """A stored run's settings, for using it on the model that the user names."""
    changes: dict[str, Any] = {"model": model, "allow_changed_base": True}
    if not same_place(run.model, model):
        record = run.run_record.model_copy(update={"base": BaseRecord()})
        changes |= {"revision": None, "run_record": record}
    return run.model_copy(update=changes)


def _given(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True, exclude={"run_record"})


def _inherited(adapter: Config, config: Config) -> RunRecord:
    """What a new run takes over from the record of the adapter that it continues."""
    prompt_format = adapter.run_record.prompt_format
    if "examples" in (config.method.rows, adapter.method.rows):  # Those strings were not joined.
        prompt_format = prompt_format.model_copy(update={"strings_by_objective": False})
    return RunRecord(base=adapter.run_record.base, prompt_format=prompt_format)


def _merged(
    stored: dict[str, Any], given: dict[str, Any], run: Config, record: RunRecord, place: str
) -> Config:
    """The `given` settings over those `stored` by a run, with what still holds of its record."""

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
    values = config.model_dump(mode="json", exclude_unset=exclude_unset, exclude={"run_record"})
    lora = values.pop("lora_parameters", {})
    return values | {f"lora_parameters.{key}": value for key, value in lora.items()}


def _differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        _change(key, then[key], value)
        for key, value in now.items()
        if key in then and not _same(key, then[key], value)
    ]


def _same(key: str, then: Any, now: Any) -> bool:
    if key in PATHS and isinstance(then, str) and isinstance(now, str):
        return same_place(then, now)
    if key == "lora_parameters.keys" and then and now:  # Stored keys are spelled out in full.
        matches = {(a, b) for a in then for b in now if f".{a}".endswith(f".{b}")}
        return {a for a, _ in matches} == set(then) and {b for _, b in matches} == set(now)
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now)
    return bool(then == now)


def _change(key: str, then: Any, now: Any) -> str:
    return f"{key} was {_shown(then)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 200)
