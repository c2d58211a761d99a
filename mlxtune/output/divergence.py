"""Tell from a run's losses whether it diverges or overfits, for the loop and the report alike."""

import math
from dataclasses import dataclass, field

_REMEDY = "Start again with a lower learning_rate, a warmup or max_grad_norm."
_FIRST_STEPS = 3  # Their mean is the training loss at the start.
_SMOOTHED_STEPS = 20
_HIGH_STEPS = 3  # So many of the last `_AMONG_STEPS` have to be high.
_AMONG_STEPS = 5
_HIGH_TOKENS = 32  # The loss of fewer tokens can be high by chance.
_CALM_STEPS = 20  # After so many steps in a row that are not high, a run has recovered.


@dataclass
class Divergence:
    """Follows the training loss and the validation loss. Its fields go into the checkpoint.

    Each method returns what to tell the user, if the verdict on its loss has changed. If it
    `is_of_rewards`, the training loss says nothing, and no scale is known to judge a reward by.
    """

    training: str | None = None  # What shows that this loss has diverged, for as long as it has.
    validation: str | None = None
    first_validation_loss: float | None = None
    overfitting: str | None = None
    best: list[float] = field(default_factory=list)  # Validation's and training's loss at the best.
    steps: int = 0
    smoothed_loss: float = 0.0
    first_loss: float = 0.0
    lowest_loss: float = 0.0
    high_tokens: list[float] = field(default_factory=list)  # By recent step; 0 if it was not high.
    is_of_rewards: bool = False

    @property
    def measure(self) -> str:
        """The word for what validation measures."""
        return "reward" if self.is_of_rewards else "loss"

    def shown(self, validation_loss: float) -> float:
        """Return a validation loss as users see it: a reward is the negative of its loss."""
        return 0 - validation_loss if self.is_of_rewards else validation_loss

    @property
    def findings(self) -> list[str]:
        """What shows that the run has diverged. It is empty if it has not, or has recovered."""
        return [finding for finding in (self.training, self.validation) if finding]

    def note_step(self, iteration: int, loss: float, tokens: float) -> str | None:
        """Judge a step's loss. Batches differ, so it takes several that are far too high."""
        if self.is_of_rewards or not math.isfinite(loss):  # A skipped update is reported as that.
            return None
        limit = max(1.5 * self.lowest_loss, self.lowest_loss + 3, 1.2 * self.first_loss)
        is_high = self.steps > 0 and loss > limit
        self.high_tokens = [*self.high_tokens, tokens if is_high else 0][-_CALM_STEPS:]
        if not is_high:
            self._smooth(loss)
        if self.training and not any(self.high_tokens):
            self.training = None
            return f"The training loss is back down to {loss:.3f} at iteration {iteration:,}."
        if is_high and not self.training and self._is_lasting():
            self.training = (
                f"The run diverged at iteration {iteration:,}: the training loss rose from"
                f" {self.lowest_loss:.3f} to {loss:.3f}. {_REMEDY}"
            )
            return self.training
        return None

    def note_validation(self, iteration: int, loss: float) -> str | None:
        """Judge a validation loss. Its rows are fixed, so one far above the first is enough."""
        first = self.first_validation_loss
        if first is None:
            self.first_validation_loss = loss if math.isfinite(loss) else None
            return None
        if self.is_of_rewards:
            return None
        was_overfitting = self.overfitting
        self._judge_overfitting(iteration, loss, first)
        is_far_above = math.isnan(loss) or loss > max(1.5 * first, first + 0.5)
        is_high = is_far_above and not self.overfitting
        if self.validation and not is_high:
            self.validation = None
            return f"The validation loss is back down to {loss:.3f} at iteration {iteration:,}."
        if is_high and not self.validation:
            now = f"{loss:.3f}" if math.isfinite(loss) else "a value that is not finite"
            self.validation = (
                f"The run diverged at iteration {iteration:,}: the validation loss rose from"
                f" {first:.3f} to {now}. {_REMEDY} If the training loss is low, the model is"
                " overfitting, so train for fewer iterations."
            )
            return self.validation
        return None if was_overfitting else self.overfitting

    def forget_validations(self) -> None:
        """Drop the validation losses so far, because the validation set has changed."""
        self.validation = self.first_validation_loss = self.overfitting = None
        self.best = []

    def _judge_overfitting(self, iteration: int, loss: float, first: float) -> None:
        """Set `overfitting` if the model does worse on new rows and better on its own."""
        self.overfitting = None
        if loss < (self.best[0] if self.best else first):
            self.best = [loss, self.smoothed_loss]
        elif self.best and not self.training and math.isfinite(loss):
            lowest, training_then = self.best
            if loss > 1.05 * lowest + 0.01 and self.smoothed_loss < 0.9 * training_then:
                self.overfitting = (
                    f"The model is overfitting: by iteration {iteration:,} the validation loss had"
                    f" risen from {lowest:.3f} to {loss:.3f}, while the training loss kept falling."
                    " The run's folder has the last adapter, so use the one in its folder best."
                    " Or train on more rows or fewer epochs."
                )

    def _smooth(self, loss: float) -> None:
        self.steps += 1
        self.smoothed_loss += (loss - self.smoothed_loss) / min(self.steps, _SMOOTHED_STEPS)
        if self.steps <= _FIRST_STEPS:
            self.first_loss = self.lowest_loss = self.smoothed_loss
        self.lowest_loss = min(self.lowest_loss, self.smoothed_loss)

    def _is_lasting(self) -> bool:
        """Tell whether enough recent steps and tokens were high to rule out chance."""
        high_steps = sum(1 for tokens in self.high_tokens[-_AMONG_STEPS:] if tokens)
        return high_steps >= _HIGH_STEPS and sum(self.high_tokens) >= _HIGH_TOKENS
