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
from mlxtune.leaks import trend as growth
from mlxtune.leaks.search import ArraySearch, HostSearch, Search
from mlxtune.leaks.trend import Growth, Observation

# The footprint only means something once freed memory is given back, and that takes time. So it
# is judged at every so many iterations: a prime, to stay out of step with other periodic work.
AUDIT_EVERY = 11
_RISING_BYTES = 2**18
_NOTABLE_BYTES = 2**24


@dataclass(frozen=True)
class _Suspicion:
    """Growth that has reached `level`. It is named once it goes on, as the search must see it."""

    growth: Growth
    level: int
    search: Search


class _Memory:
    """One of the two that are watched: MLX's, or the host's."""

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        self.trend = growth.Trend(growth.noisy if on_host else growth.exact)
        self.by_phase = defaultdict[str, float](float)
        self.recent: deque[Observation] = deque(maxlen=AUDIT_EVERY)
        self.lowest: Observation | None = None
        self.suspicion: _Suspicion | None = None
        self.standing: tuple[Growth, Alarm] | None = None

    def note(self, iteration: int, level: int) -> Observation:
        self.recent.append(sample := Observation(iteration, level, dict(self.by_phase)))
        self.lowest = min(self.lowest or sample, sample, key=lambda each: each.bytes)
        return sample

    @property
    def steady_rise(self) -> int:
        """The least that each of the last three iterations has added. One jump is not a rate."""
        rises = [b.bytes - a.bytes for a, b in pairwise(self.recent)][-3:]
        return max(0, min(rises)) if len(rises) == 3 else 0


