"""Say how long a run that samples will take, once it has shown how much the model writes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.text import duration

_OUTSIDE_BY = 1.5  # A pace that has left the range by this factor brings a new range.


@dataclass
class _Sums:
    """What the iterations of some whole rounds add up to."""

    iterations: int = 0
    seconds: float = 0
    sampling_seconds: float = 0  # They are a part of `seconds`.
    completion_length: float = 0
    turns: float = 0


class Pace:
    """Times the first round of a run, and then each time twice as many rounds as before.

    `longest_step_seconds` is what the plan has measured for a batch of the longest episodes.
    """

    def __init__(self, config: Config, longest_step_seconds: float) -> None:
        self.validation_seconds = 0.0
        self._config = config
        self._longest_step_seconds = longest_step_seconds
        self._round_length = config.grad_accumulation_steps * config.num_iterations
        self._wanted_iterations = self._round_length
        self._sums = _Sums()
        self._given_range: tuple[float, float] | None = None  # In seconds for an iteration.

    def note_sampling(self, seconds: float) -> None:
        self._sums.sampling_seconds += seconds

    def note_steps(self, steps: Sequence[events.Step]) -> None:
        """Count these steps. Give the time at first, and again if the run has left its range."""
        sums, done = self._sums, steps[-1].iter
        for step in steps:
            sums.iterations += 1
            sums.seconds += step.seconds
            sums.completion_length += step.metrics["completion_length"]
            sums.turns += step.metrics.get("turns", 1)
        if done % self._round_length or done >= self._config.iters:
            return
        if sums.iterations % self._round_length:  # The run was resumed within this round.
            self._sums = _Sums()
        elif sums.iterations >= self._wanted_iterations:
            pace = sums.seconds / sums.iterations
            if not self._is_as_given(pace):
                self._given_range = least, most = self._range(sums)
                notices.inform("time", self._as_text(done, least, pace, most))
            self._wanted_iterations *= 2
            self._sums = _Sums()

    def _is_as_given(self, pace: float) -> bool:
        if not self._given_range:
            return False
        least, most = self._given_range
        return least / _OUTSIDE_BY <= pace <= most * _OUTSIDE_BY

    def _range(self, sums: _Sums) -> tuple[float, float]:
        """Return the least and the most seconds to expect of an iteration."""
        config = self._config
        sampling = sums.sampling_seconds / sums.iterations
        training = sums.seconds / sums.iterations - sampling
        can_skip_training = config.method.has_rewards and not config.beta  # With equal rewards.
        least = sampling if can_skip_training else sampling + training
        growth = max(1, sums.turns * config.max_completion_length / sums.completion_length)
        return least, sampling * growth + max(training, self._longest_step_seconds)

    def _as_text(self, done: int, least: float, pace: float, most: float) -> str:
        iters, every = self._config.iters, self._config.steps_per_eval
        validating = (math.ceil(iters / every) - done // every) * self.validation_seconds
        shortest, likely, longest = (
            duration((iters - done) * seconds + validating) for seconds in (least, pace, most)
        )
        if shortest == longest:
            return f"Time left: roughly {likely}."
        return (
            f"Time left: roughly {shortest} to {longest}, depending on how much the model writes."
            f" At this pace it is {likely}."
        )
