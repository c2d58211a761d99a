"""Turn `--grid` into candidates, and refuse a grid whose losses would not compare."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxtune.config import Config, ConfigSource, load_config
from mlxtune.config.remembered import remembered
from mlxtune.config.sources import overlaid, with_default_data
from mlxtune.config.stored import OF_THE_COMMAND
from mlxtune.config.yaml_file import parse_yaml, yaml_value
from mlxtune.data.splits import load_splits
from mlxtune.errors import InputError
from mlxtune.model.files import ModelFiles
from mlxtune.rl.rollouts import data_fingerprint
from mlxtune.session import checkpoint
from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.optimizer import build_optimizer, with_optimizer_chosen

_MOST_CANDIDATES = 100
_ROWS = "the validation rows or their tokens"
_EXAMPLE = "learning_rate=1e-5,1e-4"


@dataclass(frozen=True)
class Candidate:
    """`name` gives its values in the grid. `iters` is the length of its whole run.

    `validation_set` is a fingerprint of the rows that it would be validated on if it began now.
    """

    name: str
    config: Config
    iters: int
    validation_set: str

    @property
    def folder(self) -> Path:
        return Path(self.config.adapter_path)


def candidates(
    source: ConfigSource, flags: Mapping[str, Any], grid: Sequence[str]
) -> list[Candidate]:
    """Each gets a folder under the config's `adapter_path`."""
    axes, home = _axes(grid), Path(load_config(source, flags).adapter_path)
    found: list[Candidate] = []
    for number, values in enumerate(itertools.product(*axes.values()), 1):
        point = dict(zip(axes, values, strict=True))
        name = " ".join(f"{key}={yaml_value(value)}" for key, value in point.items())
        folder = home / f"{number}-{re.sub(r'[^A-Za-z0-9.=+-]+', '_', name)[:80]}"
        own = {"adapter_path": str(folder), "train": True, "resume": False, "overwrite": False}
        config = load_config(source, overlaid(_with_point(flags, point), own))
        config = with_default_data(config)
        iters, yardstick = _checked(config)
        if not found:
            first = yardstick
        elif differing := [key for key in first if first[key] != yardstick[key]]:
            raise InputError(
                f"--grid: {name} changes {differing[0]}, so its loss would not compare with that of"
                f" {found[0].name}. Train the two with mlxtune lora, and compare them with mlxtune"
                " eval." + " For batch_size, val_batches: -1 mends this." * ("batch_size" in axes)
            )
        found.append(Candidate(name, config, iters, yardstick[_ROWS]))
    return found


def validation_set_of_started(candidate: Candidate) -> str:
    """Raises if the model or the rows are no longer those that the candidate has trained on."""
    stored = Checkpoint.open(candidate.folder / checkpoint.FILE)
    config = remembered(candidate.config.model_copy(update={"resume": True}))
    data = load_splits(config, ModelFiles.of(config), gives_notes=False)
    known = stored.state["progress"]["validation_set"]
    if data_fingerprint(config, data, stored.done) != stored.state["data"]:
        raise InputError("The training data has changed since the sweep began.")
    if data.valid.fingerprint() != known:
        raise InputError("The validation set has changed since the sweep began.")
    return known


def _axes(grid: Sequence[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for entry in grid:
        key, _, written = entry.partition("=")
        key = key.strip().replace("-", "_")
        values = parse_yaml(f"[{written}]", f"--grid {key}")[0]
        if not key or not values or not isinstance(values, list):
            raise InputError(f"--grid: {entry} should be a key and its values, as in {_EXAMPLE}.")
        if key in OF_THE_COMMAND:
            raise InputError(f"--grid: a sweep sets {key} itself. Leave it out of the grid.")
        if key in axes or len({*map(repr, values)}) < len(values):
            raise InputError(f"--grid: {key}, or one of its values, is given twice. Keep one.")
        axes[key] = values
    if (total := math.prod(map(len, axes.values()))) > _MOST_CANDIDATES:
        raise InputError(
            f"--grid has {total:,} combinations, and the limit is {_MOST_CANDIDATES}. Try fewer."
        )
    return axes


def _with_point(flags: Mapping[str, Any], point: Mapping[str, Any]) -> Mapping[str, Any]:
    """A key with dots, such as `lora_parameters.scale`, names a setting within a group."""
    for key, value in point.items():
        *groups, name = key.split(".")
        nested = {name: value}
        for group in reversed(groups):
            nested = {group: nested}
        flags = overlaid(flags, nested)
    return flags


def _checked(config: Config) -> tuple[int, dict[str, Any]]:
    """Returns the run's iterations, and all that its validation loss is measured with."""
    config = with_optimizer_chosen(remembered(config))
    build_optimizer(config)
    data = load_splits(config, ModelFiles.of(config), gives_notes=False)
    if not data.valid:
        raise InputError(
            "A sweep compares validation losses, and there is no validation set. Set"
            " valid_fraction: 0.1 to hold out a tenth of the rows."
        )
    objective = data.encoder.objective
    yardstick = {
        "the objective": (objective.name, objective.settings),
        _ROWS: data.valid.fingerprint(),
    }
    return data.completed(config).iters, yardstick
