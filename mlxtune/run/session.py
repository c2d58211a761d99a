"""One attempt at a run: load, train and test."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.data.read.sources import GivenData
from mlxtune.engine import Engine, Support
from mlxtune.memory import limits, system
from mlxtune.memory.forecast import Forecast
from mlxtune.objectives import objective_of
from mlxtune.run import checkpoint
from mlxtune.run.evaluate import conclude, score_share
from mlxtune.run.folder import RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.loading import load
from mlxtune.run.loop import loop
from mlxtune.run.ranks import Ranks
from mlxtune.run.reference import reference_for
from mlxtune.run.setbacks import Setbacks
from mlxtune.run.state import Run
from mlxtune.run.worker import Worker
from mlxtune.text import size

log = logging.getLogger(__name__)


def run_session(
    config: Config,
    given: GivenData,
    ranks: Ranks,
    folder: RunFolder | None,
    callbacks: Sequence[events.Callback],
    setbacks: Setbacks,
) -> None:
    """`folder` is None for a test alone, and on all ranks but 0."""

    emit = partial(_emit, [folder.record, *callbacks] if folder else callbacks, ranks)
    loaded = load(config, given, ranks, folder)
    data, engine, updater, earlier = loaded.data, loaded.engine, loaded.updater, loaded.earlier
    config, progress = data.config, earlier.progress if earlier else checkpoint.Progress()
    _show(loaded.forecast, engine, config, ranks)
    with _limits(config, loaded.forecast), system.awake():
        guard = Guard(loaded.forecast, config.on_leak, lambda: updater.grads, emit, setbacks)
        streamed = any(ranks.gather(engine.weights.streamed))  # All have loaded, so we may write.
        if folder:
            folder.resume(progress) if earlier else folder.begin()
            folder.describe(config, loaded.built.keys, data.encoder.template_source)
        objective, reference = objective_of(config), None
        if objective.needs_reference:
            reference = reference_for(config, engine, ranks, resumed=bool(earlier))
        worker = Worker(engine, objective, reference, config.neftune_alpha)
        if config.trains:
            run = Run(
                data, worker, updater, guard, ranks, folder, progress, loaded.facts, emit, streamed
            )
            try:
                loop(run)
            finally:
                guard.watcher.close()
                data.report_streams()
        if config.test:
            share = guard.attempt(partial(score_share, worker, ranks, data.test))
            emit(conclude(events.Test, progress.done, ranks.gather(share)))


def _emit(listeners: Sequence[events.Callback], ranks: Ranks, *news: events.Event) -> None:
    """Every listener gets every event before an exception is passed on, as none comes again."""
    errors: list[BaseException] = []
    for event in news:
        if isinstance(event, events.Alarm | events.AllClear) and not event.rank and not ranks.leads:
            event = replace(event, rank=ranks.rank)
            ranks.post("alarm", asdict(event))
        for listener in listeners:
            try:
                listener(event)
            except BaseException as error:
                errors = errors or [error]
    if errors:
        raise errors.pop()  # A reference left here would keep the traceback's arrays alive.


@contextmanager
def _limits(config: Config, forecast: Forecast) -> Iterator[None]:
    """The guard moves the last two with the plan."""
    with (
        limits.holding(mx.set_wired_limit, limits.wired_bytes(config.wired_limit)),
        limits.holding(mx.set_memory_limit, mx.get_memory_limit()),
        limits.holding(mx.set_cache_limit, forecast.cache_bytes),
    ):
        yield


def _show(forecast: Forecast, engine: Engine, config: Config, ranks: Ranks) -> None:
    log.info("%s%s", f"Rank {ranks.rank}. " * (ranks.size > 1), forecast.as_text())
    asked = config.grad_checkpoint or config.offload in ("activations", "all")
    if config.trains and forecast.need.plan.recompute and not asked:
        log.warning("Activations that would not fit are recomputed, which takes longer.")
    if engine.support is Support.WHOLE and config.offload == "activations":
        log.warning("offload has no effect on a model that trains by plain autodiff.")
    if config.memory_budget and forecast.budget.is_default:
        log.warning("memory_budget is more than this machine has, so the default applies.")
    elif (recommended := limits.recommended_bytes()) and forecast.budget.target > recommended:
        log.warning(
            "memory_budget is above the %s that Metal recommends for this Mac. A run that uses more"
            " may swap or fail. Lower memory_budget, or leave it out.",
            size(recommended),
        )
    if forecast.process_bytes > forecast.budget.target:
        log.warning("This is more than the machine can comfortably give, so it may swap.")
