"""All that an exact resume needs, in one file that is replaced atomically.

Row order, the schedule and dropout are functions of the seed and the counts stored here, so no
generator's state is stored.
"""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.engine import Plan
from mlxtune.engine.trees import Arrays, trainable
from mlxtune.errors import InputError, as_option, first_line
from mlxtune.model.adapter_files import StoredWeights
from mlxtune.output.divergence import Divergence
from mlxtune.places import CHECKPOINT_FILE
from mlxtune.session import checksums
from mlxtune.session.progress import Progress
from mlxtune.session.updates import MASTER, Updater
from mlxtune.session.waiting import Waiting, pack_from_format_3

FORMAT_VERSION = 4
_FIRST_WITH_CHECKSUM = 3
FILE = CHECKPOINT_FILE
_IDENTITY_OF_FORMAT_1 = {"group_by_length": False, "objective": "sft", "q_bits": None}
_FIXED_SETTINGS = {
    "fine_tune_type",
    "optimizer",
    "seed",
    "group_by_length",
    "batch_size",
    "grad_accumulation_steps",
    "q_bits",
    "num_iterations",
    "loss_type",
}
_PLAN_SETTINGS = {"grad_checkpoint", "tile_tokens", "memory_budget", "offload"}


def description(
    config: Config, objective: str, model: dict[str, str], ranks: int
) -> dict[str, Any]:
    """Describe a run by what must not change in its middle, and by what its plan depends on."""
    identity = model | config.model_dump(include=_FIXED_SETTINGS)
    identity["objective"] = objective
    identity["lora_parameters.rank"] = config.lora_parameters.rank
    identity["lora_parameters.scale"] = config.lora_parameters.scale

    plan_settings = config.model_dump(include=_PLAN_SETTINGS)
    if ranks > 1:
        plan_settings["ranks"] = ranks
    plan_settings |= config.model_dump(include={"cache_frozen"}, exclude_defaults=True)
    return {"identity": identity, "plan_settings": plan_settings}


