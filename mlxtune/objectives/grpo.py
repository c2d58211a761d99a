"""Group relative policy optimization (arXiv 2402.03300), with the losses that TRL has for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxtune.engine import Scorer
from mlxtune.objectives.base import Losses, Model, Objective, Teacher
from mlxtune.rows import Row

_LEAST_SPREAD = 1e-4  # TRL adds this to a standard deviation.


@dataclass(frozen=True)
class GRPO(Objective):
    """Raises the completions whose reward is above that of the others for the same prompt."""

    beta: float
    temperature: float
    max_completion_length: int
    rewards: tuple[str, ...] | None
    reward_weights: tuple[float, ...] | None
    num_generations: int
    num_iterations: int
    loss_type: str
    scale_rewards: str
    epsilon: float
    epsilon_high: float | None
    importance_sampling_level: str
    use_bias_correction_kl: bool
    mask_truncated_completions: bool
    tools: tuple[str, ...] | None
    environment: str | None
    max_turns: int | None
    has_turns: bool = False
    has_environment: bool = False

    @property
    def completions_per_prompt(self) -> int:
        return self.num_generations

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    @property
    def settings(self) -> dict[str, Any]:
        """Those that change the reward, which is all that validation measures."""
        names = ["rewards", "reward_weights", "max_completion_length"]
        if self.has_turns:
            names += ["tools", "environment", "max_turns"]
        return {name: str(getattr(self, name)) for name in names}

    def head_scorer(self, teacher: Teacher | None) -> Scorer:
        return Scorer(self.temperature)

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Compute how far each completion's reward is above the mean of its prompt's.

        `rewards` has a line for each prompt, and NaN where no reward applies.
        """
        known = np.ma.masked_invalid(rewards)
        advantages = known - known.mean(axis=1, keepdims=True)
        advantages *= known.ptp(axis=1, keepdims=True) > 0  # Rounding must not tell them apart.
        if self.scale_rewards != "none":
            axis = 1 if self.scale_rewards == "group" else None
            advantages /= known.std(axis, ddof=1, keepdims=True) + _LEAST_SPREAD
        return np.asarray(advantages.filled(0))

    def has_gradient(self, row: Row) -> bool:
        """Tell whether training on this row would change anything."""
        [example] = row.examples
        return bool(example.weights.any() and (self.beta or example.extras["advantage"]))

    def count(self, row: Row) -> float:
        if self.loss_type == "dapo":
            return super().count(row)
        share = float(row.examples[0].extras.get("share", 1))
        return share * self.max_completion_length if self.loss_type == "dr_grpo" else share

    def consult_model(self, rows: Sequence[Row], model: Model) -> Sequence[Row]:
        """Add the log-probabilities under the model that sampled, and under the reference."""
        if self.num_iterations > 1:
            rows = _with_logprobs(rows, "sampled", model.logprobs(rows))
        if self.uses_reference:
            rows = _with_logprobs(rows, "reference", model.logprobs(rows, reference=True))
        return rows

    def loss(  # noqa: PLR0913 (one for each extra)
        self,
        logprobs: mx.array,
        weights: mx.array,
        advantage: mx.array,
        sampled: mx.array | None = None,
        reference: mx.array | None = None,
        share: mx.array | float = 1.0,
        sampler: mx.array | None = None,
        metric_scale: mx.array | float = 1.0,
    ) -> Losses:
        """Compute the clipped policy loss, plus `beta` times the divergence from the `reference`.

        `sampled` are the log-probabilities under the model that wrote the completions. An example
        has a `share` of its episode's sampled tokens. `sampler` are the log-probabilities as the
        sampler itself found them, whose divergence is only reported. `metric_scale` makes each
        metric a mean over the batch's tokens, whatever the loss is divided by.
        """
        lengths = weights.sum(axis=1, keepdims=True)
        shares = share * weights / lengths if self.loss_type == "grpo" else weights
        change = logprobs - (mx.stop_gradient(logprobs) if sampled is None else sampled)
        ratio = change.exp()
        if self.importance_sampling_level == "sequence":
            ratio = ((weights * change).sum(axis=1, keepdims=True) / lengths).exp()
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        bound = mx.where(advantage > 0, 1 + high, 1 - self.epsilon)
        is_clipped = advantage * (ratio - bound) > 0
        losses = -advantage * mx.where(is_clipped, bound, ratio)
        metrics = {}
        if sampled is not None:
            metrics["clipped_share"] = (metric_scale * weights * is_clipped).sum(axis=1)
        if sampler is not None:
            drift = _kl_estimate(sampler, logprobs if sampled is None else sampled)
            metrics["sampler_kl"] = (metric_scale * weights * drift).sum(axis=1)
        if reference is not None:
            kl = _kl_estimate(logprobs, reference)
            if self.use_bias_correction_kl:
                kl = kl * change.exp()
            losses = losses + self.beta * kl
            metrics["kl"] = (metric_scale * weights * kl).sum(axis=1)
        return (shares * losses).sum(axis=1), metrics


def _kl_estimate(drawn_from: mx.array, other: mx.array) -> mx.array:
    """Estimate a KL divergence from each token's two log-probabilities. It is never negative."""
    gap = other - drawn_from
    return mx.expm1(gap) - gap


def _with_logprobs(rows: Sequence[Row], name: str, logprobs: list[np.ndarray]) -> list[Row]:
    # If one is not finite, neither is the row's own loss, and that is reported.
    return [
        row.with_extras(**{name: np.nan_to_num(line)})
        for row, line in zip(rows, logprobs, strict=True)
    ]
