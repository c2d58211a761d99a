"""Keep a run inside its memory: plan down, wait, or stop while it can still be saved."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Protocol, TypeVar

import mlx.core as mx

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.device import failures, limits, meter, system
from mlxtune.device.failures import Failure
from mlxtune.device.footprint import Lag
from mlxtune.device.retries import RetryPolicy, stop_for
from mlxtune.engine import Engine, Plan, Support, WeightLoader
from mlxtune.engine.patches import swapped
from mlxtune.engine.trees import Arrays
from mlxtune.errors import OutOfMemoryError
from mlxtune.generation.sampler import SequenceCost
from mlxtune.leaks.detector import LeakDetector
from mlxtune.plan.demand import shape_of
from mlxtune.plan.extrapolation import Shape
from mlxtune.plan.forecast import Forecast, describe
from mlxtune.plan.phases import reading_bytes
from mlxtune.plan.planner import Need
from mlxtune.rows import Row
from mlxtune.text import duration, size

log = logging.getLogger(__name__)

T = TypeVar("T")

RESERVE_BYTES = 256 * 2**20  # Left free for the rest of the machine.
LONGEST_WAIT_SECONDS = 900
POLL_SECONDS = 1.0
_ROOMY_UP_TO = 0.8  # Of the budget.
_FULL_WITHIN_BYTES = 2**16
_LEAST_WEIGHT_BYTES = 2**15


class Owner(Protocol):
    """Is told of plans and alarms, and counts the device's failures."""

    @property
    def emit(self) -> events.Callback: ...

    @property
    def retries(self) -> RetryPolicy: ...


