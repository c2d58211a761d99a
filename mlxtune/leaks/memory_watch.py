"""`MemoryWatch`: tells a leak from a long batch, in anyone's loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from mlxtune import notices
from mlxtune.device import meter
from mlxtune.device.limits import Budget
from mlxtune.errors import InputError
from mlxtune.events import Alarm
from mlxtune.leaks.detector import LeakDetector
from mlxtune.text import printable

_BYTES_PER_CACHED_TOKEN = 48  # mlx-lm keeps each row as a list of Python integers.


class MemoryWatch:
    """Names a memory leak in any MLX loop: call `step()` after each iteration.

    It is also a `training_callback` for mlx-lm's trainer. Alarms are logged as warnings, and
    stay in `alarms` until the growth stops. `memory_budget`, such as `"12GB"`, is what the
    iterations that are left count towards; by default, what the machine allows.
    """

    def __init__(self, memory_budget: int | str | None = None) -> None:
        try:
            budget = TypeAdapter(ByteSize).validate_python(memory_budget or 0)
        except ValidationError:
            raise InputError(f"memory_budget: {memory_budget!r} is not a size like 12GB.") from None
        self.alarms: list[Alarm] = []
        self._detector = LeakDetector(Budget.of(budget).target)
        self._iter = 0

    def step(self) -> Alarm | None:
        """Read the memory once an iteration's results are evaluated. Return a new alarm, if any."""
        return self._observe(self._iter + 1)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Wrap parts of an iteration in this, and an alarm says in which one memory grows."""
        with self._detector.phase(name):
            yield

    def on_train_loss_report(self, train_info: Mapping[str, Any]) -> None:
        # In its first epoch mlx-lm tokenizes rows as they come, and keeps them.
        tokens = train_info["trained_tokens"] / train_info["iteration"]
        self._observe(train_info["iteration"], _BYTES_PER_CACHED_TOKEN * tokens)

    def on_val_loss_report(self, val_info: Mapping[str, Any]) -> None:
        """Do nothing, since what validation leaves behind shows at the next training report."""

    def _observe(self, iteration: int, excused_rate: float = 0) -> Alarm | None:
        self._iter = iteration
        reading = meter.read()
        needed = reading.peak_bytes - reading.active_bytes
        raised = []
        for news in self._detector.observe(iteration, needed, excused_rate):
            if isinstance(news, Alarm):
                notices.warn(
                    "memory-alarm",
                    f"Memory alarm at iteration {iteration}: {printable(news.message)}",
                )
                raised.append(news)
            else:
                notices.warn(
                    "memory-alarm-withdrawn",
                    f"Memory alarm withdrawn at iteration {iteration}: {news.message}",
                )
                on_host = news.cause == "host"
                self.alarms[:] = [old for old in self.alarms if (old.cause == "host") != on_host]
        self.alarms += raised
        return raised[0] if raised else None