def save(path: Path, updater: Updater, progress: Progress, run: dict[str, Any]) -> None:
    """Write a checkpoint.

    `run` is the run's `description`, with its `data`'s fingerprint and `Session.choices`.
    """
    tensors = {f"adapter/{name}": value for name, value in updater.trained.items()}
    tensors |= {f"gradient/{name}": value for name, value in updater.grads.items()}
    for name, entry in updater.optimizer.state.items():
        if isinstance(entry, dict):
            tensors |= {f"optimizer/{name}/{part}": value for part, value in entry.items()}
            if MASTER in entry:  # The model's own values follow from them by rounding.
                tensors[f"adapter/{name}"] = tensors.pop(f"optimizer/{name}/{MASTER}")
    tensors["updates"] = updater.optimizer.step
    waiting = progress.waiting
    if progress.done < waiting.until:
        for number, packed in enumerate(waiting.batches):
            tensors[f"waiting/{number}"] = mx.array(np.frombuffer(packed, np.uint8))
    counts = dataclasses.asdict(progress)
    counts["waiting"] = {"until": waiting.until}
    state = run | {
        "progress": counts,
        "pending": {"weight": updater.count, "culprits": updater.culprits},
    }
    metadata = {"mlxtune_format_version": str(FORMAT_VERSION), "state": json.dumps(state)}
    checksums.save(path, tensors, metadata)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read."""

    path: Path
    state: dict[str, Any]
    tensors: Arrays

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read and verify a checkpoint. Its tensors take no memory until they are restored."""
        try:
            loaded: Any = mx.load(str(path), return_metadata=True)
            tensors, metadata = loaded
            version = int(metadata["mlxtune_format_version"])
            if version <= FORMAT_VERSION:
                checksums.verify(path, required=version >= _FIRST_WITH_CHECKSUM)
                state = json.loads(metadata["state"])
                state["identity"] = _IDENTITY_OF_FORMAT_1 | state["identity"]
                found = cls(path, state, tensors)
                found._counts(1)  # An older format has no checksum to find damage with.
                return found
        except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({first_line(error)}). Start again with"
                f" {as_option('overwrite')}, and with resume_adapter_file to keep what a saved"
                " adapter has learned."
            ) from None
        raise InputError(f"{path} was written by a newer mlxtune. Upgrade to read it.")

    def progress(self, batches_in_an_update: int) -> Progress:
        """Return the run's counts as they were stored, and hand over its waiting batches."""
        progress = self._counts(batches_in_an_update)
        if "batches" in progress.rollouts:  # Format 3 has them in the header.
            round_length = batches_in_an_update * self.state["identity"]["num_iterations"]
            until = (progress.rollouts.pop("round") + 1) * round_length
            batches = map(pack_from_format_3, progress.rollouts.pop("batches"))
            progress.waiting = Waiting(until, tuple(batches))
        elif arrays := self._take("waiting/"):
            packed = (np.array(arrays[number]).tobytes() for number in sorted(arrays, key=int))
            progress.waiting = Waiting(self.state["progress"]["waiting"]["until"], tuple(packed))
        return progress

    @property
    def done(self) -> int:
        return self.state["progress"]["done"]

    @property
    def is_unfinished(self) -> bool:
        return bool(self.done) and not self.state["progress"]["finished"]

    def check(self, run: dict[str, Any], iters: int | None, data: Callable[[int], str]) -> None:
        """Refuse to continue as a different `run`. `data` gives a fingerprint at an iteration."""
        then, now = self.state["identity"], run["identity"]
        if ("model" in then) != ("model" in now):
            notices.warn(
                "model-not-compared",
                "A model from files cannot be compared with one passed in Python.",
            )
        changes = [
            _describe_change(key, then[key], new)
            for key, new in now.items()
            if key in then and then[key] != new
        ]
        if iters and iters < self.done:
            changes.append(f"iters is {iters}, but {self.done} are done")
        if not changes and data(self.done) != self.state["data"]:
            rows = "its rows, a teacher_context" if "teacher" in now else "its rows"
            changes.append(f"the training data has changed ({rows}, or how they are tokenized)")
        if changes:
            raise InputError(self._refusal("; ".join(changes)))

    def plan(self, run: dict[str, Any]) -> Plan | None:
        """Return the plan that the run had, unless the settings behind it have changed."""
        if not self.state["plan"] or self.state["plan_settings"] != run["plan_settings"]:
            return None
        return Plan(**self.state["plan"])

    def profile(self, run: dict[str, Any], rank: int) -> dict[str, Any] | None:
        """Return the profile that a rank had, or None if the plan is chosen anew.

        It is empty if the checkpoint stores no profiles. Such a run had the fixed values.
        """
        if not self.plan(run):
            return None
        return self.state["profiles"][rank] if "profiles" in self.state else {}

    def was_cached(self, run: dict[str, Any]) -> bool | None:
        """Tell whether the run used the frozen cache, or return None if that is chosen anew.

        The cache rounds a little differently, so a run keeps to its choice. But a finished run that
        is extended may have become long enough to gain from it.
        """
        if not self.plan(run) or not self.done:
            return None
        if self.state.get("is_cached"):
            return True
        return False if self.is_unfinished else None

    def check_shapes(self, model: nn.Module) -> None:
        """Refuse a model that trains other tensors than those that are stored."""
        wanted = {f"adapter/{name}": value.shape for name, value in trainable(model).items()}
        stored = {
            name: value.shape for name, value in self.tensors.items() if name.startswith("adapter/")
        }
        if wanted != stored:
            raise InputError(self._refusal("num_layers or lora_parameters.keys has changed"))

    def restore(self, updater: Updater) -> None:
        """Move the stored arrays into the model and the optimizer. None stays alive here."""
        trained = self._take("adapter/")
        StoredWeights(self.path, trained).load_into(updater.model)
        for name, value in trained.items():
            state = updater.optimizer.state[name]
            if MASTER in state:
                state[MASTER] = value.astype(mx.float32)
        for name, value in self._take("optimizer/").items():
            parameter, part = name.rsplit("/", 1)
            updater.optimizer.state[parameter][part] = value
        updater.optimizer.state["step"] = self.tensors.pop("updates")
        updater.grads = self._take("gradient/")
        updater.count = self.state["pending"]["weight"]
        updater.culprits = self.state["pending"]["culprits"]

    def _counts(self, batches_in_an_update: int) -> Progress:
        stored = self.state["progress"] | {"waiting": Waiting()}
        # Formats 1 and 2 do not count the updates.
        stored.setdefault(
            "validated_updates", (stored["validated_at"] or 0) // batches_in_an_update
        )
        stored["divergence"] = Divergence(**stored.get("divergence", {}))
        return Progress(**stored)

    def _take(self, prefix: str) -> Arrays:
        names = [name for name in self.tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.tensors.pop(name) for name in names}

    def _refusal(self, reason: str) -> str:
        return (
            f"Cannot resume {self.path.parent}: {reason}. Undo that, or start a new run, with"
            f" another adapter_path or with {as_option('overwrite')}. To keep what this one has"
            f" learned, give the new run resume_adapter_file: {self.path.parent}."
        )


def _describe_change(key: str, old: Any, new: Any) -> str:
    """Say how a part of a run's identity has changed. A model's is a hash, which is not shown."""
    if "model" in key:
        return "the model has changed"
    if key == "teacher":
        return "the teacher has changed"
    return f"{key} was {old} and is now {new}"
