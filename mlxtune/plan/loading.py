"""Load a model in the way that fits the budget, and forecast its run."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune.config import Config
from mlxtune.device import backend, footprint, limits, meter, system
from mlxtune.device.limits import Budget
from mlxtune.engine import Engine, Plan, Support, engine_for
from mlxtune.engine.modality import modality_of
from mlxtune.engine.traversal import NotStreamableError
from mlxtune.engine.trees import trainable
from mlxtune.frozen.boundary import NO_TILES, ObstacleError, engine_above
from mlxtune.frozen.teacher import LoadedTeacher
from mlxtune.model.attach import adapted_layers
from mlxtune.model.files import ModelFiles
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import is_quantized, materialize, warn_of_wildcards
from mlxtune.objectives import Objective
from mlxtune.plan import phases
from mlxtune.plan.advice import changes_that_fit
from mlxtune.plan.demand import Demand
from mlxtune.plan.estimated_costs import EstimatedCosts
from mlxtune.plan.forecast import Forecast
from mlxtune.plan.frozen_cache import CacheChooser, CacheDecision
from mlxtune.plan.measured_costs import MeasuredCosts
from mlxtune.plan.planner import Costs, Fill, Need, Planner, ResidentMemory

log = logging.getLogger(__name__)

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 8 * 2**20, 2**30
_WORTH_COLLECTING_BYTES = 2**16  # A collection takes longer than a small model's whole plan.
_WORTH_FREEING = 0.1  # Of what a step needs.
_WORTH_TIMING_STEPS = 20  # Timing takes up to half a step.
_WARM_UP_BYTES = 24 * 2**20  # What the first step adds to the process: kernels and their buffers.

Build = Callable[[int, bool], tuple[nn.Module, StreamedWeights | None]]
"""Makes the lazy model, given the room that there is and whether its weights are to stream."""


@dataclass(frozen=True)
class ModelLoader:
    """Tries ways to load a model until its run fits.

    `build` has to give `optimizer` its state. A model that `is_hollow` has no weights, so its needs
    are estimated, and one that `is_given` is in memory already. `stored` is a resumed run's plan.
    """

    build: Build
    optimizer: optim.Optimizer
    objective: Objective
    demand: Demand
    batches_in_an_update: int
    settings: Config
    budget: Budget
    chooser: CacheChooser
    stored: Plan | None = None
    is_hollow: bool = False
    is_given: bool = False
    teacher: LoadedTeacher | None = None

    def load(self) -> tuple[Engine, Forecast]:
        """Weights stay in memory if they can. If the forecast is `estimated`, none were read."""
        if self.settings.trains and isinstance(self.chooser.source, ModelFiles):
            warn_of_wildcards(self.chooser.source.folder)
        offload, budget = self.settings.offload, self.budget
        if offload != "auto" or self.is_given:
            return self._advised(*self._fastest(offload == "all", budget.limit))
        engine, forecast = self._fastest(False, budget.target)
        resident, weights = forecast.process_bytes, forecast.planner.memory.weights
        is_light = not forecast.estimated and weights < min(resident - budget.target, resident / 10)
        if resident <= budget.target or is_light:
            return self._advised(engine, forecast)
        del engine, forecast
        try:
            engine, forecast = self._fastest(True, budget.limit)
            if forecast.process_bytes < resident:
                return self._advised(engine, forecast)
            del engine, forecast
        except NotStreamableError as refusal:
            if self.settings.trains:
                log.warning("%s", refusal)
        return self._advised(*self._fastest(False, budget.limit))

    def _fastest(self, streamed: bool, limit: int) -> tuple[Engine, Forecast]:
        """Where the frozen cache saves no time by itself, the memory that it frees may."""
        engine, forecast = self._try(streamed, limit, self.chooser)
        if streamed or engine.support is not Support.TILES:
            return engine, forecast
        if not (chooser := self._chooser_for_less_memory(forecast)):
            return engine, forecast
        del engine, forecast
        return self._try(streamed, limit, chooser)

    def _chooser_for_less_memory(self, forecast: Forecast) -> CacheChooser | None:
        """One that uses the frozen cache for the memory that it frees, if the run needs that."""
        caching, need = forecast.caching, forecast.need
        without_it = forecast.process_bytes
        if caching.cache:  # Its weights would be in memory, and fewer activations would be kept.
            without_it += caching.unread_bytes - need.step.held_bytes
        if without_it > self.budget.target and (caching.would_serve or caching.wants_more_disk):
            return replace(self.chooser, is_short_of_memory=True, is_needed=True)
        is_slowed = need.plan.recompute and forecast.planner.may_keep and not self.stored
        is_slowed = is_slowed and bool(self.chooser.workload)  # Unknown rows may not fit the disk.
        if is_slowed and caching.would_serve and caching.freed_bytes > _WORTH_FREEING * need.bytes:
            return replace(self.chooser, is_short_of_memory=True)
        return None

    def _try(self, streamed: bool, limit: int, chooser: CacheChooser) -> tuple[Engine, Forecast]:
        """Only a model that is loaded shows whether it runs in tiles, as the frozen cache needs."""
        with suppress(ObstacleError):
            return self._load(streamed, limit, chooser)
        return self._load(streamed, limit, replace(chooser, obstacle=NO_TILES))

    def _load(self, streamed: bool, limit: int, chooser: CacheChooser) -> tuple[Engine, Forecast]:
        if meter.active_bytes() > _WORTH_COLLECTING_BYTES:
            gc.collect()  # An earlier model has to go first.
        mx.clear_cache()
        host, live = footprint.settled_bytes() + _WARM_UP_BYTES, meter.active_bytes()
        model, loader = self.build(self.budget.target - system.process_bytes(), streamed)
        caching, whole_loader = chooser.choose(model, loader)
        for tower in modality_of(model).towers:
            chooser.equip(tower, caching)
        on_disk = whole_loader.arrays() if whole_loader else []
        own_passing = passing = whole_loader.largest_bytes() if whole_loader else 0
        memory = ResidentMemory.of(model, self.optimizer, on_disk)
        memory = replace(memory, streamed=(memory.streamed - caching.unread_bytes) * streamed)
        fill = caching.fill(0 if streamed else passing)  # What streams is in every cost already.
        host += max(0, live - memory.weights * self.is_given)
        if teacher := self.teacher:
            memory = replace(memory, weights=memory.weights + phases.head_bytes(teacher))
            host -= phases.head_bytes(teacher) * teacher.is_in_memory
            passing = max(passing, teacher.loader.largest_bytes())
        if self.is_hollow or host + memory.resident + passing > limit:
            engine = Engine(model, Support.TILES, loader)
            estimate = EstimatedCosts(model, own_passing * streamed, caching.blocks)
            planner = self._planner(engine, estimate, memory, fill)
            return engine, self._forecast(model, planner, caching, host)
        with limits.holding(mx.set_cache_limit, _MIN_CACHE_BYTES):
            materialize(model, but=on_disk)
            del on_disk
            model.train()
            if caching.cache:
                holds_all = not streamed and host + memory.resident + caching.unread_bytes <= limit
                engine = engine_above(caching.blocks, model, loader, whole_loader, holds_all)
            else:
                engine = engine_for(model, loader, quiet=not self.settings.trains)
            if teacher:
                teacher.load_head()
            # This counts whatever else the program holds among the weights.
            memory = replace(memory, weights=meter.active_bytes() - memory.adapters)
            probe = MeasuredCosts(
                engine, self.objective.head_scorer(teacher.on(None) if teacher else None)
            )
            planner = self._planner(engine, probe, memory, fill)
            return engine, self._forecast(model, planner, caching, None)

    def _planner(
        self, engine: Engine, costs: Costs, memory: ResidentMemory, fill: Fill | None
    ) -> Planner:
        settings, train, streamed = self.settings, self.demand.train, engine.loader.streamed
        if train and streamed:  # A whole update passes each block while it is loaded.
            train = train.times(-(-self.batches_in_an_update // self.demand.span))
        return Planner(
            costs,
            memory,
            engine.support,
            accumulates=self.batches_in_an_update > 1,
            joins_batches=streamed or self.demand.span > 1,
            always_recompute=settings.grad_checkpoint or streamed,
            tile_tokens=settings.tile_tokens or backend.default_tile_tokens(engine.model),
            tile_is_fixed=bool(settings.tile_tokens),
            offload=settings.offload,
            blocks=len(engine.model.layers) - engine.split.first_trained,
            sizes=self.demand.sizes,
            sides=self.objective.examples_in_a_row,
            has_reference=self.objective.uses_reference,
            max_tiled_width=engine.max_tiled_width,
            fill=fill,
        ).with_batches(train, self.demand.score)

    def _forecast(
        self, model: nn.Module, planner: Planner, caching: CacheDecision, host: int | None
    ) -> Forecast:
        resident, cache = planner.memory.resident, int(self.settings.clear_cache_threshold)
        budget, demand, least_cache = self.budget, self.demand, cache or _MIN_CACHE_BYTES

        def room(limit: int) -> int:
            return limit - host_bytes - resident - least_cache

        host_bytes = host or meter.read(trim=True).host_bytes
        stored = self.stored if self.stored and planner.allows(self.stored) else None
        need = planner.choose(room(budget.target), stored)
        if not host:  # Probing has warmed up the host's libraries, and freed a lot.
            if planner.is_fastest(need.plan) and 2 * need.bytes < room(budget.target):
                host_bytes = min(meter.read(trim=True).host_bytes, host_bytes + _WARM_UP_BYTES)
            else:
                host_bytes = footprint.settled_bytes()
                need = planner.choose(room(budget.target), stored)
        if need.bytes > room(budget.target):
            need = planner.need(need.plan, room(budget.limit))
        if not stored:
            need = planner.keeping_some(need, room(budget.target))
        others = [phases.teaching(self.teacher, planner, need.plan)] if self.teacher else []
        for tower in modality_of(model).towers:
            if tower.image_registry.pictures:
                others.append(phases.seeing(tower, planner))
        busiest = max([need.bytes, *(phase.bytes for phase in others)])
        most_cache = cache or _cache_bytes(need, room(budget.target) - busiest)
        if demand.completions:
            left = room(budget.target) + least_cache - most_cache
            others.append(phases.sampling(model, planner, need.plan, demand, left))
        steps = demand.longest_batches
        if demand.train and planner.train:
            steps *= demand.train.rows / planner.train.rows
        if steps >= _WORTH_TIMING_STEPS and need.bytes <= room(budget.limit):
            spare = max(most_cache, min(need.peak_bytes, room(budget.target) - need.bytes))
            with limits.holding(mx.set_cache_limit, spare):
                need = planner.timed(need, room(budget.limit))
            mx.clear_cache()
        details = most_cache, least_cache, bool(cache), bool(host), demand.longest_rows, steps
        return Forecast(planner, need, caching, budget, host_bytes, *details, phases=(*others,))

    def _advised(self, engine: Engine, forecast: Forecast) -> tuple[Engine, Forecast]:
        if forecast.fits:
            return engine, forecast
        model = engine.model
        with limits.holding(mx.set_cache_limit, _MIN_CACHE_BYTES):
            changes = changes_that_fit(forecast, sum(1 for b in model.layers if trainable(b)))
        lighter = 0.7 * forecast.planner.memory.weights > forecast.process_bytes - self.budget.limit
        is_full = trainable(model) and not adapted_layers(model)
        if lighter and not is_quantized(model) and not is_full:
            changes.append("a 4-bit model" + ", with cpu_float32: false" * backend.on_cpu())
        return engine, replace(forecast, changes=tuple(changes))


def _cache_bytes(need: Need, spare: int) -> int:
    """Enough to reuse a step's buffers, if there is room. Unbounded, uneven batches fill it."""
    return max(_MIN_CACHE_BYTES, min(2 * need.peak_bytes, spare // 4, _MAX_CACHE_BYTES))
