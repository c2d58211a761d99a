"""When the work of a step goes to the device.

MLX allocates an operation's output as it encodes it, and frees the inputs only once the device
has run it. Left alone, the encoder runs ten command buffers ahead, and holds the dead arrays of
all of them. So a step is handed over in small launches, each after the last has finished.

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
    """Launches work at once. The `observer` is told of each stage that has been launched whole.

    It waits for the device before `every` so many launches.
    """

    def __init__(self, observer: Observer | None, every: int = 1) -> None:
        self.observer = observer
        self._every = max(1, every)
        self._launches = 0

    def launch(self, *trees: Any) -> None:
        """Start evaluating the trees. Python builds the next graph while the device works."""
        if self._launches % self._every == 0:
            mx.synchronize()
        self._launches += 1
        mx.async_eval(*trees)

    def finish(self, stage: Stage) -> None:
        """Tell the observer that all of this stage has been launched."""
        if self.observer:
            self.observer(stage)


class Deferred:
    """Stands in for a `Pace` inside a transform, where an evaluation would free nothing."""

    def __init__(self) -> None:
        self._waiting: deque[Stage | tuple[Any, ...]] = deque()

    def launch(self, *trees: Any) -> None:
        self._waiting.append(trees)

    def finish(self, stage: Stage) -> None:
        self._waiting.append(stage)

    def catch_up(self, pace: Pace) -> None:
        """Hand all that is waiting to `pace`, in order, once the transform has returned."""
        while self._waiting:
            item = self._waiting.popleft()
            if isinstance(item, Stage):
                pace.finish(item)
            else:
                pace.launch(*item)
