"""When the work of a step goes to the device.

MLX allocates an operation's output as it encodes it, and frees the inputs only once the device
has run it. Left alone, the encoder runs ten command buffers ahead, and holds the dead arrays of
all of them. So a step is handed over in small launches. Near the peak of its memory, each
waits until the last has finished.

A low `mx.set_memory_limit` would hold the encoder back too, but it also empties the buffer cache.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx


@dataclass(frozen=True)
class Stage:
    """A part of a step, which begins with `embed` and ends with the backward pass of that `stem`.

    A block goes `forward`, and if it trains it is later recomputed for its `backward` pass. Or it
    will `keep` its activations, and `release` them in its backward pass. `block` counts among all
    of the model's blocks.
    """

    work: Literal["embed", "forward", "keep", "head", "release", "backward", "stem"]
    block: int = -1


Observer = Callable[[Stage], None]


class Pace:
    """Launches work at once. The `observer` is told of each stage that has been launched whole."""

    def __init__(self, observer: Observer | None) -> None:
        self.observer = observer
        self._ahead = 0
        self._ceiling: int | None = None
        self._highest = 0  # MLX's live memory after any launch.
        self._largest = 0  # What a launch has added to it.
        self._markers: deque[mx.array] = deque()  # One for each launch that may still be running.

    def run_ahead(self, launches: int) -> None:
        """From here on, queue a launch behind so many running ones, so that the device never idles.

        Each holds its memory until it ends, so this is only for a step that is below its peak.
        """
        self._ahead = launches
        self._ceiling = None

    def stay_below_the_peak(self, reserve_bytes: int) -> None:
        """From here on, queue launches as far as they fit below the peak that the step has had.

        Each is taken to be as large as the largest since `forget_sizes`.
        """
        self._ceiling = self._highest - reserve_bytes

    def forget_sizes(self) -> None:
        """Say that the coming launches are of another kind than those so far."""
        self._largest = 0

    def launch(self, *trees: Any) -> None:
        """Start evaluating the trees. Python builds the next graph while the device works."""
        while len(self._markers) > 1 and not self._may_queue():
            mx.eval(self._markers.popleft())
        if not self._markers or not self._may_queue():  # The first launch waits for earlier work.
            mx.synchronize()  # Unlike a marker, this also waits until the arrays are freed.
            self._markers.clear()
        before = mx.get_active_memory()
        marker = mx.stop_gradient(mx.array(0))  # Waiting on the trees would keep them alive.
        mx.async_eval(*trees, marker)
        self._markers.append(marker)
        after = mx.get_active_memory()
        self._highest = max(self._highest, after)
        self._largest = max(self._largest, after - before)

    def _may_queue(self) -> bool:
        if self._ceiling is None:
            return len(self._markers) <= self._ahead
        return mx.get_active_memory() + self._largest <= self._ceiling

    def finish(self, stage: Stage) -> None:
        """Tell the observer that all of this stage has been launched."""
        if self.observer:
            self.observer(stage)


class Deferred:
    """Stands in for a `Pace` inside a transform, where an evaluation would free nothing."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[Pace], None]] = deque()

    def run_ahead(self, launches: int) -> None:
        self._waiting.append(lambda pace: pace.run_ahead(launches))

    def launch(self, *trees: Any) -> None:
        self._waiting.append(lambda pace: pace.launch(*trees))

    def finish(self, stage: Stage) -> None:
        self._waiting.append(lambda pace: pace.finish(stage))

    def catch_up(self, pace: Pace) -> None:
        """Hand all that is waiting to `pace`, in order, once the transform has returned."""
        while self._waiting:
            self._waiting.popleft()(pace)
