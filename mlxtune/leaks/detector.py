"""Follow memory from one iteration to the next: suspect growth, raise an alarm, withdraw it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from mlxtune.device import footprint, meter
from mlxtune.engine.trees import Arrays
from mlxtune.events import Alarm, AllClear
from mlxtune.leaks import alarms
from mlxtune.leaks.search import ArraySearch, HostSearch, Search
from mlxtune.leaks.trend import Growth, Observation, Trend, exact, noisy

# The footprint only means something once freed memory is given back, and that takes time. So it
# is judged at every so many iterations: a prime, to stay out of step with other periodic work.
AUDIT_EVERY = 11
_RISING_BYTES = 2**18  # A smaller rise from one reading to the next is noise.
_NOTABLE_BYTES = 2**24  # A smaller rise since the start does not explain a lack of memory.


@dataclass(frozen=True)
class _Suspicion:
    """Growth that has reached `level`. Its alarm waits for more, so that `search` can see that."""

    growth: Growth
    level: int
    search: Search


@dataclass(frozen=True)
class _Leak:
    """Growth for which an alarm stands."""

    growth: Growth
    alarm: Alarm


class _Memory:
    """The readings and the state of one of the two memories: MLX's, or the host's."""

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        self.trend = Trend(noisy if on_host else exact)
        self.by_phase = defaultdict[str, float](float)
        self.recent: deque[Observation] = deque(maxlen=AUDIT_EVERY)
        self.lowest: Observation | None = None
        self.suspicion: _Suspicion | None = None
        self.leak: _Leak | None = None

    def record(self, iteration: int, level: int) -> Observation:
        observation = Observation(iteration, level, dict(self.by_phase))
        self.recent.append(observation)
        if not self.lowest or level < self.lowest.bytes:
            self.lowest = observation
        return observation

    @property
    def steady_rise(self) -> int:
        """The least that each of the last three iterations has added. One jump is not a rate."""
        rises = [later.bytes - earlier.bytes for earlier, later in pairwise(self.recent)][-3:]
        return max(0, min(rises)) if len(rises) == 3 else 0

    def level_above(self, least: int) -> int | None:
        """Return the present level, if it is still above `least` once it has settled."""
        level = self.recent[-1].bytes
        if self.on_host and level > least:
            level = footprint.lowest_bytes(least)
        return level if level > least else None

    def risen_bytes(self) -> int:
        """Return how far the present level is above the lowest so far."""
        if not self.lowest:
            return 0
        level = footprint.settled_bytes() if self.on_host else self.recent[-1].bytes
        return level - self.lowest.bytes


class LeakDetector:
    """Watches what is in memory between steps, when that should be the same every time.

    `pending` gives the arrays that are known to come and go, such as gradients.
    """

    def __init__(self, budget_bytes: int, pending: Callable[[], Arrays] = dict) -> None:
        self._budget_bytes = budget_bytes
        self._pending = pending
        self._mlx = _Memory(on_host=False)
        self._host = _Memory(on_host=True)
        self._memories = self._mlx, self._host
        self._audits: deque[int] = deque(maxlen=3)  # The host's level at the last few.
        self._iter = 0
        self._audited_at = 0

    @property
    def alarms(self) -> list[Alarm]:
        """The alarms that have not been withdrawn."""
        return [memory.leak.alarm for memory in self._memories if memory.leak]

    @property
    def stride_bytes(self) -> int:
        """How much the next iteration is expected to leave behind."""
        stairs = [memory.leak.growth.stair for memory in self._memories if memory.leak]
        return max(sum(stairs), self._mlx.steady_rise)

    @contextmanager
    def phase(self, name: str, rare: bool = False) -> Iterator[None]:
        """Charge what stays behind to `name`.

        The footprint is audited around a `rare` phase always, and else only while it is rising.
        """
        is_rising = bool(self._audits) and self._audits[-1] - self._audits[0] > _RISING_BYTES
        audit = rare or (is_rising and self._is_audit_due(self._iter + 1))
        mlx_before, host_before = self._levels(audit)
        yield
        mlx_after, host_after = self._levels(audit)
        iters_stood_for = 1 if rare else AUDIT_EVERY
        self._mlx.by_phase[name] += mlx_after - mlx_before
        self._host.by_phase[name] += (host_after - host_before) * iters_stood_for

    def observe(
        self, iteration: int, needed_bytes: int, excused_rate: float = 0
    ) -> list[Alarm | AllClear]:
        """Read the memory between steps, and return what is new.

        That may be a leak, a much faster one, or the end of one. `needed_bytes` is what a step
        needs on top. Host growth up to `excused_rate` is normal.
        """
        audit = self._is_audit_due(iteration)
        self._iter = iteration
        reading = meter.read(trim=audit)
        floor = reading.active_bytes - meter.tree_bytes(self._pending())
        news = [self._judge(self._mlx, self._mlx.record(iteration, floor), needed_bytes)]
        self._host.record(iteration, reading.host_bytes)
        if self._host.suspicion:
            self._host.suspicion.search.wait()
        if audit:
            # Any reading may still count what was freed, so the lowest is nearest to the truth.
            lowest = min(reversed(self._host.recent), key=lambda each: each.bytes)
            self._audited_at = iteration
            self._audits.append(lowest.bytes)
            news.append(self._judge(self._host, lowest, needed_bytes, excused_rate))
        return [event for event in news if event]

    def conclude(self, needed_bytes: int) -> Iterator[Alarm]:
        """Yield alarms for what keeps rising fast, when memory runs out before a rule is sure."""
        for memory in self._memories:
            if memory.leak or memory.risen_bytes() < _NOTABLE_BYTES:
                continue
            if memory.suspicion:
                yield self._confirm_suspicion(memory, needed_bytes)
            elif memory.steady_rise > _RISING_BYTES:
                growth = memory.trend.growth_over(list(memory.recent)[-4:])
                yield self._start_alarm(memory, growth, self._holder_of_rise(memory), needed_bytes)

    def causes(self) -> list[str]:
        """Return sentences on where the memory has gone since the start."""
        sentences = [alarms.explain(alarm) for alarm in self.alarms]
        for memory in self._memories:
            if memory.leak:
                continue
            risen = memory.risen_bytes()
            if risen >= _NOTABLE_BYTES:
                holder = self._holder_of_rise(memory)
                sentences.append(
                    alarms.explain_rise(memory.on_host, risen, memory.by_phase, holder)
                )
        return sentences

    def close(self) -> None:
        """End any search that is under way."""
        for memory in self._memories:
            if memory.suspicion:
                memory.suspicion.search.cancel()

    def _judge(
        self, memory: _Memory, observation: Observation, needed_bytes: int, excused_rate: float = 0
    ) -> Alarm | AllClear | None:
        """Add a reading to the trend, and withdraw an alarm, or settle or begin a suspicion."""
        trend, leak, suspicion = memory.trend, memory.leak, memory.suspicion
        growth = trend.add(observation)
        if leak and trend.has_stopped(leak.growth):
            memory.leak = None
            trend.dismiss(leak.growth)
            return alarms.withdraw(self._iter, leak.alarm)
        if suspicion:
            if memory.level_above(suspicion.level + suspicion.growth.stair // 2):
                return self._confirm_suspicion(memory, needed_bytes)
            if trend.has_stopped(suspicion.growth):
                memory.suspicion = None
                suspicion.search.cancel()
                trend.dismiss(suspicion.growth)
        elif growth:
            known_rate = 4 * leak.growth.bytes_per_iter if leak else 0
            if growth.bytes_per_iter > max(known_rate, excused_rate):
                self._suspect(memory, growth)
        return None

    def _suspect(self, memory: _Memory, growth: Growth) -> None:
        """Begin to search for the holder, unless the level has fallen again."""
        level = memory.level_above(growth.last.low.bytes - growth.stair // 2)
        if level:
            search = HostSearch() if memory.on_host else ArraySearch(self._ignored)
            memory.suspicion = _Suspicion(growth, level, search)

    def _confirm_suspicion(self, memory: _Memory, needed_bytes: int) -> Alarm:
        """End the search, and start an alarm that names what it has found."""
        suspicion = memory.suspicion
        assert suspicion
        memory.suspicion = None
        grown = memory.recent[-1].bytes - suspicion.level
        if memory.on_host:  # The latest reading may not have settled.
            grown = min(grown, suspicion.growth.stair)
        holder = suspicion.search.finish(grown) if grown > 0 else self._holder_of_rise(memory)
        suspicion.search.cancel()
        return self._start_alarm(memory, suspicion.growth, holder, needed_bytes)

    def _start_alarm(
        self, memory: _Memory, growth: Growth, holder: str | None, needed_bytes: int
    ) -> Alarm:
        reading = meter.read(trim=True)
        mlx_bytes = reading.process_bytes - reading.host_bytes
        host_bytes = min(reading.host_bytes, *(each.bytes for each in self._host.recent))
        spare = self._budget_bytes - mlx_bytes - host_bytes - needed_bytes
        alarm = alarms.diagnose(self._iter, growth, memory.on_host, spare, holder)
        memory.leak = _Leak(growth, alarm)
        return alarm

    def _holder_of_rise(self, memory: _Memory) -> str | None:
        """Name what holds the rise since the start, although no search has watched it.

        Arrays can be found afterwards, but the host's allocations only while they are made.
        """
        if memory.on_host:
            return None
        return ArraySearch(self._ignored, begins_now=False).finish(memory.risen_bytes())

    def _ignored(self) -> list[object]:
        return list(self._pending().values())

    def _is_audit_due(self, iteration: int) -> bool:
        return iteration - self._audited_at >= AUDIT_EVERY or not self._audits

    def _levels(self, audit: bool) -> tuple[int, int]:
        """Read MLX's level and the host's. Without an `audit`, the host's is given as 0."""
        pending = meter.tree_bytes(self._pending())
        if not audit:
            return meter.active_bytes() - pending, 0
        reading = meter.read(trim=True)
        return reading.active_bytes - pending, reading.host_bytes
