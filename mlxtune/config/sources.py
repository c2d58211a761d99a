"""Turn a file, a mapping and flags into a `Config`, or into an error that says where and why."""

import logging
import os
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mlxtune.config.dialects import Translation, Where, resolve
from mlxtune.config.methods import drop_settings_of_other_objectives
from mlxtune.config.objectives import OBJECTIVE_SETTINGS
from mlxtune.config.schema import Config, Schedule
from mlxtune.config.stored import SHAPE, read_stored
from mlxtune.config.values import Location
from mlxtune.config.yaml_file import Lines, read_yaml
from mlxtune.errors import InputError

log = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


# Keys that decide the same thing. Written side by side, the second wins.
PAIRS = [
    ("iters", "epochs"),
    ("mask_prompt", "train_on"),
    ("data", "hf_dataset"),
    ("warmup_ratio", "warmup_steps"),
]
RIVALS = {**dict(PAIRS), **{b: a for a, b in PAIRS}}
_OPPOSITES = {"resume": "overwrite", "overwrite": "resume"}


def load_config(source: ConfigSource, flags: Mapping[str, Any] | None = None) -> Config:
    """Flags win over the source. A nested flag replaces only the keys that it names."""
    lines: Lines = {}
    if isinstance(source, Config):
        name, written = "config", source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        name, written = "config", dict(source)
    else:
        name, (written, lines) = os.fspath(source), read_yaml(Path(source))
        if not isinstance(written, dict):
            raise InputError(f"{name}:1: expected settings, one `key: value` on each line.")
    above = Translation(flags or {}, lambda *path: f"--{path[0].replace('_', '-')}")
    below = Translation(written, _locator(name, lines), above.values.get("objective"))

    def where(*path: str) -> str:
        flag = above.values.get(path[0])
        is_flag = path[0] in above.values
        if isinstance(flag, dict) and path[1:]:
            is_flag = path[1] in flag or path[0] not in below.values
        return (above if is_flag else below).where(*path)

    values = overlaid(below.values, above.values)
    resolve(values, where, lambda: _supplied(values))
    if "beta" in values or values.keys() & OBJECTIVE_SETTINGS:
        named = values.get("objective") or _supplied(values).get("objective")
        drop_settings_of_other_objectives(values, where, named, below.values.get("objective"))
    config = validated(values, where)
    if not config.trains and not config.test:
        raise InputError(
            f"{where('train')}: with train and test both off there is nothing to do. Turn one on."
        )
    for loser, winner in PAIRS:
        if values.get(loser) and values.get(winner) and not isinstance(source, Config):
            log.warning("%s: %s is ignored, because %s is set.", where(loser), loser, winner)
    return config


def with_default_data(config: Config) -> Config:
    """Name the default data set, unless the config names another."""
    return config if config.names_data else config.model_copy(update={"data": config.data})


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """A key above also wins over another key below that decides the same thing."""
    beaten = {RIVALS.get(key) for key, value in above.items() if value is not None}
    beaten |= {_OPPOSITES.get(key) for key, value in above.items() if value}
    values = {key: value for key, value in below.items() if key not in beaten}
    for key, value in above.items():
        nested = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if nested else value
    return values


def validated(values: Mapping[str, Any], where: Where) -> Config:
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(_explain(e, where) for e in error.errors()[:5])) from None
    _check_together(config, where)
    return config


def _supplied(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings that a stored run or adapter will add to these."""
    run = values.get("adapter_path", Config().adapter_path)
    reopens = values.get("resume") or (values.get("test") and not values.get("train"))
    if reopens and (stored := _stored_at(run)):
        return stored
    adapter = _stored_at(values.get("resume_adapter_file"))
    return {key: value for key, value in adapter.items() if key in SHAPE}


def _stored_at(place: Any) -> Mapping[str, Any]:
    with suppress(ValidationError):  # The error is reported with those of the other settings.
        if place := TypeAdapter(Location).validate_python(place):
            return read_stored(Path(place)) or {}
    return {}


def _locator(name: str, lines: Lines) -> Callable[..., str]:
    lines = {tuple(k.replace("-", "_") for k in path): line for path, line in lines.items()}

    def where(*path: str) -> str:
        known = (path[:n] for n in range(len(path), 0, -1) if path[:n] in lines)
        return next((f"{name}:{lines[place]}" for place in known), name)

    return where


def _explain(error: Any, where: Where) -> str:
    path = [str(part) for part in error["loc"] if part not in ("", "[]", "{}")]
    start = f"{where(*path)}: {'.'.join(path)}"
    if error["type"] == "missing":
        return f"{start} is missing. Add it."
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "model_type":
        reason = "it should be a group of indented `key: value` lines"
    elif error["type"] == "tuple_type":
        reason = "it should be a list, such as [a, b]"
    elif path == ["lr_schedule"]:
        reason += ", or a group with name and arguments. The rate itself is learning_rate"
    return f"{start} is {reprlib.repr(error['input'])}, but {reason[0].lower()}{reason[1:]}."


def _check_together(config: Config, where: Where) -> None:
    if config.epochs and config.streaming:
        raise InputError(f"{where('epochs')}: a stream has no known length. Set iters instead.")
    schedule = config.lr_schedule
    for key in ("warmup_ratio", "warmup_steps"):
        if getattr(config, key) and isinstance(schedule, Schedule) and schedule.warmup:
            raise InputError(f"{where(key)}: {key} and lr_schedule.warmup conflict. Keep one.")
    method = config.method
    if not config.beta and method.rows in ("pairs", "labelled"):
        raise InputError(f"{where('beta')}: beta is 0, but {config.objective} needs more than 0.")
    if config.beta > 1 and method.has_teacher:
        raise InputError(
            f"{where('beta')}: for {config.objective}, beta goes from 0, the forward KL, to 1, the"
            " reverse KL."
        )
    if method.compares_rows and config.batch_size == 1:
        raise InputError(
            f"{where('batch_size')}: {config.objective} compares the rows of a batch, so set"
            " batch_size to 2 or more. A batch is divided as far as memory requires."
        )
    if config.on_policy and config.sft_weight:
        raise InputError(
            f"{where('sft_weight')}: with on_policy, sft_weight would teach the model its own"
            " samples. Keep one."
        )
    if config.resume and config.overwrite:
        raise InputError(f"{where('overwrite')}: resume and overwrite conflict. Keep one.")
    if config.trains and not config.adapter_path:
        raise InputError(f"{where('adapter_path')}: adapter_path is empty. Name a folder.")
