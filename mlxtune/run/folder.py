"""A run's folder: adapters, their config and the metrics."""

import dataclasses
import itertools
import json
import logging
import math
import os
from pathlib import Path

import mlx.nn as nn

from mlxtune.errors import InputError, MlxtuneError
from mlxtune.events import Event
from mlxtune.model import adapters

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_NUMBERED = "[0-9]" * 7 + "*_" + adapters.WEIGHTS_FILE


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        existing = next(p for p in (path, *path.absolute().parents) if os.path.lexists(p))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"adapter_path: {existing} is not a folder that can be written to. Choose another."
            )

    def begin(self) -> None:
        """Make room for a new run. Nothing of an earlier one is lost."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = (adapters.WEIGHTS_FILE, adapters.CONFIG_FILE, METRICS_FILE, _NUMBERED)
        earlier = [file for name in names for file in self.path.glob(name)]
        if not earlier:
            return
        places = (self.path / f"earlier-{n}" for n in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir()
        for file in earlier:
            file.rename(aside / file.name)
        log.warning("The files of an earlier run were moved to %s.", aside)

    def save(self, model: nn.Module, numbered: int | None = None) -> Path:
        if numbered is not None:
            adapters.save_weights(model, self.path / f"{numbered:07d}_{adapters.WEIGHTS_FILE}")
        adapters.save_weights(model, self.path / adapters.WEIGHTS_FILE)
        return self.path / adapters.WEIGHTS_FILE

    def record(self, event: Event) -> None:
        fields = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in dataclasses.asdict(event).items()
        }
        path = self.path / METRICS_FILE
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(fields) + "\n")
        except OSError as error:
            raise MlxtuneError(f"{path}: {error.strerror}. Make room on the disk.") from None
