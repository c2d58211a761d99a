"""A session for using a run's result: to score rows and to answer prompts."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune.config import Config, Features, HubSet
from mlxtune.config.remembered import remembered
from mlxtune.config.stored import settings_file
from mlxtune.data.columns import with_strings_as_trained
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


def settings_for_answering(run: str, given: Config, **changes: Any) -> tuple[Config, ModelFiles]:
    """Return the settings and the model with which a run answers new prompts.

    A prompt may fill the model's context, however short the training rows were.
    """
    config = settings_for_use(run, given, cache_frozen=False, **changes)
    if "chat_template" not in given.model_fields_set:
        config = with_strings_as_trained(config)
    files = ModelFiles.of(config)
    updates: dict[str, Any] = {}
    if hub_sets := read_config(Path(config.adapter_path)).hf_dataset:  # Each names its columns.
        keys = Features.model_fields.keys() & HubSet.model_fields.keys() - given.model_fields_set
        updates = {key: getattr(hub_sets[0], key) for key in keys}
    if "max_seq_length" not in given.model_fields_set:
        updates["max_seq_length"] = files.context
    return config.model_copy(update=updates), files


def without_adapter(config: Config) -> Config:
    """Return the same settings for the base model."""
    return config.model_copy(update={"adapter_path": ""})


def load_session(config: Config, files: ModelFiles, data: Splits) -> Session:
    """Load a model with the adapter that the config names, or with none."""
    process = Process(Ranks(config.rank_timeout), RetryPolicy(1), emit=lambda event: None)
    with explained(0), redirect_stdout(sys.stderr):  # Some models print as they load.
        return build_session(_blueprint(config, files, data), data, process)


@contextmanager
def inference_session(config: Config, files: ModelFiles, data: Splits) -> Iterator[Session]:
    """Load a session, and hold MLX's limits for it.

    The model leaves memory afterwards, so that the next one has the whole budget.
    """
    session = load_session(config, files, data)
    with explained(0):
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
