"""Say how long a run that samples will take, once it has shown how much the model writes."""

import math
from collections.abc import Sequence
from statistics import fmean

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.text import duration


class Pace:
    """Times the first round of a run: its sampling, and the iterations that train on that.

    `longest_step_seconds` is what the plan has measured for a batch of the longest completions.
    """

    def __init__(self, config: Config, longest_step_seconds: float) -> None:
        self.sampling_seconds = 0.0
        self.validation_seconds = 0.0
        self._config = config
        self._longest_step_seconds = longest_step_seconds
        self._round_length = config.grad_accumulation_steps * config.num_iterations
        self._steps: list[events.Step] = []
        self._has_spoken = False

    def note(self, steps: Sequence[events.Step]) -> None:
        """Count these steps, and give the time as soon as they complete a round."""
        if self._has_spoken:
            return
        self._steps.extend(steps)
        done = steps[-1].iter
        if done % self._round_length:
            return
        if len(self._steps) == self._round_length and done < self._config.iters:
            notices.inform("time", self._as_text(done))
            self._has_spoken = True
        self._steps = []  # A run that was resumed within a round waits for the next.
        self.sampling_seconds = 0.0

    def _as_text(self, done: int) -> str:
        config = self._config
        rounds = (config.iters - done) / self._round_length
        validations = (
            math.ceil(config.iters / config.steps_per_eval) - done // config.steps_per_eval
        )
        sampling = rounds * self.sampling_seconds + validations * self.validation_seconds
        training = rounds * (sum(step.seconds for step in self._steps) - self.sampling_seconds)
        longest_training = (config.iters - done) * self._longest_step_seconds

        # Groups with equal rewards need no backward pass, so sampling alone is the least.
        least = sampling if config.method.has_rewards and not config.beta else sampling + training
        most = sampling * self._room_to_grow() + max(training, longest_training)
        at_this_pace = duration(sampling + training)
        if duration(least) == duration(most):
            return f"Time: roughly {at_this_pace} more."
        return (
            f"Time: roughly {duration(least)} to {duration(most)} more, and {at_this_pace} at the"
            " pace so far. The longest is for answers that all reach max_completion_length."
        )

    def _room_to_grow(self) -> float:
        """Return how many times as long the answers may become, in as many turns as they have."""
        length = fmean(step.metrics["completion_length"] for step in self._steps)
        turns = fmean(step.metrics.get("turns", 1) for step in self._steps)
        return max(1, turns * self._config.max_completion_length / max(1, length))
