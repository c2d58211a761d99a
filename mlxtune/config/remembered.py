"""Complete a config from the run that it resumes or tests, or the adapter that it continues."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxtune.config.schema import Config
from mlxtune.config.sources import PAIRS, overlaid, validated
from mlxtune.config.stored import (
    OF_THE_COMMAND,
    PATHS,
    SHAPE,
    read_stored,
    same_place,
    settings_file,
)
from mlxtune.errors import InputError, switch

log = logging.getLogger(__name__)

Reader = Callable[[Path], dict[str, Any] | None]
"""Gives the settings stored with an adapter. Among several ranks, it gives those of the first."""


def remembered(config: Config, read: Reader = read_stored) -> Config:
    """What the config sets wins over what is stored, and each difference is named."""
    run = None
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
    given = config.model_dump(mode="json", exclude_unset=True)
    then = {key: value for key, value in _flat(run).items() if key not in OF_THE_COMMAND}
    # A default stays unset, as it was when the run began.
    stored = run.model_dump(mode="json", exclude_defaults=True)
    # Anyone may have written the file, so it cannot give permission to run code.
    if stored.pop("trust_remote_code", False) and "trust_remote_code" not in given:
        allowing = switch("trust_remote_code")
        log.warning("The run trusted the model's own code. Pass %s to allow that.", allowing)
    if run.objective in ("grpo", "distill"):  # Their default differs.
        stored["beta"] = run.beta
    if "data" in run.model_fields_set:
        stored.setdefault("data", run.data)
    if not config.trains:
        shape = {key: value for key, value in then.items() if key.startswith(SHAPE)}
        for change in _differences(shape, _flat(config, exclude_unset=True)):
            log.warning("The adapter is tested as it was trained, although %s.", change)
        given = {key: value for key, value in given.items() if key not in SHAPE}
    # The keys of these groups belong together, so a group that is given replaces the stored one.
    for key in given.keys() & {"lr_schedule", "chat_template_kwargs", "image_processor_kwargs"}:
        stored.pop(key, None)
    merged = validated(overlaid(stored, given), lambda *_: str(file))
    log.info("Settings that were not given are those of %s.", file)
    ignored = {loser for loser, winner in PAIRS if getattr(merged, winner)} | {"trust_remote_code"}
    # mlx-lm's file, or an older one of ours, does not tell of every setting.
    ignored |= {k for k in then.keys() & given.keys() - run.model_fields_set if then[k] is not None}
    if changes := _differences(then, {k: v for k, v in _flat(merged).items() if k not in ignored}):
        log.warning("Settings differ from those of the stored run: %s.", "; ".join(changes))
    return merged


def _with_adapter(config: Config, place: Path, read: Reader) -> Config:
    adapter = stored_config(place, read)
    if not adapter:
        if place.exists() and config.fine_tune_type != "full":
            log.warning(
                "There is no %s, so the adapter's scale is not known. It continues at scale %g."
                " If it was trained at another, set that in lora_parameters.",
                settings_file(place),
                config.lora_parameters.scale,
            )
        return config
    return continuing(config, adapter, str(place))


def continuing(config: Config, adapter: Config, place: str) -> Config:
    """The config with the shape of an `adapter` that it trains further. A conflict is refused."""
    fixed = ["fine_tune_type"]
    if adapter.fine_tune_type != "full":
        fixed += ["lora_parameters.rank", "lora_parameters.scale"]
    then, now = _flat(adapter), _flat(config, exclude_unset=True)
    if conflicts := [k for k in fixed if k in now and not _same(k, then[k], now[k])]:
        changes = "; ".join(_change(key, then[key], now[key]) for key in conflicts)
        raise InputError(
            f"Cannot continue {place}: {changes}. Leave that out, and the adapter brings its own."
        )
    keys = {*SHAPE, "model", "q_bits"}
    if adapter.vision is True:
        keys |= {"vision", "image_processor_kwargs"}
    brought = adapter.model_dump(mode="json", include=keys, exclude_defaults=True)
    brought.get("lora_parameters", {}).pop("dropout", None)
    values = overlaid(brought, config.model_dump(mode="json", exclude_unset=True))
    merged = validated(values, lambda *_: place)
    if "model" in adapter.model_fields_set and not same_place(adapter.model, merged.model):
        log.warning(
            "%s was trained on %s, and continues on %s.", place, adapter.model, merged.model
        )
    shape = ", ".join(f"{key} {then[key]}" for key in [*fixed, "num_layers"])
    log.info("%s brings its settings: %s.", place, shape.replace("lora_parameters.", ""))
    return merged


def _flat(config: Config, exclude_unset: bool = False) -> dict[str, Any]:
    values = config.model_dump(mode="json", exclude_unset=exclude_unset)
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
    old, new = (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in (then, now))
    return f"{key} was {old} and is now {new}"
