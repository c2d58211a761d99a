"""Load a model in the way that fits, and forecast its run."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn

from mlxtune import device
from mlxtune.data.demand import Demand
from mlxtune.engine import Engine, Plan, Support, engine_for
from mlxtune.engine.split import Split
from mlxtune.engine.sweep import NotStreamableError
from mlxtune.engine.trees import trainable
from mlxtune.memory import footprint, limits, meter, system
from mlxtune.memory.advice import changes_that_fit
from mlxtune.memory.estimate import Estimate
from mlxtune.memory.forecast import Forecast
from mlxtune.memory.limits import Budget
from mlxtune.memory.planner import Costs, Ledger, Need, Planner
from mlxtune.memory.probe import Probe
from mlxtune.model.weights import is_quantized, materialize
from mlxtune.objectives import objective_of
from mlxtune.run.prepare import Built, Recipe, build

log = logging.getLogger(__name__)

_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 8 * 2**20, 2**30
_WORTH_COLLECTING_BYTES = 2**16  # A collection takes longer than a small model's whole plan.
_WORTH_TIMING_STEPS = 20  # Timing takes up to half a step.
_WARM_UP_BYTES = 24 * 2**20  # What the first step adds to the process: kernels and their buffers.


@dataclass(frozen=True)
class Fitted:
    """There is no engine if nothing was loaded."""

    built: Built
    engine: Engine | None
    forecast: Forecast


@dataclass(frozen=True)
class Job:
    """All that the memory of a run depends on. `stored` is the plan of a resumed run."""

    recipe: Recipe
    demand: Demand
    budget: Budget
    stored: Plan | None = None

    def fit(self, verify: Callable[[nn.Module], None] = lambda _: None) -> Fitted:
        """Weights stay in memory if they can. `verify` may refuse a model before they are read."""
        offload = self.recipe.config.offload
        if offload != "auto":
            return self._advised(self._try(offload == "all", self.budget.limit, verify))
        found = self._try(False, self.budget.target, verify)
        if found.forecast.process_bytes <= self.budget.target:
            return found
        resident_bytes, weights = (
            found.forecast.process_bytes,
            found.forecast.planner.ledger.weights,
        )
        if found.engine and weights < min(resident_bytes - self.budget.target, resident_bytes / 10):
            return self._advised(found)  # The weights are not what is too large.
        del found
        try:
            found = self._try(True, self.budget.limit, verify)
            if found.forecast.process_bytes < resident_bytes:
                return self._advised(found)
            del found
        except NotStreamableError as refusal:
            log.warning("%s", refusal)
        return self._advised(self._try(False, self.budget.limit, verify))

    def _try(self, streamed: bool, limit: int, verify: Callable[[nn.Module], None]) -> Fitted:
        if meter.active_bytes() > _WORTH_COLLECTING_BYTES:
            gc.collect()  # An earlier model has to go first.
        mx.clear_cache()
        host = footprint.settled_bytes() + meter.active_bytes() + _WARM_UP_BYTES
        built = build(self.recipe, self.budget.target - system.process_bytes(), streamed)
        verify(built.model)
        model, streaming = built.model, built.streaming
        ledger = Ledger.of(model, built.optimizer, streaming.arrays() if streaming else [])
        passing = streaming.largest_bytes() if streaming else 0
        if self.recipe.hollow or host + ledger.resident + passing > limit:
            costs = Estimate(model, passing)
            planner = self._planner(built, costs, ledger, Support.TILES)
            return Fitted(built, None, self._forecast(planner, host))
        with limits.holding(mx.set_cache_limit, _MIN_CACHE_BYTES):
            materialize(model, built.optimizer.state, but=streaming.arrays() if streaming else [])
            model.train()
            engine = engine_for(model, streaming)
            live = meter.active_bytes()  # With whatever else the program holds.
            ledger = replace(ledger, weights=live - ledger.adapters - ledger.optimizer)
            planner = self._planner(built, Probe(engine), ledger, engine.support)
            planner = replace(planner, max_tiled_width=engine.max_tiled_width)
            return Fitted(built, engine, self._forecast(planner, None))

    def _planner(self, built: Built, costs: Costs, ledger: Ledger, support: Support) -> Planner:
        config, train = self.recipe.config, self.demand.train
        if train and built.streaming:  # A whole update passes each block while it is loaded.
            train = train.times(min(config.grad_accumulation_steps, config.iters))
        return Planner(
            costs,
            ledger,
            support,
            train,
            self.demand.score,
            accumulates=config.grad_accumulation_steps > 1,
            always_recompute=config.grad_checkpoint or bool(built.streaming),
            tile_tokens=config.tile_tokens or device.default_tile_tokens(built.model),
            tile_is_fixed=bool(config.tile_tokens),
            offload=config.offload,
            blocks=len(built.model.layers) - Split(built.model).first_trained,
            sizes=self.demand.sizes,
            sides=config.sides,
            has_reference=objective_of(config).needs_reference,
        )

    def _forecast(self, planner: Planner, host: int | None) -> Forecast:
        resident, cache = planner.ledger.resident, int(self.recipe.config.clear_cache_threshold)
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
        most_cache = cache or _cache_bytes(need, room(budget.target) - need.bytes)
        steps = demand.longest_batches
        if demand.train and planner.train:
            steps *= demand.train.rows / planner.train.rows
        if steps >= _WORTH_TIMING_STEPS and need.bytes <= room(budget.limit):
            spare = max(most_cache, min(need.peak_bytes, room(budget.target) - need.bytes))
            with limits.holding(mx.set_cache_limit, spare):
                need = planner.timed(need, room(budget.limit))
            mx.clear_cache()
        details = most_cache, least_cache, bool(cache), bool(host), demand.longest_rows, steps
        return Forecast(planner, need, budget, host_bytes, *details)

    def _advised(self, found: Fitted) -> Fitted:
        forecast, model, config = found.forecast, found.built.model, self.recipe.config
        if forecast.fits:
            return found
        with limits.holding(mx.set_cache_limit, _MIN_CACHE_BYTES):
            changes = changes_that_fit(forecast, sum(1 for b in model.layers if trainable(b)))
        lighter = 0.7 * forecast.planner.ledger.weights > forecast.process_bytes - self.budget.limit
        if lighter and not is_quantized(model) and config.fine_tune_type != "full":
            unconverted = device.on_cpu() and config.cpu_float32
            changes.append("a 4-bit model" + ", with cpu_float32: false" * unconverted)
        return replace(found, forecast=replace(forecast, changes=tuple(changes)))


def _cache_bytes(need: Need, spare: int) -> int:
    """Enough to reuse a step's buffers, if there is room. Unbounded, uneven batches fill it."""
    return max(_MIN_CACHE_BYTES, min(2 * need.peak_bytes, spare // 4, _MAX_CACHE_BYTES))
