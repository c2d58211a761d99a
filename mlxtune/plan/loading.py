"""Load a model in the way that fits the budget, and forecast its run."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.device import backend, footprint, limits, meter, system
from mlxtune.device.limits import Budget
from mlxtune.engine import Engine, Plan, Support, engine_for
from mlxtune.engine.modality import modality_of
from mlxtune.engine.traversal import NotStreamableError
from mlxtune.engine.trees import trainable
from mlxtune.frozen.boundary import NO_TILES, ObstacleError, engine_above
from mlxtune.frozen.teacher import LoadedTeacher
from mlxtune.layers import is_quantized
from mlxtune.model.attach import adapted_layers
from mlxtune.model.files import ModelFiles
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import materialize, warn_of_wildcards
from mlxtune.objectives import Objective
from mlxtune.plan import phases
from mlxtune.plan.advice import changes_that_fit
from mlxtune.plan.demand import Demand
from mlxtune.plan.estimated_costs import EstimatedCosts
from mlxtune.plan.forecast import Forecast
from mlxtune.plan.frozen_cache import CacheChooser, CacheDecision
from mlxtune.plan.measured_costs import MeasuredCosts
from mlxtune.plan.micro_batches import lay_out
from mlxtune.plan.parts import PartCosts
from mlxtune.plan.planner import Costs, Fill, Need, Planner, ResidentMemory
from mlxtune.plan.profiler import Profiler

_MIN_CACHE_BYTES = 8 * 2**20  # Of MLX's buffer cache.
_MAX_CACHE_BYTES = 2**30
_WORTH_COLLECTING_BYTES = 2**16  # A collection takes longer than a small model's whole plan.
_WORTH_FREEING = 0.1  # Of what a step needs.
_WORTH_TIMING_STEPS = 20  # Timing takes up to half a step.
_WARM_UP_BYTES = 24 * 2**20  # What the first step adds to the process: kernels and their buffers.

Build = Callable[[int, bool], tuple[nn.Module, StreamedWeights | None]]
"""Makes the lazy model, given the room that there is and whether its weights are to stream."""

TeacherFor = Callable[[nn.Module, StreamedWeights | None], LoadedTeacher | None]
"""Gives any teacher of a lazy model, which comes with the loader of its weights on disk."""


@dataclass(frozen=True)
class _LazyModel:
    """A model whose weights have not been read, and which of them are to stay on disk."""

    model: nn.Module
    is_streamed: bool
    loader: StreamedWeights | None  # Of the weights that each step reads from disk.
    whole_loader: StreamedWeights | None  # Of those, and of the ones that the frozen cache frees.
    caching: CacheDecision
    teacher: LoadedTeacher | None

    def on_disk(self) -> list[mx.array]:
        """List the weights that stay on disk. Keeping the list would keep them, once read."""
        return self.whole_loader.arrays() if self.whole_loader else []

    def passing_bytes(self) -> int:
        """Return the most of those weights that is in memory at a time."""
        return self.whole_loader.largest_bytes() if self.whole_loader else 0

    def fill(self) -> Fill | None:
        """Describe filling the frozen cache. Weights that stream are in every cost already."""
        return self.caching.fill(0 if self.is_streamed else self.passing_bytes())


@dataclass(frozen=True)
class ModelLoader:
    """Tries ways to load a model until its run fits.

    `build` has to give `optimizer` its state. A model that `is_hollow` has no weights, so its needs
    are estimated, and one that `is_given` is in memory already. `stored` is a resumed run's plan.
    `demand_at` gives what the rows ask for, when they are laid out for a tile's cost.
    """

    build: Build
    optimizer: optim.Optimizer
    objective: Objective
    demand_at: Callable[[int], Demand]
    profiler: Profiler
    batches_in_an_update: int
    settings: Config
    budget: Budget
    chooser: CacheChooser
    teacher_for: TeacherFor
    stored: Plan | None = None
    is_hollow: bool = False
    is_given: bool = False

    def load(self) -> tuple[Engine, Forecast]:
        """Load the model with its weights in memory if that fits, and else streamed from disk.

        If the forecast is `estimated`, no weights were read.
        """
        if self.settings.trains and isinstance(self.chooser.source, ModelFiles):
            warn_of_wildcards(self.chooser.source.folder)
        if self.settings.offload == "auto" and not self.is_given:
            engine, forecast = self._streamed_only_if_needed()
        else:
            engine, forecast = self._fastest(self.settings.offload == "all", self.budget.limit)
        if not forecast.fits:
            forecast = replace(forecast, changes=self._changes_that_fit(engine.model, forecast))
        return engine, forecast

    def _streamed_only_if_needed(self) -> tuple[Engine, Forecast]:
        """Try weights in memory first. Each attempt is deleted before the next is loaded."""
        budget = self.budget
        engine, forecast = self._fastest(streamed=False, limit=budget.target)
        unstreamed_bytes = forecast.process_bytes
        excess = unstreamed_bytes - budget.target
        weights_are_minor = forecast.planner.memory.weights < min(excess, unstreamed_bytes / 10)
        if excess <= 0 or (weights_are_minor and not forecast.estimated):
            return engine, forecast
        del engine, forecast
        try:
            engine, forecast = self._fastest(streamed=True, limit=budget.limit)
            if forecast.process_bytes < unstreamed_bytes:
                return engine, forecast
            del engine, forecast
        except NotStreamableError as refusal:
            if self.settings.trains:
                notices.warn("not-streamable", str(refusal))
        return self._fastest(streamed=False, limit=budget.limit)

    def _fastest(self, streamed: bool, limit: int) -> tuple[Engine, Forecast]:
        """Load the model, and again with the frozen cache if that would free needed memory."""
        engine, forecast = self._try(streamed, limit, self.chooser)
        if streamed or engine.support is not Support.TILES:
            return engine, forecast
        chooser = self._chooser_for_less_memory(forecast)
        if not chooser:
            return engine, forecast
        del engine, forecast
        return self._try(streamed, limit, chooser)

    def _chooser_for_less_memory(self, forecast: Forecast) -> CacheChooser | None:
        """Return a chooser that uses the frozen cache to free memory, if the run needs that."""
        caching, need = forecast.caching, forecast.need
        without_it = forecast.process_bytes
        if caching.cache:  # Its weights would be in memory, and fewer activations would be kept.
            without_it += caching.unread_bytes - need.step.held_bytes
        if without_it > self.budget.target and (caching.would_serve or caching.wants_more_disk):
            return replace(self.chooser, is_short_of_memory=True, is_needed=True)
        is_slowed = need.plan.recompute and forecast.planner.may_keep and not self.stored
        frees_enough = caching.would_serve and caching.freed_bytes > _WORTH_FREEING * need.bytes
        # Rows that are not known may not fit on the disk.
        if is_slowed and frees_enough and self.chooser.workload:
            return replace(self.chooser, is_short_of_memory=True)
        return None

    def _try(self, streamed: bool, limit: int, chooser: CacheChooser) -> tuple[Engine, Forecast]:
        """Load the model, and again without the frozen cache if it does not run in tiles."""
        with suppress(ObstacleError):
            return self._load(streamed, limit, chooser)
        return self._load(streamed, limit, replace(chooser, obstacle=NO_TILES))

    def _load(self, streamed: bool, limit: int, chooser: CacheChooser) -> tuple[Engine, Forecast]:
        """Read the weights and measure the run. If they would pass `limit`, only estimate it."""
        if meter.active_bytes() > _WORTH_COLLECTING_BYTES:
            gc.collect()  # An earlier model has to go first.
        mx.clear_cache()
        host_bytes = footprint.settled_bytes() + _WARM_UP_BYTES
        live_bytes = meter.active_bytes()
        lazy = self._build(streamed, chooser)

        memory = ResidentMemory.of(lazy.model, self.optimizer, lazy.on_disk())
        read_in_a_step = memory.streamed - lazy.caching.unread_bytes if streamed else 0
        memory = replace(memory, streamed=read_in_a_step)
        # The program's other arrays count as the host's. Weights are not to be counted twice.
        host_bytes += max(0, live_bytes - memory.weights) if self.is_given else live_bytes
        passing_bytes = lazy.passing_bytes()
        if teacher := lazy.teacher:
            memory = replace(memory, weights=memory.weights + teacher.head_bytes)
            if teacher.is_in_memory:
                host_bytes -= teacher.head_bytes
            passing_bytes = max(passing_bytes, teacher.passing_bytes)

        spare_bytes = limit - host_bytes - memory.resident
        if self.is_hollow or passing_bytes > spare_bytes:
            return self._estimated(lazy, memory, host_bytes)
        holds_all = not streamed and lazy.caching.unread_bytes <= spare_bytes
        above_target = limit - self.budget.target
        read_bytes = passing_bytes if streamed else 0
        return self._measured(lazy, memory, holds_all, spare_bytes - above_target - read_bytes)

    def _build(self, streamed: bool, chooser: CacheChooser) -> _LazyModel:
        model, loader = self.build(self.budget.target - system.process_bytes(), streamed)
        caching, whole_loader = chooser.choose(model, loader)
        for tower in modality_of(model).towers:
            chooser.equip(tower, caching)
        teacher = self.teacher_for(model, whole_loader)
        return _LazyModel(model, streamed, loader, whole_loader, caching, teacher)

    def _estimated(
        self, lazy: _LazyModel, memory: ResidentMemory, host_bytes: int
    ) -> tuple[Engine, Forecast]:
        engine = Engine(lazy.model, Support.TILES, lazy.loader)
        engine.profile = self.profiler.without_measuring(engine)
        passing_bytes = lazy.passing_bytes() if lazy.is_streamed else 0
        costs = EstimatedCosts(lazy.model, passing_bytes, lazy.caching.blocks)
        planner = self._planner(engine, costs, memory, lazy)
        return engine, self._forecast(lazy, planner, host_bytes)

    def _measured(
        self, lazy: _LazyModel, memory: ResidentMemory, holds_all: bool, timing_room: int
    ) -> tuple[Engine, Forecast]:
        """Read the weights and run probes. If memory `holds_all` weights, a check may read them.

        Measuring the profile may take `timing_room` bytes.
        """
        model = lazy.model
        with limits.holding(mx.set_cache_limit, _MIN_CACHE_BYTES):
            materialize(model, but=lazy.on_disk())
            model.train()
            if lazy.caching.cache:
                engine = engine_above(
                    lazy.caching.blocks, model, lazy.loader, lazy.whole_loader, holds_all
                )
            else:
                engine = engine_for(model, lazy.loader, quiet=not self.settings.trains)
            engine.profile = self.profiler.find(engine, timing_room)
            if lazy.teacher:
                lazy.teacher.load_head(engine)
            # This counts whatever else the program holds among the weights.
            memory = replace(memory, weights=meter.active_bytes() - memory.adapters)
            scorer = self.objective.head_scorer(lazy.teacher.on(None) if lazy.teacher else None)
            planner = self._planner(engine, MeasuredCosts(engine, scorer), memory, lazy)
            return engine, self._forecast(lazy, planner, estimated_host_bytes=None)

    def _planner(
        self, engine: Engine, costs: Costs, memory: ResidentMemory, lazy: _LazyModel
    ) -> Planner:
        settings = self.settings
        streamed = engine.loader.streamed
        demand = self.demand_at(engine.profile.tile_cost)
        train = demand.train
        if train and streamed:  # A whole update passes each block while it is loaded.
            train = train.times(ceil(self.batches_in_an_update / demand.span))
        return Planner(
            costs,
            memory,
            engine.support,
            engine.profile,
            accumulates=self.batches_in_an_update > 1,
            joins_batches=streamed or demand.span > 1,
            always_recompute=settings.grad_checkpoint or streamed,
            tile_tokens=engine.profile.tile_tokens,
            tile_is_fixed=bool(settings.tile_tokens),
            offload=settings.offload,
            blocks=len(engine.model.layers) - engine.split.first_trained,
            sizes=demand.sizes,
            examples_in_a_row=self.objective.examples_in_a_row,
            has_reference=self.objective.uses_reference,
            max_tiled_width=engine.max_tiled_width,
            part_costs=PartCosts(
                partial(lay_out, engine), engine.profile.tile_cost, demand.batches
            ),
            parts_read_weights=streamed or self._reads_other_weights(lazy),
            fill=lazy.fill(),
        ).with_batches(train, demand.score)

    def _reads_other_weights(self, lazy: _LazyModel) -> bool:
        """Tell whether steps load frozen blocks, a teacher or a tower, for want of their output."""
        if lazy.caching.cache and lazy.caching.lacks_room:
            return True
        if lazy.teacher and not (lazy.teacher.stores and lazy.teacher.workload):
            return True
        towers = [each for each in modality_of(lazy.model).towers if each.image_registry.pictures]
        return any(not (tower.store and tower.upcoming) for tower in towers)

    def _forecast(
        self, lazy: _LazyModel, planner: Planner, estimated_host_bytes: int | None
    ) -> Forecast:
        """Choose the plan, and add the other phases, the buffer cache and the time."""
        demand = self.demand_at(planner.profile.tile_cost)
        need, host_bytes = self._choose(planner, estimated_host_bytes)
        room = self._room(self.budget.target, planner, host_bytes)
        most_room = self._room(self.budget.limit, planner, host_bytes)
        if need.bytes > room:
            need = planner.need(need.plan, most_room)
        if not self._resumed_plan(planner):
            need = planner.keeping_some(need, room)

        others = self._phases_within_a_step(lazy, planner)
        busiest = max([need.bytes, *(phase.bytes for phase in others)])
        fixed_cache_bytes = int(self.settings.clear_cache_threshold)
        cache_bytes = fixed_cache_bytes or _cache_bytes(need, room - busiest)
        if demand.completions:
            left = room + self._least_cache_bytes - cache_bytes
            others.append(phases.sampling_phase(lazy.model, planner, need.plan, demand, left))

        steps = demand.longest_batches
        if demand.train and planner.train:
            steps *= demand.train.rows / planner.train.rows
        if steps >= _WORTH_TIMING_STEPS and need.bytes <= most_room:
            warm_cache_bytes = max(cache_bytes, min(need.peak_bytes, room - need.bytes))
            with limits.holding(mx.set_cache_limit, warm_cache_bytes):
                need = planner.timed(need, most_room)
            mx.clear_cache()
        return Forecast(
            planner=planner,
            need=need,
            caching=lazy.caching,
            budget=self.budget,
            host_bytes=host_bytes,
            cache_bytes=cache_bytes,
            least_cache_bytes=self._least_cache_bytes,
            cache_is_fixed=bool(fixed_cache_bytes),
            estimated=estimated_host_bytes is not None,
            longest_rows=demand.longest_rows,
            steps=steps,
            phases=tuple(others),
            teacher=lazy.teacher,
        )

    def _choose(self, planner: Planner, estimated_host_bytes: int | None) -> tuple[Need, int]:
        """Choose a plan for the budget's target. Also return the process's size apart from MLX."""
        resumed = self._resumed_plan(planner)
        host_bytes = estimated_host_bytes or meter.read(trim=True).host_bytes
        room = self._room(self.budget.target, planner, host_bytes)
        need = planner.choose(room, resumed)
        if estimated_host_bytes is not None:
            return need, host_bytes
        # Probing has warmed up the host's libraries and freed a lot, so the host is read again.
        # Only where room is short is it worth waiting for that reading to settle.
        if planner.is_fastest(need.plan) and 2 * need.bytes < room:
            return need, min(meter.read(trim=True).host_bytes, host_bytes + _WARM_UP_BYTES)
        host_bytes = footprint.settled_bytes()
        room = self._room(self.budget.target, planner, host_bytes)
        return planner.choose(room, resumed), host_bytes

    def _resumed_plan(self, planner: Planner) -> Plan | None:
        return self.stored if self.stored and planner.allows(self.stored) else None

    def _room(self, limit: int, planner: Planner, host_bytes: int) -> int:
        """Return what a limit on the whole process leaves for an iteration."""
        return limit - host_bytes - planner.memory.resident - self._least_cache_bytes

    @property
    def _least_cache_bytes(self) -> int:
        return int(self.settings.clear_cache_threshold) or _MIN_CACHE_BYTES

    def _phases_within_a_step(self, lazy: _LazyModel, planner: Planner) -> list[phases.Phase]:
        found = [phases.teacher_phase(lazy.teacher, planner)] if lazy.teacher else []
        for tower in modality_of(lazy.model).towers:
            if tower.image_registry.pictures:
                found.append(phases.tower_phase(tower, planner))
        return found

    def _changes_that_fit(self, model: nn.Module, forecast: Forecast) -> tuple[str, ...]:
        """Find the changes of settings or of the model, any one of which would make the run fit."""
        trained_blocks = sum(1 for block in model.layers if trainable(block))
        with limits.holding(mx.set_cache_limit, _MIN_CACHE_BYTES):
            changes = changes_that_fit(forecast, trained_blocks)
        excess = forecast.process_bytes - self.budget.limit
        quantizing_is_enough = 0.7 * forecast.planner.memory.weights > excess
        is_full_fine_tuning = trainable(model) and not adapted_layers(model)
        if quantizing_is_enough and not is_quantized(model) and not is_full_fine_tuning:
            on_cpu = ", with cpu_float32: false" if backend.on_cpu() else ""
            changes.append(f"a 4-bit model{on_cpu}")
        return tuple(changes)


def _cache_bytes(need: Need, spare: int) -> int:
    """Size MLX's buffer cache to reuse a step's buffers, if there are `spare` bytes for that.

    Without a bound, batches of uneven sizes would keep filling it.
    """
    return max(_MIN_CACHE_BYTES, min(2 * need.peak_bytes, spare // 4, _MAX_CACHE_BYTES))
