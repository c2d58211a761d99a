"""One attempt at a run: check everything, load the model, plan, train and test."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.data.read.sources import GivenData
from mlxtune.data.splits import load_splits
from mlxtune.errors import DoesNotFitError
from mlxtune.memory import limits, system
from mlxtune.memory.forecast import Forecast
from mlxtune.model.files import ModelFiles
from mlxtune.run import checkpoint
from mlxtune.run.evaluate import evaluate
from mlxtune.run.folder import RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.loop import Loop
from mlxtune.run.optimizer import build_optimizer, warn_of_surprises
from mlxtune.run.planning import Job
from mlxtune.run.prepare import build_model, count_trainable, initial_adapter, start_optimizer
from mlxtune.run.updates import Updater

log = logging.getLogger(__name__)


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
    optimizer, budget = build_optimizer(config), limits.Budget.of(config.memory_budget)
    shape, start = (config, None) if earlier else initial_adapter(config)
    files = ModelFiles.find(config.model, config.trust_remote_code)
    data = load_splits(config, files, given)
    config = data.config
    warn_of_surprises(config)
    progress = earlier.progress if earlier else checkpoint.Progress()
    identity = checkpoint.identity(config, files.fingerprint())
    plan_settings = config.model_dump(include={"grad_checkpoint", "tile_tokens", "memory_budget"})
    if earlier:
        earlier.check(identity, config.iters, data.train.fingerprint)

    model, keys = build_model(config, files, shape, budget)
    start_optimizer(optimizer, model, config)
    updater = Updater(model, optimizer, config.max_grad_norm)
    if earlier:
        earlier.restore(updater)
    elif start:
        start.load_into(model)
    del start
    job = Job(config, files, model, optimizer, data.demand(progress.done), budget)
    engine, forecast = job.load(earlier.plan(plan_settings) if earlier else None, updater.grads)
    if not engine or not forecast.fits:
        raise DoesNotFitError(forecast.as_text())
    _show(forecast, config)

    with ExitStack() as stack:
        wired = limits.wired_bytes(config.wired_limit, forecast.planner.ledger.weights)
        stack.enter_context(limits.holding(mx.set_wired_limit, wired))
        stack.enter_context(limits.holding(mx.set_cache_limit, forecast.cache_bytes))
        stack.enter_context(system.awake())
        guard = Guard(forecast, config.on_leak, updater.pending_bytes, emit)
        if folder:
            folder.resume(progress) if earlier else folder.begin()
            folder.describe(config, keys, data.encoder.template_source)
            emit(events.Start(progress.done, config.iters, config.model, count_trainable(model)))
            stack.callback(data.report_streams)
            facts = {"identity": identity, "plan_settings": plan_settings}
            Loop(config, data, engine, updater, guard, folder, progress, facts, emit).run()
        if config.test:
            emit(guard.attempt(partial(evaluate, events.Test, progress.done, engine, data.test)))


def _show(forecast: Forecast, config: Config) -> None:
    log.info("%s", forecast.as_text())
    if config.trains and forecast.need.plan.recompute and not config.grad_checkpoint:
        log.warning("Activations would not fit, so they are recomputed, which takes longer.")
    if config.memory_budget and forecast.budget.is_default:
        log.warning("memory_budget is more than this machine has, so the default applies.")
    if forecast.process_bytes > forecast.budget.target:
        log.warning("This is more than the machine can comfortably give, so it may swap.")
