"""One attempt at a run: check everything, load the model, plan, train and test."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.data.read.sources import GivenData
from mlxtune.data.splits import Splits, load_splits
from mlxtune.engine import Engine, Support
from mlxtune.errors import DoesNotFitError
from mlxtune.memory import limits, system
from mlxtune.memory.forecast import Forecast
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import materialize
from mlxtune.places import cache_folder
from mlxtune.run import checkpoint
from mlxtune.run.evaluate import evaluate
from mlxtune.run.folder import RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.loop import Loop
from mlxtune.run.optimizer import build_optimizer, warn_of_surprises
from mlxtune.run.planning import Fitted, Job
from mlxtune.run.prepare import Recipe, count_trainable, initial_adapter
from mlxtune.run.updates import Updater
from mlxtune.text import size

log = logging.getLogger(__name__)

_PLAN_SETTINGS = {"grad_checkpoint", "tile_tokens", "memory_budget", "offload"}


def run_session(
    config: Config,
    given: GivenData,
    folder: RunFolder | None,
    resume: bool,
    callbacks: Sequence[events.Callback],
) -> None:
    """`folder` is None for a test alone."""

    def emit(event: events.Event) -> None:
        for listener in [folder.record, *callbacks] if folder else callbacks:
            listener(event)

    earlier = folder.to_resume(resume) if folder else None
    progress = earlier.progress if earlier else checkpoint.Progress()
    data, facts, fitted, updater = _load(config, given, earlier, progress.done)
    config, engine, forecast = data.config, fitted.engine, fitted.forecast
    assert engine
    _show(forecast, engine, config)
    with _limits(config, forecast), system.awake():
        guard = Guard(forecast, config.on_leak, updater.pending_bytes, emit)
        if folder:
            folder.resume(progress) if earlier else folder.begin()
            folder.describe(config, fitted.built.keys, data.encoder.template_source)
            trained = count_trainable(engine.model)
            emit(events.Start(progress.done, config.iters, config.model, trained))
            try:
                Loop(config, data, engine, updater, guard, folder, progress, facts, emit).run()
            finally:
                data.report_streams()
        if config.test:
            emit(guard.attempt(partial(evaluate, events.Test, progress.done, engine, data.test)))


def _load(
    config: Config, given: GivenData, earlier: checkpoint.Checkpoint | None, done: int
) -> tuple[Splits, dict[str, object], Fitted, Updater]:
    """Whatever can be refused is, before the weights are read."""
    build_optimizer(config)
    shape, start = (config, None) if earlier else initial_adapter(config)
    files = ModelFiles.find(config.model, config.trust_remote_code)
    data = load_splits(config, files, given)
    config = data.config
    warn_of_surprises(config)
    identity = checkpoint.identity(config, files.fingerprint())
    settings = config.model_dump(include=_PLAN_SETTINGS)
    if earlier:
        earlier.check(identity, config.iters, data.train.fingerprint)

    budget, stored = (
        limits.Budget.of(config.memory_budget),
        earlier.plan(settings) if earlier else None,
    )
    job = Job(Recipe(config, files, shape), data.demand(done), budget, stored)
    saved = earlier or start
    fitted = job.fit(saved.check_shapes) if saved else job.fit()
    if not fitted.engine or not fitted.forecast.fits:
        raise DoesNotFitError(fitted.forecast.as_text())
    _check_disk(fitted.forecast)

    built = fitted.built
    updater = Updater(built.model, built.optimizer, config.max_grad_norm)
    if earlier:
        earlier.restore(updater)
    elif start:
        start.load_into(built.model)
    materialize(built.model.trainable_parameters(), built.optimizer.state, updater.grads)
    if shape:
        built.announce(shape)
    return data, {"identity": identity, "plan_settings": settings}, fitted, updater


def _check_disk(forecast: Forecast) -> None:
    folder, needed = cache_folder(), forecast.scratch_bytes
    if needed and needed > (free := shutil.disk_usage(folder).free):
        raise DoesNotFitError(
            f"Block inputs need {size(needed)} on disk, but {folder} has {size(free)} free. Make"
            " room, name another folder in MLXTUNE_CACHE, or lower max_seq_length."
        )


@contextmanager
def _limits(config: Config, forecast: Forecast) -> Iterator[None]:
    wired = limits.wired_bytes(config.wired_limit, forecast.planner.ledger.weights)
    with (
        limits.holding(mx.set_wired_limit, wired),
        limits.holding(mx.set_cache_limit, forecast.cache_bytes),
    ):
        yield


def _show(forecast: Forecast, engine: Engine, config: Config) -> None:
    log.info("%s", forecast.as_text())
    asked = config.grad_checkpoint or config.offload in ("activations", "all")
    if config.trains and forecast.need.plan.recompute and not asked:
        log.warning("Activations would not fit, so they are recomputed, which takes longer.")
    if engine.support is Support.WHOLE and config.offload == "activations":
        log.warning("offload has no effect on a model that trains by plain autodiff.")
    if config.memory_budget and forecast.budget.is_default:
        log.warning("memory_budget is more than this machine has, so the default applies.")
    if forecast.process_bytes > forecast.budget.target:
        log.warning("This is more than the machine can comfortably give, so it may swap.")
