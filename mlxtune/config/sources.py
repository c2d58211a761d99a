"""Turn a file, a mapping and flags into a `Config`, or into an error that says where and why."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mlxtune.config.dialects import Translation, Where, note_ignored, resolve
from mlxtune.config.flags import flag_of
from mlxtune.config.methods import drop_settings_of_other_objectives, will_train
from mlxtune.config.objectives import OBJECTIVE_SETTINGS
from mlxtune.config.schema import UNION_TAGS, Config, Schedule
from mlxtune.config.stored import SHAPE, read_stored
from mlxtune.config.values import Location
from mlxtune.config.yaml_file import Lines, read_yaml
from mlxtune.errors import InputError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


# Keys that decide the same thing. Written side by side, the second wins.
PAIRS = [
    ("iters", "epochs"),
    ("mask_prompt", "train_on"),
    ("data", "hf_dataset"),
    ("warmup_ratio", "warmup_steps"),
]
RIVALS = dict(PAIRS) | {winner: loser for loser, winner in PAIRS}
_OPPOSITES = {"resume": "overwrite", "overwrite": "resume"}
_MOST_ERRORS = 5


def load_config(source: ConfigSource, flags: Mapping[str, Any] | None = None) -> Config:
    """Read the settings of a run that is to be trained or tested.

    Flags win over the source. A nested flag replaces only the keys that it names.
    """
    config, where = _read_config(source, flags or {})
    if not config.trains and not config.test:
        raise InputError(
            f"{where('train')}: with train and test both off there is nothing to do. Turn one on."
        )
    return config


def load_config_for_inference(run: str, source: ConfigSource, flags: Mapping[str, Any]) -> Config:
    """Read settings for using the adapter at `run`, which is neither trained nor tested.

    They are judged by the run's own objective. `remembered` adds the settings that it has stored.
    """
    config, _ = _read_config(source, {**flags, "adapter_path": run, "train": False, "test": False})
    return config


def _read_config(source: ConfigSource, flags: Mapping[str, Any]) -> tuple[Config, Where]:
    """Return the config, and a function that says where each of its settings was written."""
    written, where_in_source = _read_source(source)
    from_flags = Translation(flags, lambda *path: flag_of(path[0]))
    from_source = Translation(written, where_in_source, from_flags.values.get("objective"))

    def where(*path: str) -> str:
        key = path[0]
        is_flag = key in from_flags.values
        if len(path) > 1 and isinstance(from_flags.values.get(key), dict):
            is_flag = path[1] in from_flags.values[key] or key not in from_source.values
        return from_flags.where(*path) if is_flag else from_source.where(*path)

    values = overlaid(from_source.values, from_flags.values)
    resolve(values, where, lambda: _supplied(values))
    if "beta" in values or values.keys() & OBJECTIVE_SETTINGS:
        named = values.get("objective") or _supplied(values).get("objective")
        drop_settings_of_other_objectives(values, where, named, from_source.values.get("objective"))
    config = validated(values, where)
    for loser, winner in PAIRS:
        if values.get(loser) and values.get(winner) and not isinstance(source, Config):
            note_ignored(where(loser), loser, winner)
    if isinstance(source, Config):
        config = config.with_rows(source.given_rows)
    return config, where


def _read_source(source: ConfigSource) -> tuple[Mapping[Any, Any], Where]:
    """Return the settings as they are written, and a function that says where each one is."""
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True), _locator("config", {})
    if isinstance(source, Mapping):
        return dict(source), _locator("config", {})
    name = os.fspath(source)
    written, lines = read_yaml(Path(source))
    if not isinstance(written, dict):
        raise InputError(f"{name}:1: expected settings, one `key: value` on each line.")
    return written, _locator(name, lines)


def with_default_data(config: Config) -> Config:
    """Name the default data set, unless the config names another, or an environment."""
    if config.names_data or config.given_rows is not None or config.has_environment:
        return config
    return config.model_copy(update={"data": config.data})  # This marks it as set.


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of settings, of which those `above` win.

    A key above also wins over another key below that decides the same thing.
    """
    beaten = {RIVALS.get(key) for key, value in above.items() if value is not None}
    beaten |= {_OPPOSITES.get(key) for key, value in above.items() if value}
    values = {key: value for key, value in below.items() if key not in beaten}
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key] = values[key] | value
        else:
            values[key] = value
    return values


def validated(values: Mapping[str, Any], where: Where) -> Config:
    """Make a `Config`, or raise an error that says `where` each wrong value was written."""
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        lines = [_explain(problem, where) for problem in error.errors()[:_MOST_ERRORS]]
        raise InputError("\n".join(lines)) from None
    _check_together(config, where)
    return config


def _supplied(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings that a stored run or adapter will add to these."""
    if values.get("resume") or not will_train(values):
        stored = _stored_at(values.get("adapter_path", Config().adapter_path))
        if stored:
            return stored
    adapter = _stored_at(values.get("resume_adapter_file"))
    return {key: value for key, value in adapter.items() if key in SHAPE}


def _stored_at(written: Any) -> Mapping[str, Any]:
    """Return the settings that are stored at a path which has not been validated yet."""
    try:
        place = TypeAdapter(Location).validate_python(written)
    except ValidationError:
        return {}  # The error is reported with those of the other settings.
    if not place:
        return {}
    return read_stored(Path(place)) or {}


def _locator(name: str, lines: Lines) -> Where:
    """Return a function that gives the line of a key, or of the nearest group around it."""
    lines = {tuple(key.replace("-", "_") for key in path): line for path, line in lines.items()}

    def where(*path: str) -> str:
        while path:
            if path in lines:
                return f"{name}:{lines[path]}"
            path = path[:-1]
        return name

    return where


def _explain(error: Any, where: Where) -> str:
    """Word one of pydantic's errors for someone who has written a config."""
    path = [str(part) for part in error["loc"] if part not in UNION_TAGS]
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
    """Refuse settings that are each valid, but conflict."""
    if config.epochs and config.streaming:
        raise InputError(f"{where('epochs')}: a stream has no known length. Set iters instead.")
    schedule = config.lr_schedule
    for key in ("warmup_ratio", "warmup_steps"):
        if getattr(config, key) and isinstance(schedule, Schedule) and schedule.warmup:
            raise InputError(f"{where(key)}: {key} and lr_schedule.warmup conflict. Keep one.")
    _check_for_the_objective(config, where)
    if config.resume and config.overwrite:
        raise InputError(f"{where('overwrite')}: resume and overwrite conflict. Keep one.")
    if config.trains and not config.adapter_path:
        raise InputError(f"{where('adapter_path')}: adapter_path is empty. Name a folder.")


def _check_for_the_objective(config: Config, where: Where) -> None:
    method = config.method
    if config.is_classifier and method.rows != "examples":
        raise InputError(
            f"{where('classes')}: a classifier learns to answer with its label, which"
            f" {config.objective} does not teach. Use objective: sft, or set classes: null."
        )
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