class Guard:
    """Owns the plan while a run is under way. `pending` gives a partial update's gradients."""

    def __init__(
        self,
        engine: Engine,
        forecast: Forecast,
        config: Config,
        pending: Callable[[], Arrays],
        owner: Owner,
    ) -> None:
        fits_target = forecast.process_bytes <= forecast.budget.target
        self._budget = forecast.budget.target if fits_target else forecast.budget.limit
        self.detector = LeakDetector(self._budget, pending)
        self.preferred_plan = (
            forecast.need.plan
        )  # The plan for when other programs leave the memory free.
        self.caching, self.joins_batches = forecast.caching, forecast.planner.joins_batches
        self._engine, self._forecast = engine, forecast
        self._planner = forecast.planner
        self.config, self._on_leak = config, config.on_leak
        self._has_limits = False
        self._sequence_cost: SequenceCost | None = None
        self._pending = pending
        self._emit = owner.emit
        self._retries = owner.retries
        self._lag = Lag()
        self._need = forecast.need
        self._seen_bytes = 0  # The most that an iteration has really needed under this plan.
        self._squeezed_to: int | None = None
        self._may_wait = True
        self._minds_budget = True
        self._done = 0
        self._floor_bytes = meter.active_bytes() - self._pending_bytes

    @property
    def plan(self) -> Plan:
        return self._need.plan

    def explain(self, heading: str) -> None:
        """Show the plan, and say where it is not what the settings ask for."""
        forecast, settings, planner = self._forecast, self.config, self._planner
        asked = settings.grad_checkpoint or settings.offload in ("activations", "all")
        is_slowed = planner.train and self.plan.recompute and not asked
        is_tight = is_slowed or forecast.process_bytes > _ROOMY_UP_TO * forecast.budget.target
        log.info("%s%s", heading, forecast.as_text() if is_tight else forecast.in_brief())
        if not settings.trains:  # The run has given these notes already.
            return
        if is_slowed:
            log.warning("Activations that would not fit are recomputed, which takes longer.")
        if planner.support is Support.WHOLE and settings.offload == "activations":
            log.warning("offload has no effect on a model that trains by plain autodiff.")
        if settings.cache_frozen is True and not self.caching.cache:
            notices.warn(
                "cache-frozen-unused", f"cache_frozen has no effect, because {self.caching.reason}."
            )
        if settings.memory_budget and forecast.budget.is_default:
            log.warning("memory_budget is more than this machine has, so the default applies.")
        elif (recommended := limits.recommended_bytes()) and forecast.budget.target > recommended:
            log.warning(
                "memory_budget is above the %s that Metal recommends for this Mac. A run that uses"
                " more may swap or fail. Lower memory_budget, or leave it out.",
                size(recommended),
            )
        if forecast.process_bytes > forecast.budget.target:
            log.warning(
                "This is more than the machine can comfortably give, so it may swap. Close other"
                " programs, or lower batch_size or max_seq_length."
            )

    @contextmanager
    def limits(self) -> Iterator[None]:
        """Set MLX's limits for the plan, and put the program's own back afterwards."""
        with ExitStack() as stack:
            if not self._has_limits:
                wired = limits.wired_bytes(self.config.wired_limit)
                stack.enter_context(limits.holding(mx.set_wired_limit, wired))
                stack.enter_context(limits.holding(mx.set_memory_limit, mx.get_memory_limit()))
                stack.enter_context(limits.holding(mx.set_cache_limit, self._forecast.cache_bytes))
                stack.enter_context(swapped(self, "_has_limits", True))
                self._bound_cache()
            yield

    def start(self, done: int) -> None:
        self._done, self._seen_bytes = done, 0  # Filling the frozen cache was no iteration.
        self._announce()
        if (free := self._free()) < self._bytes:
            log.warning("Other programs leave only %s free. Closing some would help.", size(free))
            self._squeeze(free)
            self._may_wait = False  # It was like this from the start, so it may stay so.
        self.detector.observe(done, self._bytes)

    def run(self, work: Callable[[Plan], T]) -> T:
        """Do work that changes nothing, and repeat it until the device confirms it.

        Only a lack of memory leads to a leaner plan.
        """
        while True:
            before = meter.active_bytes() - self._pending_bytes
            result = _attempt(partial(work, self.plan))
            if not isinstance(result, Failure):
                self._seen_bytes = max(self._seen_bytes, mx.get_peak_memory() - before)
                return result
            if self._is_lack_of_memory(result):
                if not (leaner := self._planner.below(self.plan)):
                    raise stop_for(result, self._done, ", also under the leanest plan")
                log.warning(
                    "Trying again with a plan that needs less memory, because %s.", result.what
                )
                self.preferred_plan = leaner[0]
                self._adopt(replace(self._need, plan=leaner[0]))  # Measuring might fail likewise.

    def run_sampling(self, decode: Callable[[int, WeightLoader], T], count: int, length: int) -> T:
        """Like `run`. `decode` is told how many of `count` sequences of this length fit at once.

        The weights that the frozen cache stands in for are read once if there is room for them,
        and otherwise for each token.
        """
        engine, caching = self._engine, self.caching
        self._sequence_cost = self._sequence_cost or SequenceCost.of(engine.model)
        each, room = self._sequence_cost.at(length), self._room(self._budget)
        reading = reading_bytes(self._planner, self.plan, length, room)
        loader = engine.whole_loader
        if not engine.loader.streamed and reading + each + caching.unread_bytes <= room:
            loader, reading = engine.loader, reading + caching.unread_bytes
        elif self._planner.fill:
            reading += self._planner.fill.bytes
        if not (at_once := max(0, min(count, (room - reading) // each))):
            raise OutOfMemoryError(
                f"Sampling {length:,} tokens needs {size(reading + each)}, but the budget leaves"
                f" {size(max(0, room))}. Sample fewer tokens, or raise memory_budget."
            )
        while True:
            # Above MLX's memory limit a GPU waits after each command buffer, and reuses no buffer.
            self._bound_cache(reading + at_once * each)
            try:
                result = _attempt(partial(decode, at_once, loader))
            finally:
                self._bound_cache()
            if not isinstance(result, Failure):
                return result
            if self._is_lack_of_memory(result):
                if not (at_once := at_once // 2):
                    raise stop_for(result, self._done, ", also for one sequence at a time")
                log.warning("Sampling %d at a time, because %s.", at_once, result.what)

    def admit(self, rows: Sequence[Row], trains: bool = True) -> None:
        """Plan anew for a batch that is larger than any that the data had announced."""
        if not rows:
            return
        planner, shape = self._planner, shape_of(rows)
        known = planner.train if trains else planner.score
        if known and shape.width <= known.width and shape.positions <= 1.03 * known.positions:
            return
        shape = Shape.covering([known, shape]) if known else shape
        batches = (shape, planner.score) if trains else (planner.train, shape)
        self._planner = planner = planner.with_batches(*batches)
        room = self._room(self._budget)
        self._adopt(planner.keeping_some(planner.choose(room, self.plan), room))
        self.preferred_plan = self.plan
        self._mind_budget()

    def clear_full_cache(self) -> None:
        """The CPU's cache never evicts. Once it is full it recycles nothing, not even scalars, so
        the few that outlive an iteration would land in larger buffers and blur the floor.
        """
        if self._forecast.cache_bytes - mx.get_cache_memory() in range(_FULL_WITHIN_BYTES):
            mx.clear_cache()

    def observe(self, done: int) -> None:
        self._done = done
        self._drop_weights()
        for news in self.detector.observe(done, self._bytes):
            self._emit(news)

    def make_room(self, save: Callable[[], None]) -> None:
        """Before an iteration: see that it will fit, in the budget and beside other programs."""
        self._drop_weights()
        self._mind_budget()
        self._mind_system(save)

    @property
    def _bytes(self) -> int:
        """A healthy run may use up half of the margin."""
        return max(self._need.peak_bytes, self._seen_bytes) + self._need.margin_bytes // 2

    @property
    def _pending_bytes(self) -> int:
        return meter.tree_bytes(self._pending())

    def _drop_weights(self) -> None:
        """A program that calls the model itself reads weights that are meant to stay on disk."""
        if self._engine.whole_loader.streamed:
            if meter.active_bytes() - self._pending_bytes > self._floor_bytes + _LEAST_WEIGHT_BYTES:
                self._engine.whole_loader.drop()
            self._floor_bytes = meter.active_bytes() - self._pending_bytes

    def _is_lack_of_memory(self, failure: Failure) -> bool:
        """Clears up after a failure. Raises if one of another kind keeps coming."""
        meter.recover()  # Only out here has the exception let go of the failed step's arrays.
        if failure.kind != "memory":
            self._retries.note(failure, self._done)
            log.warning("Trying again, because %s.", failure.what)
        return failure.kind == "memory"

    def _room(self, wanted: int) -> int:
        """What the budget leaves for an iteration. It is exact only if that is under `wanted`."""
        reading = meter.read()
        used = reading.process_bytes - reading.cache_bytes - self._pending_bytes
        room = self._budget - used - self._forecast.cache_bytes - self.detector.stride_bytes
        return room + self._lag.freed_bytes(reading) if room < wanted else room

    def _free(self) -> int:
        """What other programs leave for an iteration."""
        reading = meter.read()
        free = system.available_bytes() + reading.cache_bytes + self._pending_bytes - RESERVE_BYTES
        return max(0, free + self._lag.freed_bytes(reading) if free < self._bytes else free)

    def _mind_budget(self) -> None:
        if not self._minds_budget or self._bytes <= (room := self._room(self._bytes)):
            return
        for alarm in self.detector.conclude(self._bytes):
            self._emit(alarm)
        leaner = self._planner.below(self.plan)
        if leaner and not self._restart_would_help():
            self._adopt(self._planner.choose(room, leaner[0]))
            self.preferred_plan = self.plan
        if self._bytes > room:
            if self._on_leak != "warn":
                raise OutOfMemoryError(
                    self._why_stopped(f"pass the budget of {size(self._budget)}")
                )
            self._minds_budget = False  # No leaner plan is left.

    def _mind_system(self, save: Callable[[], None]) -> None:
        free = self._free()
        if free >= self._bytes:
            self._may_wait = True
            if self._squeezed_to is not None and free > 1.5 * self._squeezed_to + RESERVE_BYTES:
                self._squeeze(free)
            return
        if not self._may_wait:
            return
        if self._restart_would_help():
            raise OutOfMemoryError(self._why_stopped("use up the machine's free memory"))
        message = f"Other programs leave {size(free)} free, and a step needs {size(self._bytes)}."
        message += " The run slows down or waits; closing some of them would help."
        self._emit(events.Alarm(self._done, "system", 0.0, None, self._done, None, message))
        self._squeeze(free)
        if free < self._bytes:
            save()
            self._wait()

    def _squeeze(self, free: int) -> None:
        """Take the fastest plan that fits in what other programs leave."""
        room = self._room(self._budget)
        plan = self._planner.choose(min(free, room), self.preferred_plan).plan
        self._adopt(self._planner.need(plan, room))
        self._squeezed_to = None if plan == self.preferred_plan else free

    def _wait(self) -> None:
        log.warning("Waiting up to %s for free memory.", duration(LONGEST_WAIT_SECONDS))
        mx.clear_cache()
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while self._free() < self._bytes and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._may_wait = False  # Swapping is slow, but it finishes.
        log.info("Training continues.")

    def _restart_would_help(self) -> bool:
        return self._on_leak == "restart" and bool(self.detector.alarms)

    def _why_stopped(self, what: str) -> str:
        causes = self.detector.causes()
        if not self.detector.alarms:
            causes.append("Raise memory_budget, or lower max_seq_length.")
        return f"Stopped after iteration {self._done:,}: the next would {what}. {' '.join(causes)}"

    def _adopt(self, need: Need) -> None:
        changed, self._need, self._seen_bytes = need.plan != self.plan, need, 0
        self._bound_cache()
        if changed:
            log.warning("The plan is now to %s.", describe(need.plan))
            self._announce()

    def _bound_cache(self, sampling_bytes: int = 0) -> None:
        """Set MLX's limits for a step, the teacher or tower that runs within one, and sampling."""
        forecast, step_bytes = self._forecast, self._need.peak_bytes
        within_a_step = [phase.bytes for phase in forecast.phases if phase.name != "sampling"]
        most = max(step_bytes, sampling_bytes, *within_a_step)
        carried = 0 if forecast.cache_is_fixed else step_bytes
        limits.bound_cache(forecast.cache_bytes, carried, forecast.planner.memory.resident + most)

    def _announce(self) -> None:
        forecast = replace(self._forecast, need=self._need)
        self._emit(
            events.Planned(
                self._done,
                **asdict(self.plan),
                weights_on_disk=bool(self._planner.memory.streamed),
                peak_bytes=forecast.peak_bytes,
                process_bytes=forecast.process_bytes,
                budget_bytes=self._budget,
                cached_blocks=self.caching.blocks,
            )
        )


def _attempt(work: Callable[[], T]) -> T | Failure:
    """Do the work, and return its result, or the way in which the device failed."""
    mx.reset_peak_memory()
    try:
        result = work()
        mx.synchronize()  # An evaluation can return before Metal knows that it has failed.
    except (RuntimeError, MemoryError) as error:
        if failure := failures.recognize(error):
            return failure
        raise
    return result
