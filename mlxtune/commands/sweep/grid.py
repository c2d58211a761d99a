"""Turn `--grid` into candidates, and refuse a grid whose losses would not compare."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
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
_EXAMPLE = "learning_rate=1e-5,1e-4"


@dataclass(frozen=True)
class Candidate:
    """One combination of the grid's values, which its `name` lists.

    `iters` is the length of its whole run. Its validation loss is that of the `objective`, which is
    a name and settings. `validation_set` is a fingerprint of the rows that it would be validated on
    if it began now.
    """

    name: str
    config: Config
    iters: int
    objective: tuple[str, Any]
    validation_set: str

    @property
    def folder(self) -> Path:
        return Path(self.config.adapter_path)


def candidates(
    source: ConfigSource, flags: Mapping[str, Any], grid: Sequence[str]
) -> list[Candidate]:
    """Make a candidate for each combination, with a folder under the config's `adapter_path`."""
    axes = _axes(grid)
    home = Path(load_config(source, flags).adapter_path)
    found: list[Candidate] = []
    for number, values in enumerate(itertools.product(*axes.values()), 1):
        point = dict(zip(axes, values, strict=True))
        name = " ".join(f"{key}={yaml_value(value)}" for key, value in point.items())
        safe_name = re.sub(r"[^A-Za-z0-9.=+-]+", "_", name)[:80]
        folder = home / f"{number}-{safe_name}"
        own = {"adapter_path": str(folder), "train": True, "resume": False, "overwrite": False}
        config = load_config(source, overlaid(_with_point(flags, point), own))
        candidate = _candidate(name, with_default_data(config))
        if found:
            _check_is_comparable(candidate, found[0], axes)
        found.append(candidate)
    return found


def _check_is_comparable(later: Candidate, first: Candidate, keys: Collection[str]) -> None:
    if later.objective != first.objective:
        changed = "the objective"
    elif later.validation_set != first.validation_set:
        changed = "the validation rows or their tokens"
    else:
        return
    message = (
        f"--grid: {later.name} changes {changed}, so its loss would not compare with that of"
        f" {first.name}. Train the two with mlxtune lora, and compare them with mlxtune eval."
    )
    if "batch_size" in keys:
        message += " For batch_size, val_batches: -1 mends this."
    raise InputError(message)


def validation_set_of_started(candidate: Candidate) -> str:
    """Return the fingerprint of the validation set in a candidate's checkpoint.

    It raises if the model or the rows differ from those that the candidate has trained on.
    """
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
    """Return the values to try for each key."""
    axes: dict[str, list[Any]] = {}
    for entry in grid:
        key, _, written = entry.partition("=")
        key = key.strip().replace("-", "_")
        values, _ = parse_yaml(f"[{written}]", f"--grid {key}")
        if not key or not values or not isinstance(values, list):
            raise InputError(f"--grid: {entry} should be a key and its values, as in {_EXAMPLE}.")
        if key in OF_THE_COMMAND:
            raise InputError(f"--grid: a sweep sets {key} itself. Leave it out of the grid.")
        distinct = {repr(value) for value in values}
        if key in axes or len(distinct) < len(values):
            raise InputError(f"--grid: {key}, or one of its values, is given twice. Keep one.")
        axes[key] = values
    total = math.prod(len(values) for values in axes.values())
    if total > _MOST_CANDIDATES:
        raise InputError(
            f"--grid has {total:,} combinations, and the limit is {_MOST_CANDIDATES}. Try fewer."
        )
    return axes


def _with_point(flags: Mapping[str, Any], point: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lay a combination over the flags. A key such as `lora_parameters.scale` is a nested one."""
    for key, value in point.items():
        *groups, name = key.split(".")
        nested = {name: value}
        for group in reversed(groups):
            nested = {group: nested}
        flags = overlaid(flags, nested)
    return flags


def _candidate(name: str, config: Config) -> Candidate:
    """Check that a config can be trained and validated, and read its rows."""
    whole = with_optimizer_chosen(remembered(config))
    build_optimizer(whole)  # This refuses arguments that the optimizer does not take.
    data = load_splits(whole, ModelFiles.of(whole), gives_notes=False)
    if not data.valid:
        raise InputError(
            "A sweep compares validation losses, and there is no validation set. Set"
            " valid_fraction: 0.1 to hold out a tenth of the rows."
        )
    objective = data.encoder.objective
    return Candidate(
        name=name,
        config=config,
        iters=data.completed(whole).iters,
        objective=(objective.name, objective.settings),
        validation_set=data.valid.fingerprint(),
    )