class LeakDetector:
    """Watches what is in memory between steps, when that should be the same every time."""

    def __init__(self, budget_bytes: int, pending: Callable[[], Arrays] = dict) -> None:
        """`pending` gives the arrays that are known to come and go, such as gradients."""
        self._budget_bytes, self._pending = budget_bytes, pending
        self._memories = self._mlx, self._host = _Memory(False), _Memory(True)
        self._audits: deque[int] = deque(maxlen=3)
        self._iter = self._audited_at = 0

    @property
    def alarms(self) -> list[Alarm]:
        """Those that stand."""
        return [memory.standing[1] for memory in self._memories if memory.standing]

    @property
    def stride_bytes(self) -> int:
        """How much the next iteration is expected to leave behind."""
        stairs = [memory.standing[0].stair for memory in self._memories if memory.standing]
        return max(sum(stairs), self._mlx.steady_rise)

    @contextmanager
    def phase(self, name: str, rare: bool = False) -> Iterator[None]:
        """Charge what stays behind to `name`.

        The footprint is audited around a `rare` phase always, and else only while it is rising.
        """
        rising = bool(self._audits) and self._audits[-1] - self._audits[0] > _RISING_BYTES
        audit = rare or (rising and self._audit_due(self._iter + 1))
        floor, host = self._levels(audit)
        yield
        floor_after, host_after = self._levels(audit)
        self._mlx.by_phase[name] += floor_after - floor
        self._host.by_phase[name] += (host_after - host) * (1 if rare else AUDIT_EVERY)

    def observe(
        self, iteration: int, needed_bytes: int, excused_rate: float = 0
    ) -> list[Alarm | AllClear]:
        """Call between steps. Returns what is new: a leak, a much faster one, or the end of one.

        `needed_bytes` is what a step needs on top. Host growth up to `excused_rate` is normal.
        """
        audit, self._iter = self._audit_due(iteration), iteration
        reading = meter.read(trim=audit)
        floor = reading.active_bytes - meter.tree_bytes(self._pending())
        news = [*self._judge(self._mlx, self._mlx.note(iteration, floor), needed_bytes)]
        self._host.note(iteration, reading.host_bytes)
        if self._host.suspicion:
            self._host.suspicion.search.wait()
        if audit:
            # Any reading may still count what was freed, so the lowest is nearest to the truth.
            host = min(reversed(self._host.recent), key=lambda sample: sample.bytes)
            self._audited_at = iteration
            self._audits.append(host.bytes)
            news += self._judge(self._host, host, needed_bytes, excused_rate)
        return news

    def conclude(self, needed_bytes: int) -> Iterator[Alarm]:
        """When memory runs out before a rule is sure: alarms for what keeps rising fast."""
        for memory in self._memories:
            if memory.standing or self._risen_bytes(memory) < _NOTABLE_BYTES:
                continue
            if memory.suspicion:
                yield self._raise(memory, needed_bytes)
            elif memory.steady_rise > _RISING_BYTES:
                seen = memory.trend.growth_over(list(memory.recent)[-4:])
                yield self._alarm(memory, seen, self._holder_of_rise(memory), needed_bytes)

    def causes(self) -> list[str]:
        """Sentences on where the memory has gone since the start."""
        found = [alarms.explain(alarm) for alarm in self.alarms]
        for memory in self._memories:
            if not memory.standing and (risen := self._risen_bytes(memory)) >= _NOTABLE_BYTES:
                holder = self._holder_of_rise(memory)
                found.append(alarms.explain_rise(memory.on_host, risen, memory.by_phase, holder))
        return found

    def close(self) -> None:
        """End any search that is under way."""
        for memory in self._memories:
            if memory.suspicion:
                memory.suspicion.search.cancel()

    def _judge(
        self, memory: _Memory, sample: Observation, needed_bytes: int, excused_rate: float = 0
    ) -> Iterator[Alarm | AllClear]:
        trend, suspicion = memory.trend, memory.suspicion
        seen = trend.add(sample)
        if memory.standing and trend.has_stopped(memory.standing[0]):
            (stopped, alarm), memory.standing = memory.standing, None
            trend.dismiss(stopped)
            yield alarms.withdraw(self._iter, alarm)
        elif suspicion:
            if self._level_above(memory, suspicion.level + suspicion.growth.stair // 2):
                yield self._raise(memory, needed_bytes)
            elif trend.has_stopped(suspicion.growth):
                memory.suspicion = None
                suspicion.search.cancel()
                trend.dismiss(suspicion.growth)
        elif seen:
            known = 4 * memory.standing[0].bytes_per_iter if memory.standing else 0
            is_news = seen.bytes_per_iter > max(known, excused_rate)
            if is_news and (
                level := self._level_above(memory, seen.last.low.bytes - seen.stair // 2)
            ):
                search = HostSearch() if memory.on_host else ArraySearch(self._ignored)
                memory.suspicion = _Suspicion(seen, level, search)

    def _level_above(self, memory: _Memory, least: int) -> int | None:
        """The present level, if it is still above `least` once it has settled."""
        level = memory.recent[-1].bytes
        if memory.on_host and level > least:
            level = footprint.lowest_bytes(least)
        return level if level > least else None

    def _raise(self, memory: _Memory, needed_bytes: int) -> Alarm:
        suspicion, memory.suspicion = memory.suspicion, None
        assert suspicion
        grown = memory.recent[-1].bytes - suspicion.level
        if memory.on_host:  # The latest reading may not have settled.
            grown = min(grown, suspicion.growth.stair)
        holder = suspicion.search.finish(grown) if grown > 0 else self._holder_of_rise(memory)
        suspicion.search.cancel()
        return self._alarm(memory, suspicion.growth, holder, needed_bytes)

    def _alarm(self, memory: _Memory, seen: Growth, holder: str | None, needed_bytes: int) -> Alarm:
        reading = meter.read(trim=True)
        host = min(reading.host_bytes, *(sample.bytes for sample in self._host.recent))
        spare = (
            self._budget_bytes - reading.process_bytes + reading.host_bytes - host - needed_bytes
        )
        alarm = alarms.diagnose(self._iter, seen, memory.on_host, spare, holder)
        memory.standing = seen, alarm
        return alarm

    def _risen_bytes(self, memory: _Memory) -> int:
        if not memory.lowest:
            return 0
        now = footprint.settled_bytes() if memory.on_host else memory.recent[-1].bytes
        return now - memory.lowest.bytes

    def _holder_of_rise(self, memory: _Memory) -> str | None:
        """Arrays can be found afterwards, but the host's allocations only while they are made."""
        if memory.on_host:
            return None
        return ArraySearch(self._ignored, begins_now=False).finish(self._risen_bytes(memory))

    def _ignored(self) -> list[object]:
        return list(self._pending().values())

    def _audit_due(self, iteration: int) -> bool:
        return iteration - self._audited_at >= AUDIT_EVERY or not self._audits

    def _levels(self, audit: bool) -> tuple[int, int]:
        pending = meter.tree_bytes(self._pending())
        if not audit:
            return meter.active_bytes() - pending, 0
        reading = meter.read(trim=True)
        return reading.active_bytes - pending, reading.host_bytes
