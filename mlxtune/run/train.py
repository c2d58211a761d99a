"""`mlxtune.train`: check everything, load the model, train and test."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxtune import device, events
from mlxtune.config import Config, ConfigSource, load_config
from mlxtune.data.order import evaluation_batches
from mlxtune.data.splits import load_splits
from mlxtune.engine import Plan, engine_for
from mlxtune.memory import meter
from mlxtune.model import adapters
from mlxtune.model.files import ModelFiles
from mlxtune.run.evaluate import evaluate
from mlxtune.run.folder import RunFolder
from mlxtune.run.loop import Loop
from mlxtune.run.optimizer import build_optimizer
from mlxtune.run.prepare import build_model, count_trainable
from mlxtune.run.updates import Updater
from mlxtune.terminal import Display, notices

log = logging.getLogger(__name__)

_CACHE_BYTES = 256 * 2**20


@dataclass
class Result:
    """How a run ended. A loss is the last of its kind, or None if there was none."""

    adapter_path: Path
    iters: int = 0
    train_loss: float | None = None
    valid_loss: float | None = None
    test_loss: float | None = None
    peak_bytes: int = 0

    def _note(self, event: events.Event) -> None:
        self.iters = event.iter
        if isinstance(event, events.Step | events.Validation):
            name = {"step": "train", "validation": "valid", "test": "test"}[event.event]
            setattr(self, f"{name}_loss", event.loss)
            self.peak_bytes = max(self.peak_bytes, event.peak_bytes)


def train(
    config: ConfigSource,
    callbacks: Iterable[events.Callback] = (),
    *,
    train_data: Sequence[Any] | None = None,
    valid_data: Sequence[Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Do what `mlxtune lora` does.

    Args:
        config: The path of a YAML file, a mapping or a `Config`.
        callbacks: Each is called with every event, as it happens.
        train_data: Records such as `{"text": ...}`, in place of the files under `data`.
        valid_data: The same for validation.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.

    Raises:
        InputError: A setting, a row, the model or an adapter is wrong.
        MlxtuneError: The run could not finish.
    """
    with ExitStack() as stack:
        if not quiet:
            stack.enter_context(notices())
        config = load_config(config)
        result = Result(Path(config.adapter_path))
        listeners = [result._note, *callbacks]
        if not quiet:
            listeners.insert(0, stack.enter_context(Display(config.steps_per_report)))
        stack.enter_context(meter.bounded_cache(config.clear_cache_threshold or _CACHE_BYTES))
        _run(config, listeners, train_data, valid_data)
    return result


def _run(
    config: Config,
    listeners: list[events.Callback],
    train_data: Sequence[Any] | None,
    valid_data: Sequence[Any] | None,
) -> None:
    def emit(event: events.Event) -> None:
        for listener in listeners:
            listener(event)

    device.warn_if_slow()
    if config.report_to:
        log.warning("report_to has no effect. The figures are in metrics.jsonl.")
    path = Path(config.adapter_path)
    folder = RunFolder(path) if config.trains else None
    optimizer = build_optimizer(config)
    shape, start = _adapter_to_start_from(config)
    files = ModelFiles.find(config.model, config.trust_remote_code)
    data = load_splits(config, files, train_data, valid_data)

    model, keys = build_model(config, files, shape, start)
    del start
    engine = engine_for(model)
    plan = Plan(config.grad_checkpoint, config.tile_tokens or device.default_tile_tokens(model))

    if folder:
        folder.begin()
        adapters.save_config(config, keys, path)
        listeners.insert(0, folder.record)
        emit(events.Start(0, config.iters, config.model, count_trainable(model)))
        updater = Updater(model, optimizer, config.max_grad_norm)
        Loop(config, data, engine, plan, updater, folder, emit).run()
    if config.test:
        batches = evaluation_batches(data.test, config.batch_size, config.test_batches, config.seed)
        done = config.iters if folder else 0
        emit(evaluate(events.Test, done, engine, batches, plan.tile_tokens))


def _adapter_to_start_from(config: Config) -> tuple[Config | None, adapters.StoredWeights | None]:
    """The settings that shape the adapter, and its weights if it is not a new one."""
    if config.trains:
        file = config.resume_adapter_file
        return config, adapters.StoredWeights.open(Path(file)) if file else None
    if not config.adapter_path:
        return None, None
    folder = Path(config.adapter_path)
    return adapters.read_config(folder), adapters.StoredWeights.open(folder)
