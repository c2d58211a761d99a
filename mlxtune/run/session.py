"""One attempt at a run: check everything, load the model, plan, train and test."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.config.flags import groups
from mlxtune.data.read.sources import GivenData
from mlxtune.data.splits import Splits, load_splits
from mlxtune.engine import Engine, Support
from mlxtune.errors import DoesNotFitError, InputError
from mlxtune.memory import limits, system
from mlxtune.memory.forecast import Forecast
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import materialize
from mlxtune.places import cache_folder
from mlxtune.run import checkpoint
from mlxtune.run.checkpoint import Checkpoint
from mlxtune.run.evaluate import conclude, score_share
from mlxtune.run.folder import RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.loop import loop
from mlxtune.run.optimizer import build_optimizer, learning_rate, warn_of_surprises
from mlxtune.run.planning import Fitted, Job
from mlxtune.run.prepare import Recipe, count_trainable, initial_adapter
from mlxtune.run.ranks import Ranks
from mlxtune.run.state import Run
from mlxtune.run.updates import Updater
from mlxtune.run.worker import Worker
from mlxtune.text import size

log = logging.getLogger(__name__)

_PLAN_SETTINGS = {"grad_checkpoint", "tile_tokens", "memory_budget", "offload"}
_SHARED_GROUPS = ("adapters", "training", "evaluation")
_LOCAL_SETTINGS = {"resume_adapter_file", "rank_timeout"}


def run_session(
    config: Config,
    given: GivenData,
    ranks: Ranks,
    folder: RunFolder | None,
    callbacks: Sequence[events.Callback],
) -> None:
    """`folder` is None for a test alone, and on all ranks but 0."""

    def emit(event: events.Event) -> None:
        if isinstance(event, events.Alarm) and not event.rank and not ranks.leads:
            event = replace(event, rank=ranks.rank)
            ranks.post(asdict(event))
        for listener in [folder.record, *callbacks] if folder else callbacks:
            listener(event)

    earlier = _to_resume(config, ranks, folder)
    progress = earlier.progress if earlier else checkpoint.Progress()
    data, facts, fitted, updater = _load(config, given, ranks, earlier)
    config, engine, forecast = data.config, fitted.engine, fitted.forecast
    assert engine
    _show(forecast, engine, config)
    with _limits(config, forecast), system.awake():
        guard = Guard(forecast, config.on_leak, updater.pending_bytes, emit)
        worker = Worker(engine, config.neftune_alpha)
        if config.trains:
            streamed = any(ranks.gather(engine.weights.streamed))
            if folder:
                folder.resume(progress) if earlier else folder.begin()
                folder.describe(config, fitted.built.keys, data.encoder.template_source)
            trained = count_trainable(engine.model)
            emit(events.Start(progress.done, config.iters, config.model, trained, ranks=ranks.size))
            parts = data, worker, updater, learning_rate(config), guard, ranks, folder
            try:
                loop(Run(config, *parts, progress, facts, emit, streamed, progress.done))
            finally:
                data.report_streams()
        if config.test:
            share = guard.attempt(partial(score_share, worker, ranks, data.test))
            emit(conclude(events.Test, progress.done, ranks.gather(share)))


def _to_resume(config: Config, ranks: Ranks, folder: RunFolder | None) -> Checkpoint | None:
    found = folder.to_resume(config.resume) if folder else None
    path = ranks.from_leader(found.path if found else None)
    return found or (Checkpoint.open(path) if path else None)


def _load(
    config: Config, given: GivenData, ranks: Ranks, earlier: Checkpoint | None
) -> tuple[Splits, dict[str, object], Fitted, Updater]:
    """Whatever can be refused is, before the weights are read."""
    build_optimizer(config)
    config, done = (earlier.continued(config), earlier.progress.done) if earlier else (config, 0)
    shape, start = (config, None) if earlier else initial_adapter(config, ranks)
    files = ModelFiles.find(config.model, config.trust_remote_code)
    data = load_splits(config, files, given)
    config = data.config
    warn_of_surprises(config)
    identity = checkpoint.identity(config, files.fingerprint())
    settings = config.model_dump(include=_PLAN_SETTINGS) | (
        {"ranks": ranks.size} if ranks.size > 1 else {}
    )
    if earlier:
        earlier.check(identity, config.iters, data.train.fingerprint)
    _check_ranks_agree(ranks, data, identity["model"], done)

    stored = earlier.plan(settings) if earlier and ranks.leads else None
    demand, budget = data.demand(done, ranks.share), limits.Budget.of(config.memory_budget)
    job, saved = Job(Recipe(config, files, shape), demand, budget, stored), earlier or start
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


def _check_ranks_agree(ranks: Ranks, data: Splits, model: str, done: int) -> None:
    """Ranks with other rows or settings would drift apart in silence."""
    fields = {name for group in _SHARED_GROUPS for name in groups()[group]} - _LOCAL_SETTINGS
    facts = data.config.model_dump(mode="json", include=fields) | {"the model": model}
    facts["the training data"] = data.train.fingerprint(done)
    facts["the data for evaluation"] = [data.valid.tokens, data.test.tokens]
    facts["save_every"] = data.config.save_every
    first, *others = ranks.gather(facts)
    for rank, theirs in enumerate(others, 1):
        if names := [name for name in first if theirs.get(name) != first[name]]:
            raise InputError(
                f"Ranks 0 and {rank} differ in {', '.join(names)}. Give every machine the same."
            )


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
        log.warning("Activations that would not fit are recomputed, which takes longer.")
    if engine.support is Support.WHOLE and config.offload == "activations":
        log.warning("offload has no effect on a model that trains by plain autodiff.")
    if config.memory_budget and forecast.budget.is_default:
        log.warning("memory_budget is more than this machine has, so the default applies.")
    if forecast.process_bytes > forecast.budget.target:
        log.warning("This is more than the machine can comfortably give, so it may swap.")
