"""`MemoryWatch`: tells a leak from a long batch, in our loop or in anyone's."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from mlxtune.errors import InputError
from mlxtune.events import Alarm
from mlxtune.memory import growth, meter
from mlxtune.memory.diagnosis import diagnose
from mlxtune.memory.limits import Budget

log = logging.getLogger(__name__)

# The footprint only means something once freed memory is given back, and that takes time. So it
# is judged at every so many iterations: a prime, to stay out of step with other periodic work.
AUDIT_EVERY = 11
_RISING_BYTES = 2**18
_BYTES_PER_CACHED_TOKEN = 48  # mlx-lm keeps each row as a list of Python integers.


class Watcher:
    """Follows the floor of MLX's memory and the rest of the process, phase by phase."""

    def __init__(self, budget_bytes: int, ledger: Callable[[], int] = lambda: 0) -> None:
        """`ledger` gives the live bytes that are known to come and go, such as gradients."""
        self.budget_bytes = budget_bytes
        self.stride_bytes = 0  # The largest recent growth in one iteration.
        self._ledger = ledger
        self._trends = {False: growth.Trend(growth.exact), True: growth.Trend(growth.noisy)}
        self._by_phase = {on_host: defaultdict[str, float](float) for on_host in self._trends}
        self._reported: dict[bool, Alarm] = {}
        self._hosts: deque[int] = deque(maxlen=3)
        self._iter = self._audited_at = 0

    @property
    def alarms(self) -> list[Alarm]:
        return list(self._reported.values())

    @contextmanager
    def phase(self, name: str, rare: bool = False) -> Iterator[None]:
        """Charge what stays behind to `name`.

        The footprint is audited around a `rare` phase always, and else only while it is rising.
        """
        rising = bool(self._hosts) and self._hosts[-1] - self._hosts[0] > _RISING_BYTES
        audit = rare or (rising and self._audit_due(self._iter + 1))
        floor, host = self._levels(audit)
        try:
            yield
        finally:
            floor_after, host_after = self._levels(audit)
            self._by_phase[False][name] += floor_after - floor
            self._by_phase[True][name] += (host_after - host) * (1 if rare else AUDIT_EVERY)

    def observe(self, iteration: int, needed_bytes: int, excused_rate: float = 0) -> list[Alarm]:
        """Call between steps. Returns what is new: a leak, or one that has become much faster.

        `needed_bytes` is what a step needs on top. Host growth up to `excused_rate` is normal.
        """
        audit = self._audit_due(iteration)
        floor, host = self._levels(audit)
        found = {False: self._add(False, iteration, floor)}
        if audit:
            found[True], self._audited_at = self._add(True, iteration, host), iteration
            self._hosts.append(host)
        self._iter = iteration
        fresh = []
        for on_host, seen in found.items():
            known = self._reported.get(on_host)
            least = 4 * known.bytes_per_iter if known else excused_rate * on_host
            if seen and seen.bytes_per_iter > least:
                fresh.append(self._raise(on_host, seen, needed_bytes))
        return fresh

    def explain(self, needed_bytes: int) -> Alarm | None:
        """When memory has run out before any rule was sure: what grew most since the start."""
        best: tuple[int, bool, growth.Growth] | None = None
        for on_host, level in zip((False, True), self._levels(True), strict=True):
            if first := self._trends[on_host].first:
                now = growth.Sample(self._iter, level, self._by_phase[on_host])
                if level - first.bytes > (best[0] if best else 2**24):
                    best = level - first.bytes, on_host, growth.Growth.between(first, now)
        if best is None or best[1] in self._reported:
            return None
        return self._raise(best[1], best[2], needed_bytes)

    def _audit_due(self, iteration: int) -> bool:
        return iteration - self._audited_at >= AUDIT_EVERY or not self._trends[True].first

    def _levels(self, audit: bool) -> tuple[int, int]:
        if not audit:
            return meter.active_bytes() - self._ledger(), 0
        reading = meter.read(settle=True)
        return reading.active_bytes - self._ledger(), reading.host_bytes

    def _add(self, on_host: bool, iteration: int, level: int) -> growth.Growth | None:
        trend = self._trends[on_host]
        if trend.latest:
            iters = iteration - self._audited_at if on_host else 1
            recent = self.stride_bytes * 7 // 8
            self.stride_bytes = max(recent, (level - trend.latest.bytes) // iters)
        return trend.add(growth.Sample(iteration, level, dict(self._by_phase[on_host])))

    def _raise(self, on_host: bool, seen: growth.Growth, needed_bytes: int) -> Alarm:
        spare = self.budget_bytes - meter.read(settle=True).process_bytes - needed_bytes
        self._reported[on_host] = diagnose(self._iter, seen, on_host, spare)
        return self._reported[on_host]


class MemoryWatch:
    """Names a memory leak in any MLX loop: call `step()` after each iteration.

    It is also a `training_callback` for mlx-lm's trainer. Alarms are logged as warnings, and
    collect in `alarms`. `memory_budget`, such as `"12GB"`, is what the iterations that are left
    count towards; by default, what the machine allows.
    """

    def __init__(self, memory_budget: int | str | None = None) -> None:
        try:
            budget = TypeAdapter(ByteSize).validate_python(memory_budget or 0)
        except ValidationError:
            raise InputError(f"memory_budget: {memory_budget!r} is not a size like 12GB.") from None
        self.alarms: list[Alarm] = []
        self._watcher = Watcher(Budget.of(budget).target)
        self._iter = 0

    def step(self) -> Alarm | None:
        """Call once the iteration's results are evaluated. Returns a new alarm, if any."""
        return self._observe(self._iter + 1)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Wrap parts of an iteration in this, and an alarm says in which one memory grows."""
        with self._watcher.phase(name):
            yield

    def on_train_loss_report(self, train_info: Mapping[str, Any]) -> None:
        # In its first epoch mlx-lm tokenizes rows as they come, and keeps them.
        tokens = train_info["trained_tokens"] / train_info["iteration"]
        self._observe(train_info["iteration"], _BYTES_PER_CACHED_TOKEN * tokens)

    def on_val_loss_report(self, val_info: Mapping[str, Any]) -> None:
        """What validation leaves behind shows at the next training report."""

    def _observe(self, iteration: int, excused_rate: float = 0) -> Alarm | None:
        self._iter = iteration
        reading = meter.read()
        fresh = self._watcher.observe(
            iteration, reading.peak_bytes - reading.active_bytes, excused_rate
        )
        for alarm in fresh:
            log.warning("Memory alarm at iteration %d: %s", alarm.iter, alarm.message)
        self.alarms += fresh
        return next(iter(fresh), None)
