"""All that an exact resume needs, in one file that is replaced atomically.

Row order, the schedule and dropout are functions of the seed and the counts stored here, so no
generator's state is stored.
"""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune.config import Config
from mlxtune.engine import Plan
from mlxtune.engine.trees import Arrays, trainable
from mlxtune.errors import InputError, first_line
from mlxtune.model.adapters import StoredWeights
from mlxtune.run import checksums
from mlxtune.run.divergence import Divergence
from mlxtune.run.updates import MASTER, Updater

FORMAT_VERSION = 3
_FIRST_WITH_CHECKSUM = 3
FILE = "checkpoint.safetensors"
_IDENTITY_OF_FORMAT_1 = {"group_by_length": False, "objective": "sft"}


@dataclass
class Progress:
    """How far a run has come.

    `validation_set` (a fingerprint) and `beta` are what its losses were measured with.
    `validated_updates` is how many updates had been made at the last validation.
    """

    done: int = 0
    finished: bool = False
    skips_in_a_row: int = 0
    validated_at: int | None = None
    best_loss: float | None = None
    best_iter: int | None = None
    validations_since_best: int = 0
    validated_updates: int | None = None
    validation_set: str | None = None
    beta: float | None = None
    divergence: Divergence = field(default_factory=Divergence)


def identity(config: Config, model: str) -> dict[str, Any]:
    """What must not change in the middle of a run, given the model's fingerprint."""
    names = ["fine_tune_type", "objective", "optimizer"]
    names += ["batch_size", "grad_accumulation_steps", "seed", "group_by_length"]
    lora = config.lora_parameters
    return {
        "model": model,
        **{name: getattr(config, name) for name in names},
        "lora_parameters.rank": lora.rank,
        "lora_parameters.scale": lora.scale,
    }


def save(path: Path, updater: Updater, progress: Progress, facts: dict[str, Any]) -> None:
    """`facts` has the run's `identity`, `data`, `plan` and `plan_settings`."""
    tensors = {f"adapter/{name}": value for name, value in updater.trained.items()}
    tensors |= {f"gradient/{name}": value for name, value in updater.grads.items()}
    for name, entry in updater.optimizer.state.items():
        if isinstance(entry, dict):
            tensors |= {f"optimizer/{name}/{part}": value for part, value in entry.items()}
            if MASTER in entry:  # The model's own values follow from them by rounding.
                tensors[f"adapter/{name}"] = tensors.pop(f"optimizer/{name}/{MASTER}")
    tensors["updates"] = updater.optimizer.step
    state = facts | {
        "progress": dataclasses.asdict(progress),
        "pending": {"weight": updater.weight, "culprits": updater.culprits},
    }
    metadata = {"mlxtune_format_version": str(FORMAT_VERSION), "state": json.dumps(state)}
    checksums.save(path, tensors, metadata)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    state: dict[str, Any]
    tensors: Arrays

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Verifies the file. Its tensors take no memory until they are restored."""
        try:
            loaded: Any = mx.load(str(path), return_metadata=True)
            tensors, metadata = loaded
            if (version := int(metadata["mlxtune_format_version"])) <= FORMAT_VERSION:
                checksums.verify(path, required=version >= _FIRST_WITH_CHECKSUM)
                state = json.loads(metadata["state"])
                state["identity"] = _IDENTITY_OF_FORMAT_1 | state["identity"]
                divergence = Divergence(**state["progress"].pop("divergence", {}))
                progress = Progress(**state["progress"], divergence=divergence)
                return cls(path, progress, state, tensors)
        except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({first_line(error)}). Start again with --overwrite, and with"
                " resume_adapter_file to keep what a saved adapter has learned."
            ) from None
        raise InputError(f"{path} was written by a newer mlxtune. Upgrade to read it.")

    def continued(self, config: Config) -> Config:
        """A run keeps its order of rows, whatever the default has become."""
        if "group_by_length" in config.model_fields_set:
            return config
        return config.model_copy(
            update={"group_by_length": self.state["identity"]["group_by_length"]}
        )

    def check(self, now: dict[str, Any], iters: int, data: Callable[[int], str]) -> None:
        """Refuse to continue as a different run. `data` gives a fingerprint at an iteration."""
        then = self.state["identity"]
        words = {"model": "the model has changed"}
        changes = [
            words.get(key, f"{key} was {then[key]} and is now {value}")
            for key, value in now.items()
            if then.get(key, value) != value
        ]
        if iters < self.progress.done:
            changes.append(f"iters is {iters}, but {self.progress.done} are done")
        if not changes and data(self.progress.done) != self.state["data"]:
            changes.append("the training data has changed (its rows, or how they are tokenized)")
        if changes:
            raise InputError(self._refusal("; ".join(changes)))

    def plan(self, settings: dict[str, Any]) -> Plan | None:
        """The plan that the run had, unless the settings behind it have changed."""
        stored = self.state["plan"]
        return Plan(**stored) if stored and self.state["plan_settings"] == settings else None

    def check_shapes(self, model: nn.Module) -> None:
        wanted = {f"adapter/{name}": value.shape for name, value in trainable(model).items()}
        if wanted != {k: v.shape for k, v in self.tensors.items() if k.startswith("adapter/")}:
            raise InputError(self._refusal("num_layers or lora_parameters.keys has changed"))

    def restore(self, updater: Updater) -> None:
        """Hands over the arrays, so that none stays alive here."""
        trained = self._take("adapter/")
        StoredWeights(self.path, trained).load_into(updater.model)
        for name, value in trained.items():
            if MASTER in (state := updater.optimizer.state[name]):
                state[MASTER] = value.astype(mx.float32)
        for name, value in self._take("optimizer/").items():
            parameter, part = name.rsplit("/", 1)
            updater.optimizer.state[parameter][part] = value
        updater.optimizer.state["step"] = self.tensors.pop("updates")
        updater.grads = self._take("gradient/")
        updater.weight = self.state["pending"]["weight"]
        updater.culprits = self.state["pending"]["culprits"]

    def _take(self, prefix: str) -> Arrays:
        names = [name for name in self.tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.tensors.pop(name) for name in names}

    def _refusal(self, reason: str) -> str:
        return (
            f"Cannot resume {self.path.parent}: {reason}. Undo that, or start a new run with"
            " --overwrite or another adapter_path."
        )
