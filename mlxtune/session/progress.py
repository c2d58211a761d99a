"""How far a run has come, and what follows from that: validating, the best loss, stopping."""

import math
from dataclasses import dataclass, field
from typing import Any

from mlxtune.output.divergence import Divergence


@dataclass
class Progress:
    """The counts of a run, which go into its checkpoint.

    `validation_set` (a fingerprint) and `objective_settings` are what its losses were measured
    with. `validated_updates` is how many updates had been made at the last validation.
    `rollouts` has sampled completions that later iterations will train on.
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

    def is_due(self, last_at: int | None, every: int, end: int) -> bool:
        """For validating and sampling, which happen at the start and the `end` as well."""
        is_time = self.done % every == 0 or self.done == end or last_at is None
        return is_time and last_at != self.done

    @property
    def still_to_report(self) -> set[str]:
        """The kinds of event that a resumed run may report again for iteration `done`."""
        last_at = {"validation": self.validated_at, "sample": self.sampled_at}
        return {"end", "test", *(kind for kind, at in last_at.items() if at != self.done)}

    def is_best(self, loss: float) -> bool:
        return loss < (math.inf if self.best_loss is None else self.best_loss)

    def note_validation(self, loss: float, updates: int) -> None:
        outcome: dict[str, float] = {"validated_at": self.done, "validated_updates": updates}
        if self.is_best(loss):
            outcome |= {"best_loss": loss, "best_iter": self.done, "validations_since_best": 0}
        elif updates > self.validated_updates:  # Or else it could not have improved.
            outcome["validations_since_best"] = self.validations_since_best + 1
        vars(self).update(outcome)  # At once, so that no exception leaves half of it.

    def measure_with(self, validation_set: str | None, settings: dict[str, Any]) -> str | None:
        """A resumed run may measure otherwise. Returns what changed, if its best loss is void."""
        change, validation_set = None, validation_set or self.validation_set
        if names := [k for k, v in self.objective_settings.items() if settings.get(k, v) != v]:
            change, self.divergence = " and ".join(names), Divergence()
        elif self.validation_set not in (None, validation_set):
            change = "The validation set"
            self.divergence.forget_validations()
        self.validation_set, self.objective_settings = validation_set, settings
        if not change or self.validated_at is None:
            return None
        self.validated_at = self.best_loss = self.best_iter = None
        self.validated_updates = self.validations_since_best = 0
        return change
