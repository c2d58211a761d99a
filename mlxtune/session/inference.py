"""A session for using a run's result: to score rows and to answer prompts."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.config.stored import settings_file
from mlxtune.data.splits import Splits
from mlxtune.device.retries import RetryPolicy, explained
from mlxtune.errors import InputError
from mlxtune.frozen.teacher import find_teacher
from mlxtune.model.adapter_files import StoredWeights, read_config
from mlxtune.model.files import ModelFiles
from mlxtune.session.build import Blueprint, build_session
from mlxtune.session.cache_filling import fill_caches
from mlxtune.session.process import Process
from mlxtune.session.ranks import Ranks
from mlxtune.session.session import Session


def settings_for_use(run: str, given: Config, **changes: Any) -> Config:
    """Return the settings of the adapter at `run`, except for those that are `given` or changed."""
    place = Path(run).expanduser()
    file = settings_file(place)
    if not file.is_file():
        raise InputError(f"There is no {file}. Name a run's folder, which is its adapter_path.")
    use = {"adapter_path": str(place), "train": False, "test": False, "resume": False}
    return remembered(given.model_copy(update=use | changes))


def without_adapter(config: Config) -> Config:
    """Return the same settings for the base model."""
    return config.model_copy(update={"adapter_path": ""})


@contextmanager
def inference_session(config: Config, files: ModelFiles, data: Splits) -> Iterator[Session]:
    """Load a model with the adapter that the config names, or with none.

    The model leaves memory afterwards, so that the next one has the whole budget.
    """
    process = Process(Ranks(config.rank_timeout), RetryPolicy(1), emit=lambda event: None)
    with explained(0):
        with redirect_stdout(sys.stderr):  # Some models print as they load.
            session = build_session(_blueprint(config, files, data), data, process)
        try:
            with session.running():
                fill_caches(session)
                yield session
        finally:
            vars(session).clear()  # The caller's `with` still has a name for it.
            gc.collect()
            mx.clear_cache()


def _blueprint(config: Config, files: ModelFiles, data: Splits) -> Blueprint:
    objective = data.encoder.objective
    place = Path(config.adapter_path)
    config = data.completed(config)
    return Blueprint(
        config,
        data.model_for(files, config),
        objective,
        adapters=read_config(place) if config.adapter_path else None,
        teacher=find_teacher(config, files) if objective.needs_teacher else None,
        weights=StoredWeights.open(place) if config.adapter_path else None,
    )
