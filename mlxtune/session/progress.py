"""How far a run has come, and what follows from that: validating, the best loss, stopping."""

import math
from dataclasses import dataclass, field
from typing import Any

from mlxtune.output.divergence import Divergence
from mlxtune.session.waiting import Waiting


@dataclass
class Progress:
    """The counts of a run, which go into its checkpoint.

    `validation_set` (a fingerprint) and `objective_settings` are what its losses were measured
    with. `validated_updates` is how many updates had been made at the last validation.
    `rollouts` has counts about the rewards so far, and `waiting` the sampled batches that later
    iterations will train on.
    """

    done: int = 0
    finished: bool = False
    skips_in_a_row: int = 0
    validated_at: int | None = None
    best_loss: float | None = None
    best_iter: int | None = None
    validations_since_best: int = 0
    validated_updates: int = 0
    sampled_at: int | None = None
    validation_set: str | None = None
    objective_settings: dict[str, Any] = field(default_factory=dict)
    divergence: Divergence = field(default_factory=Divergence)
    rollouts: dict[str, Any] = field(default_factory=dict)
    waiting: Waiting = field(default_factory=Waiting)

    def is_due(self, last_at: int | None, every: int, end: int) -> bool:
        """Tell whether to validate or to sample: at the start, `every` so often, and at the end."""
        is_time = self.done % every == 0 or self.done == end or last_at is None
        return is_time and last_at != self.done

    @property
    def still_to_report(self) -> set[str]:
        """The kinds of event that a resumed run may report again for iteration `done`."""
        kinds = {"end", "test"}
        if self.validated_at != self.done:
            kinds.add("validation")
        if self.sampled_at != self.done:
            kinds.add("sample")
        return kinds

    def is_best(self, loss: float) -> bool:
        return loss < (math.inf if self.best_loss is None else self.best_loss)

    def note_validation(self, loss: float, updates: int) -> None:
        """Count a validation that was made after so many `updates`."""
        outcome: dict[str, float] = {"validated_at": self.done, "validated_updates": updates}
        if self.is_best(loss):
            outcome |= {"best_loss": loss, "best_iter": self.done, "validations_since_best": 0}
        elif updates > self.validated_updates:  # Or else it could not have improved.
            outcome["validations_since_best"] = self.validations_since_best + 1
        vars(self).update(outcome)  # At once, so that no exception leaves half of it.

    def measure_with(self, validation_set: str | None, settings: dict[str, Any]) -> str | None:
        """Note what losses are measured with from here on, which a resumed run may have changed.

        If that makes the best loss so far void, forget it, and return the name of what changed.
        """
        validation_set = validation_set or self.validation_set
        changed_settings = [
            name
            for name, value in self.objective_settings.items()
            if name in settings and settings[name] != value
        ]
        change = None
        if changed_settings:
            change = " and ".join(changed_settings)
            self.divergence = Divergence()
        elif self.validation_set not in (None, validation_set):
            change = "The validation set"
            self.divergence.forget_validations()
        self.validation_set = validation_set
        self.objective_settings = settings
        if not change or self.validated_at is None:
            return None
        self.validated_at = self.best_loss = self.best_iter = None
        self.validated_updates = self.validations_since_best = 0
        return change
