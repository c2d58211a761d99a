"""Keep a run inside its memory: plan down, wait, or stop while it can still be saved."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Protocol, TypeVar

import mlx.core as mx

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.device import failures, limits, meter, system
from mlxtune.device.failures import Failure
from mlxtune.device.footprint import FootprintLag
from mlxtune.device.retries import RetryPolicy, stop_for
from mlxtune.engine import Engine, Plan, WeightLoader
from mlxtune.engine.patches import swapped
from mlxtune.engine.trees import Arrays
from mlxtune.errors import OutOfMemoryError
from mlxtune.generation.cache_layout import CacheLayout
from mlxtune.generation.sampler import Allowance
from mlxtune.leaks.detector import LeakDetector
from mlxtune.plan import explanation
from mlxtune.plan.demand import shape_of
from mlxtune.plan.extrapolation import Shape
from mlxtune.plan.forecast import Forecast, describe
from mlxtune.plan.phases import planned_length, reading_bytes
from mlxtune.plan.planner import Need
from mlxtune.rows import Row
from mlxtune.text import duration, size

T = TypeVar("T")

RESERVE_BYTES = 256 * 2**20  # Left free for the rest of the machine.
LONGEST_WAIT_SECONDS = 900
POLL_SECONDS = 1.0
_FULL_WITHIN_BYTES = 2**16  # MLX's buffer cache counts as full when it is so near to its limit.
_LEAST_WEIGHT_BYTES = 2**15  # A smaller rise between iterations is not a weight that was read.


class GuardedProcess(Protocol):
    """The process that a guard serves: it is told of plans and alarms, and counts failures."""

    @property
    def emit(self) -> events.Callback: ...

    @property
    def retries(self) -> RetryPolicy: ...


class Guard:
    """Owns the plan while a run is under way, and changes it when memory runs short.

    `preferred_plan` is the one for when other programs leave the memory free. `pending` gives the
    gradients of an update that is not complete yet.
    """

    def __init__(
        self,
        engine: Engine,
        forecast: Forecast,
        config: Config,
        pending: Callable[[], Arrays],
        owner: GuardedProcess,
    ) -> None:
        fits_target = forecast.process_bytes <= forecast.budget.target
        self._budget = forecast.budget.target if fits_target else forecast.budget.limit
        self.config = config
        self.detector = LeakDetector(self._budget, pending)
        self.preferred_plan = forecast.need.plan
        self.caching = forecast.caching
        self.joins_batches = forecast.planner.joins_batches
        self.longest_step_seconds = forecast.need.step.seconds
        self._engine = engine
        self._forecast = forecast
        self._planner = forecast.planner
        self._need = forecast.need
        self._pending = pending
        self._emit = owner.emit
        self._retries = owner.retries
        self._lag = FootprintLag()
        self._done = 0
        self._seen_bytes = 0  # The most that an iteration has really needed under this plan.
        self._squeezed_to: int | None = None  # The free memory that has forced a leaner plan.
        self._has_limits = False
        self._may_wait = True
        self._enforces_budget = True
        self._last_floor_bytes = self._floor_bytes()

    @property
    def plan(self) -> Plan:
        return self._need.plan

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout.of(self._engine.model)

    def explain(self, heading: str) -> None:
        """Show the first plan, and say where it is not what the settings ask for."""
        explanation.explain(self._forecast, self.config, heading)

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
                self._update_limits()
            yield

    def start(self, done: int) -> None:
        """Announce the plan and begin to watch memory, when `done` iterations have been run."""
        self._done = done
        self._seen_bytes = 0  # Filling the frozen cache was no iteration.
        self._announce()
        free = self._free()
        if free < self._needed_bytes:
            notices.warn(
                "little-free-memory",
                f"Other programs leave only {size(free)} free. Closing some would help.",
            )
            self._squeeze(free)
            self._may_wait = False  # It was like this from the start, so it may stay so.
        self.detector.observe(done, self._needed_bytes)

    def run(self, work: Callable[[Plan], T]) -> T:
        """Do work that changes nothing, and repeat it until the device confirms it.

        Only a lack of memory leads to a leaner plan.
        """
        while True:
            before = self._floor_bytes()
            result = _attempt(partial(work, self.plan))
            if not isinstance(result, Failure):
                self._seen_bytes = max(self._seen_bytes, mx.get_peak_memory() - before)
                return result
            self._recover(result)
            if result.kind == "memory":
                self._take_leaner_plan(result)

    def run_sampling(
        self,
        decode: Callable[[Allowance, WeightLoader], T],
        count: int,
        length: int,
        held_bytes: int = 0,
    ) -> T:
        """Sample `count` sequences of up to this `length`, and try again as `run` does.

        `decode` is told what it may use, which is enough for one such sequence, and which loader
        to read weights with. `held_bytes` of the caches are in memory already.
        """
        least_bytes = self.cache_layout.line_bytes(length)
        free_bytes = self._room(self._budget)
        room = free_bytes + held_bytes
        reading = reading_bytes(self._planner, self.plan, length, free_bytes)
        loader, fixed_bytes = self._sampling_loader(reading, room - least_bytes)
        if fixed_bytes + least_bytes > room:
            raise OutOfMemoryError(
                f"Sampling {length:,} tokens needs {size(fixed_bytes + least_bytes)}, but the"
                f" budget leaves {size(max(0, room))}. Sample fewer tokens, or raise memory_budget."
            )
        length = planned_length(length)
        allowance = Allowance(count, room - fixed_bytes, length, self.plan.tile_tokens)
        most_bytes = count * self.cache_layout.line_bytes(length)
        while True:
            # Above MLX's memory limit a GPU waits after each command buffer, and reuses no buffer.
            self._update_limits(fixed_bytes + min(allowance.bytes, most_bytes))
            try:
                result = _attempt(partial(decode, allowance, loader))
            finally:
                self._update_limits()
            if not isinstance(result, Failure):
                return result
            self._recover(result)
            if result.kind == "memory":
                allowance = self._halved(allowance, least_bytes, result)

    def admit(self, rows: Sequence[Row], trains: bool = True) -> None:
        """Plan anew for a batch that is larger than any that the data had announced."""
        if not rows:
            return
        shape = shape_of(rows, self._engine.profile.tile_cost)
        known = self._planner.train if trains else self._planner.score
        if known and shape.width <= known.width and shape.positions <= 1.03 * known.positions:
            return
        plan = self.plan
        if trains and not plan.part_tokens:
            plan = replace(plan, part_tokens=self._planner.lean_part_size_for(rows, shape))
        if known:
            shape = Shape.covering([known, shape])
        if trains:
            self._planner = self._planner.with_batches(shape, self._planner.score)
        else:
            self._planner = self._planner.with_batches(self._planner.train, shape)
        room = self._room(self._budget)
        need = self._planner.choose(room, plan)
        self._adopt(self._planner.keeping_some(need, room))
        self.preferred_plan = self.plan
        self._stay_within_budget()

    def clear_full_cache(self) -> None:
        """Empty MLX's buffer cache if it has reached its limit.

        The CPU's cache never evicts. Once it is full it recycles nothing, not even scalars, so the
        few that outlive an iteration would land in larger buffers and blur the floor.
        """
        if 0 <= self._forecast.cache_bytes - mx.get_cache_memory() < _FULL_WITHIN_BYTES:
            mx.clear_cache()

    def observe(self, done: int) -> None:
        """Look for leaks after an iteration, and emit the alarms that are raised or withdrawn."""
        self._done = done
        self._drop_weights()
        for news in self.detector.observe(done, self._needed_bytes):
            self._emit(news)

    def make_room(self, save: Callable[[], None]) -> None:
        """See that the next iteration will fit, in the budget and beside other programs.

        If it has to wait for memory, it calls `save` first.
        """
        self._drop_weights()
        self._stay_within_budget()
        self._adapt_to_free_memory(save)

    @property
    def _needed_bytes(self) -> int:
        """What an iteration needs, with half of the margin. A healthy run may use the other."""
        return max(self._need.peak_bytes, self._seen_bytes) + self._need.margin_bytes // 2

    @property
    def _pending_bytes(self) -> int:
        return meter.tree_bytes(self._pending())

    def _floor_bytes(self) -> int:
        """Return MLX's live memory apart from the pending gradients."""
        return meter.active_bytes() - self._pending_bytes

    def _drop_weights(self) -> None:
        """Drop weights that belong on disk, if a program has read them by calling the model."""
        if self._engine.whole_loader.streamed:
            if self._floor_bytes() > self._last_floor_bytes + _LEAST_WEIGHT_BYTES:
                self._engine.whole_loader.drop()
            self._last_floor_bytes = self._floor_bytes()

    def _recover(self, failure: Failure) -> None:
        """Clear up after a failure. Raise if one that is not about memory keeps coming."""
        meter.recover()  # Only out here has the exception let go of the failed step's arrays.
        if failure.kind != "memory":
            self._retries.note(failure, self._done)
            notices.warn("retrying", f"Trying again, because {failure.what}.")

    def _take_leaner_plan(self, failure: Failure) -> None:
        """Go one plan down after the device has run out of memory, or raise if there is none."""
        leaner = self._planner.below(self.plan)
        if not leaner:
            raise stop_for(failure, self._done, ", also under the leanest plan")
        notices.warn(
            "retrying-leaner",
            f"Trying again with a plan that needs less memory, because {failure.what}.",
        )
        self.preferred_plan = leaner[0]
        self._adopt(replace(self._need, plan=leaner[0]))  # Measuring might fail likewise.

    def _halved(self, allowance: Allowance, least_bytes: int, failure: Failure) -> Allowance:
        """Allow half as many sequences after the device has run out of memory, or raise."""
        if allowance.sequences == 1:
            raise stop_for(failure, self._done, ", also for one sequence at a time")
        at_once = max(1, min(allowance.sequences, allowance.bytes // least_bytes) // 2)
        notices.warn("sampling-fewer", f"Sampling {at_once} at a time, because {failure.what}.")
        return replace(allowance, sequences=at_once, bytes=max(least_bytes, allowance.bytes // 2))

    def _sampling_loader(self, needed: int, room: int) -> tuple[WeightLoader, int]:
        """Choose sampling's loader, and return it with what sampling needs apart from sequences.

        The weights that the frozen cache stands in for are read once if there is room for them,
        and otherwise for each token.
        """
        engine = self._engine
        with_all_weights = needed + self.caching.unread_bytes
        if not engine.loader.streamed and with_all_weights <= room:
            return engine.loader, with_all_weights
        if self._planner.fill:
            needed += self._planner.fill.bytes
        return engine.whole_loader, needed

    def _room(self, wanted: int) -> int:
        """Return what the budget leaves for an iteration. It is exact only if under `wanted`."""
        reading = meter.read()
        used = reading.process_bytes - reading.cache_bytes - self._pending_bytes
        room = self._budget - used - self._forecast.cache_bytes - self.detector.stride_bytes
        return room + self._lag.freed_bytes(reading) if room < wanted else room

    def _free(self) -> int:
        """Return what other programs leave for an iteration."""
        reading = meter.read()
        free = system.available_bytes() + reading.cache_bytes + self._pending_bytes - RESERVE_BYTES
        if free < self._needed_bytes:
            free += self._lag.freed_bytes(reading)
        return max(0, free)

    def _stay_within_budget(self) -> None:
        """If the next iteration would pass the budget, take a leaner plan or stop the run."""
        if not self._enforces_budget:
            return
        room = self._room(self._needed_bytes)
        if self._needed_bytes <= room:
            return
        for alarm in self.detector.conclude(self._needed_bytes):
            self._emit(alarm)
        leaner = self._planner.below(self.plan)
        if leaner and not self._restart_would_help():
            self._adopt(self._planner.choose(room, leaner[0]))
            self.preferred_plan = self.plan
        if self._needed_bytes > room:
            if self.config.on_leak != "warn":
                raise OutOfMemoryError(
                    self._why_stopped(f"pass the budget of {size(self._budget)}")
                )
            self._enforces_budget = False  # No leaner plan is left.

    def _adapt_to_free_memory(self, save: Callable[[], None]) -> None:
        """Slow down or wait while other programs take the memory, and speed up afterwards."""
        free = self._free()
        if free >= self._needed_bytes:
            self._may_wait = True
            if self._squeezed_to is not None and free > 1.5 * self._squeezed_to + RESERVE_BYTES:
                self._squeeze(free)
            return
        if not self._may_wait:
            return
        if self._restart_would_help():
            raise OutOfMemoryError(self._why_stopped("use up the machine's free memory"))
        self._emit(
            events.Alarm(
                self._done,
                cause="system",
                bytes_per_iter=0.0,
                iters_left=None,
                since_iter=self._done,
                phase=None,
                message=f"Other programs leave {size(free)} free, and a step needs"
                f" {size(self._needed_bytes)}. The run slows down or waits; closing some of them"
                " would help.",
            )
        )
        self._squeeze(free)
        if free < self._needed_bytes:
            save()
            self._wait()

    def _squeeze(self, free: int) -> None:
        """Take the fastest plan that fits in what other programs leave."""
        room = self._room(self._budget)
        plan = self._planner.choose(min(free, room), self.preferred_plan).plan
        self._adopt(self._planner.need(plan, room))
        self._squeezed_to = None if plan == self.preferred_plan else free

    def _wait(self) -> None:
        notices.warn(
            "waiting-for-memory", f"Waiting up to {duration(LONGEST_WAIT_SECONDS)} for free memory."
        )
        mx.clear_cache()
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while self._free() < self._needed_bytes and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._may_wait = False  # Swapping is slow, but it finishes.
        notices.inform("waiting-over", "Training continues.")

    def _restart_would_help(self) -> bool:
        return self.config.on_leak == "restart" and bool(self.detector.alarms)

    def _why_stopped(self, what: str) -> str:
        causes = self.detector.causes()
        if not self.detector.alarms:
            causes.append("Raise memory_budget, or lower max_seq_length.")
        return f"Stopped after iteration {self._done:,}: the next would {what}. {' '.join(causes)}"

    def _adopt(self, need: Need) -> None:
        has_changed = need.plan != self.plan
        self._need = need
        self._seen_bytes = 0
        self._update_limits()
        if has_changed:
            notices.warn("plan-changed", f"The plan is now to {describe(need.plan)}.")
            self._announce()

    def _update_limits(self, sampling_bytes: int = 0) -> None:
        """Set MLX's limits for a step, the teacher or tower that runs within one, and sampling."""
        forecast = self._forecast
        step_bytes = self._need.peak_bytes
        within_a_step = [phase.bytes for phase in forecast.phases if phase.is_within_a_step]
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
