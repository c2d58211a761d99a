"""Load a model if it fits, and forecast its run."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune import device
from mlxtune.config import Config
from mlxtune.data.demand import Demand
from mlxtune.engine import Engine, Plan, Support, engine_for
from mlxtune.engine.trees import trainable
from mlxtune.memory import limits, meter, system
from mlxtune.memory.estimate import Estimate
from mlxtune.memory.forecast import MIN_CACHE_BYTES, Forecast, changes_that_fit
from mlxtune.memory.limits import Budget
from mlxtune.memory.planner import Costs, Ledger, Need, Planner
from mlxtune.memory.probe import Probe
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import is_quantized, materialize

log = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 2**30
_WARM_UP_BYTES = 24 * 2**20  # What the first step adds to the process: kernels and their buffers.


@dataclass(frozen=True)
class Job:
    """All that the memory of a run depends on. The model's arrays are still lazy."""

    config: Config
    files: ModelFiles
    model: nn.Module
    optimizer: optim.Optimizer
    demand: Demand
    budget: Budget

    def estimate(self) -> Forecast:
        """From shapes alone."""
        host = meter.read(settle=True).process_bytes + _WARM_UP_BYTES
        ledger = Ledger.of(self.model, self.optimizer)
        planner = self._planner(Estimate(self.model, self.files.setting), ledger, Support.TILES)
        return self._forecast(planner, host, None)

    def load(self, stored: Plan | None = None, pending: Any = ()) -> tuple[Engine | None, Forecast]:
        """Load the weights and measure. There is no engine if even they would pass the budget.

        `stored` is the plan of a resumed run, and `pending` its partly filled update.
        """
        ledger = Ledger.of(self.model, self.optimizer)
        if system.process_bytes() + ledger.resident + _WARM_UP_BYTES > self.budget.limit:
            return None, self.estimate()
        with limits.holding(mx.set_cache_limit, MIN_CACHE_BYTES):
            materialize(self.model, self.optimizer.state)
            self.model.train()
            engine = engine_for(self.model)
            live = meter.active_bytes()  # With whatever else the program holds.
            ledger = replace(ledger, weights=live - ledger.adapters - ledger.optimizer)
            planner = self._planner(Probe(engine), ledger, engine.support)
            forecast = self._forecast(planner, None, stored)
            materialize(pending)
        return engine, forecast

    def _planner(self, costs: Costs, ledger: Ledger, support: Support) -> Planner:
        config = self.config
        return Planner(
            costs,
            ledger,
            support,
            self.demand.train,
            self.demand.score,
            accumulates=config.grad_accumulation_steps > 1,
            always_recompute=config.grad_checkpoint,
            tile_tokens=config.tile_tokens or device.default_tile_tokens(self.model),
            tile_is_fixed=bool(config.tile_tokens),
        )

    def _forecast(self, planner: Planner, host: int | None, stored: Plan | None) -> Forecast:
        resident, cache = planner.ledger.resident, int(self.config.clear_cache_threshold)

        def host_bytes() -> int:
            reading = meter.read(settle=True)
            return host or reading.process_bytes - reading.cache_bytes - resident

        def room(budget: int) -> int:
            return budget - host_bytes() - resident - (cache or MIN_CACHE_BYTES)

        need = planner.choose(room(self.budget.target), stored)
        if need.bytes > room(self.budget.target):  # Probing has warmed up the host's libraries.
            need = planner.choose(room(self.budget.target), need.plan)
        if need.bytes > room(self.budget.target):
            need = planner.need(need.plan, room(self.budget.limit))
        cache = cache or _cache_bytes(need, room(self.budget.target) - need.bytes)
        seconds = need.step.seconds * self.demand.longest_batches or None
        details = self.demand.longest_rows, seconds
        forecast = Forecast(planner, need, self.budget, host_bytes(), cache, bool(host), *details)
        return forecast if forecast.fits else self._with_changes(forecast)

    def _with_changes(self, forecast: Forecast) -> Forecast:
        blocks = sum(1 for block in self.model.layers if trainable(block))
        changes = changes_that_fit(forecast, blocks)
        weights = forecast.planner.ledger.weights
        lighter = 0.7 * weights > forecast.process_bytes - self.budget.limit
        if lighter and not is_quantized(self.model) and self.config.fine_tune_type != "full":
            unconverted = device.on_cpu() and self.config.cpu_float32
            changes.append("a 4-bit model" + ", with cpu_float32: false" * unconverted)
        return replace(forecast, changes=tuple(changes), seconds=None)


def _cache_bytes(need: Need, spare: int) -> int:
    """Enough to reuse a step's buffers, if there is room. Unbounded, uneven batches fill it."""
    return max(MIN_CACHE_BYTES, min(need.peak_bytes, spare // 4, _MAX_CACHE_BYTES))
