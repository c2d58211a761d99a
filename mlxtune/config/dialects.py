"""Configs as people have them: older names, other tools' names, and slips of the finger."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from mlxtune.config.schema import Config, DataSet, HubSet, LoraParameters, Schedule
from mlxtune.config.values import Count, Number
from mlxtune.errors import InputError, near_miss

log = logging.getLogger(__name__)

Where = Callable[..., str]
"""Says where the key with a given path was written, such as `run.yaml:12`."""


def modernize(values: Mapping[Any, Any], where: Where) -> dict[str, Any]:
    """The same settings under the names that `Config` has, with a notice for each change."""
    result = _known(values, Config, {"lora_layers", "use_dora", "config"}, where, ())
    result.pop("config", None)  # mlx-lm stores the file's own name among the settings.
    if hub := result.pop("hf_dataset", None):
        result["hf_dataset"] = _sets(hub, HubSet, "hf_dataset", where)
    if isinstance(result.get("data"), list | tuple | Mapping):
        result["data"] = _sets(result["data"], DataSet, "data", where)
    if "lora_layers" in result:
        _translate(result, "lora_layers", "num_layers", result.pop("lora_layers"), where)
    if _read(result.pop("use_dora", False), bool, where, "use_dora"):
        _translate(result, "use_dora", "fine_tune_type", "dora", where)
    for key in ("optimizer", "objective"):
        if isinstance(result.get(key), str):
            result[key] = result[key].lower()
    if isinstance(schedule := result.get("lr_schedule"), Mapping):
        result["lr_schedule"] = _known(schedule, Schedule, (), where, ("lr_schedule",))
    if isinstance(lora := result.get("lora_parameters"), Mapping):
        result["lora_parameters"] = _lora(lora, where)
    return result


def _sets(value: Any, schema: type[BaseModel], key: str, where: Where) -> list[Any]:
    """One set or several, each a path alone or a group. Older configs call the path `name`."""
    several = isinstance(value, list | tuple)
    sets = []
    for number, entry in enumerate(value if several else [value]):
        if isinstance(entry, Mapping):
            entry = _known(entry, schema, {"name"}, where, (key, str(number))[: 1 + several])
            if "name" in entry:
                _translate(entry, "name", "path", entry.pop("name"), lambda *_: where(key))
        sets.append({"path": entry} if isinstance(entry, str | os.PathLike) else entry)
    return sets


def _lora(values: Mapping[Any, Any], where: Where) -> dict[str, Any]:
    def inside(*path: str) -> str:
        return where("lora_parameters", *path)

    aliases = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}
    aliases["target_modules"] = "keys"
    lora = _known(values, LoraParameters, {"alpha", *aliases}, where, ("lora_parameters",))
    for old, new in aliases.items():
        if old in lora:
            _translate(lora, old, new, lora.pop(old), inside)
    if "alpha" in lora:
        rank = _read(lora.get("rank", LoraParameters().rank), Count, inside, "rank")
        scale = _read(lora.pop("alpha"), Number, inside, "alpha") / rank
        _translate(lora, "alpha", "scale", scale, inside)
    return lora


def _read(value: Any, kind: Any, where: Where, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{where(key)}: {key}: {error.errors()[0]['msg']}.") from None


def _translate(values: dict[str, Any], old: str, new: str, value: Any, where: Where) -> None:
    if new in values:
        log.warning("%s: %s is ignored, because %s is set.", where(old), old, new)
    else:
        log.warning("%s: %s is read as %s: %s.", where(old), old, new, value)
        values[new] = value


def _known(
    values: Mapping[Any, Any],
    schema: type[BaseModel],
    aliases: Collection[str],
    where: Where,
    parent: tuple[str, ...],
) -> dict[str, Any]:
    """The entries that mean something. As in mlx-lm, an empty value stands for the default."""
    known: dict[str, Any] = {}
    ignored = []
    for written, value in values.items():
        key = str(written).replace("-", "_")
        place = where(*parent, key)
        if key in schema.model_fields or key in aliases:
            if key in known:
                raise InputError(f"{place}: {key} is set twice. Keep one of the two.")
            if key != written:
                log.warning("%s: %s is read as %s.", place, written, key)
            if value is not None:
                known[key] = value
        elif meant := _meant(key, schema, parent):
            raise InputError(f"{place}: {written} is not a setting here. Did you mean {meant}?")
        else:
            ignored.append(key)
    if ignored:
        names = ", ".join(".".join((*parent, key)) for key in ignored)
        log.warning("%s: ignoring unknown settings: %s.", where(*parent, ignored[0]), names)
    return known


def _meant(key: str, schema: type[BaseModel], parent: tuple[str, ...]) -> str | None:
    """The setting that was probably intended, also when it is only indented wrongly."""
    if parent and key in Config.model_fields:
        return f"{key}, without indentation"
    for name, nested in (("lora_parameters", LoraParameters), ("lr_schedule", Schedule)):
        if not parent and key != "name" and key in nested.model_fields:
            return f"{key}, indented under {name}"
    return near_miss(re.sub(r"\W+", "_", key.lower()), schema.model_fields)
