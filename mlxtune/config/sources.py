"""Turn a file, a mapping and flags into a `Config`, or into an error that says where and why."""

import logging
import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mlxtune.config.dialects import Where, modernize
from mlxtune.config.schema import Config
from mlxtune.config.yaml_file import Lines, read_yaml
from mlxtune.errors import InputError

log = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


# A flag also wins over another key of the file that decides the same thing.
_PAIRS = [
    ("iters", "epochs"),
    ("mask_prompt", "train_on"),
    ("data", "hf_dataset"),
    ("resume", "overwrite"),
]
_RIVALS = [*_PAIRS, *((b, a) for a, b in _PAIRS)]


def load_config(source: ConfigSource, flags: Mapping[str, Any] | None = None) -> Config:
    """Flags win over the source. A nested flag replaces only the keys that it names."""
    flags = flags or {}
    lines: Lines = {}
    if isinstance(source, Config):
        name, values = "config", source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        name, values = "config", dict(source)
    else:
        name, (values, lines) = os.fspath(source), read_yaml(Path(source))
        if not isinstance(values, dict):
            raise InputError(f"{name}:1: expected settings, one `key: value` on each line.")

    in_source = _locator(name, lines)

    def where(*path: str) -> str:
        return f"--{path[0].replace('_', '-')}" if path[0] in flags else in_source(*path)

    values = modernize(values, in_source)
    for flag, rival in _RIVALS:
        if flag in flags:
            values.pop(rival, None)
    for key, value in modernize(flags, where).items():
        nested = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if nested else value
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(_explain(e, where) for e in error.errors()[:5])) from None
    _check_together(config, where)
    for loser, winner in _PAIRS[:3]:
        if values.get(loser) and values.get(winner) and not isinstance(source, Config):
            log.warning("%s: %s is ignored, because %s is set.", where(loser), loser, winner)
    return config


def _locator(name: str, lines: Lines) -> Callable[..., str]:
    lines = {tuple(k.replace("-", "_") for k in path): line for path, line in lines.items()}

    def where(*path: str) -> str:
        known = (path[:n] for n in range(len(path), 0, -1) if path[:n] in lines)
        return next((f"{name}:{lines[place]}" for place in known), name)

    return where


def _explain(error: Any, where: Where) -> str:
    path = [str(part) for part in error["loc"] if part not in ("", "[]")]
    start = f"{where(*path)}: {'.'.join(path)}"
    if error["type"] == "missing":
        return f"{start} is missing. Add it."
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "model_type":
        reason = "it should be a group of indented `key: value` lines"
    elif error["type"] == "tuple_type":
        reason = "it should be a list, such as [a, b]"
    return f"{start} is {reprlib.repr(error['input'])}, but {reason[0].lower()}{reason[1:]}."


def _check_together(config: Config, where: Where) -> None:
    if not config.trains and not config.test:
        raise InputError(
            f"{where('train')}: with train and test both off there is nothing to do. Turn one on."
        )
    if config.epochs and config.streaming:
        raise InputError(f"{where('epochs')}: a stream has no known length. Set iters instead.")
    if config.resume and config.overwrite:
        raise InputError(f"{where('overwrite')}: resume and overwrite conflict. Keep one.")
    if config.trains and not config.adapter_path:
        raise InputError(f"{where('adapter_path')}: adapter_path is empty. Name a folder.")
