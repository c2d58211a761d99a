"""What one rank computes of a batch: its rows' figures, and the gradient of their loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxtune.data.rows import Row
from mlxtune.engine import Engine, Plan
from mlxtune.engine.noise import with_noise
from mlxtune.engine.trees import Arrays, add
from mlxtune.objectives import Objective
from mlxtune.run.parts import Part, in_parts
from mlxtune.run.reference import Reference

Figures = list[list[float]]
"""For each row, what `Objective.figures` gives."""


@dataclass(frozen=True)
class Worker:
    """It changes nothing, so a failed attempt can be repeated under another plan.

    `constants` are those of `Objective`, for the same rows.
    """

    engine: Engine
    objective: Objective
    reference: Reference | None
    neftune_alpha: float

    def gradient(
        self, rows: Sequence[Row], constants: np.ndarray, weight: float, seed: int, plan: Plan
    ) -> tuple[Figures, Arrays]:
        """The gradient is that of the rows' losses over `weight`. `seed` fixes their noise."""
        constants = self._completed(constants, rows, plan)
        mx.random.seed(seed)  # Only now, since scoring rows for the reference may draw numbers.
        figures: dict[int, list[float]] = {}
        grads: Arrays = {}
        for part in in_parts(self.engine, rows, plan):
            lengths = [len(side.tokens) for index in part.indices for side in rows[index].sides]
            judge = partial(self._figures, part, mx.array(constants[part.indices]))
            batch = with_noise(part.batch, self.neftune_alpha, lengths)
            step = self.engine.step(batch, partial(_mean_loss, judge, weight), part.plan)
            figures |= zip(part.indices, np.array(judge(step.sums)).tolist(), strict=True)
            grads = add(grads, step.grads) if grads else step.grads
            del step
            mx.eval(grads)  # Frees this part's gradients.
        if not rows:
            grads = {k: mx.zeros(v.shape) for k, v in self.engine.split.parameters.get().items()}
        return [figures[index] for index in range(len(rows))], grads

    def figures(self, rows: Sequence[Row], constants: np.ndarray, plan: Plan) -> Figures:
        constants = self._completed(constants, rows, plan)
        found = self.objective.figures(mx.array(self._sums(plan, rows)), mx.array(constants))
        return np.array(found).tolist()

    def _completed(self, constants: np.ndarray, rows: Sequence[Row], plan: Plan) -> np.ndarray:
        return self.reference.sums(rows, partial(self._sums, plan)) if self.reference else constants

    def _figures(self, part: Part, constants: mx.array, sums: mx.array) -> mx.array:
        return self.objective.figures(part.by_row(sums), constants)

    def _sums(self, plan: Plan, rows: Sequence[Row]) -> np.ndarray:
        found: dict[int, np.ndarray] = {}
        with self._without_dropout():
            for part in in_parts(self.engine, rows, replace(plan, keep_tokens=0)):
                sums = part.by_row(self.engine.score(part.batch, plan.tile_tokens))
                found |= zip(part.indices, np.array(sums), strict=True)
        mx.synchronize()  # A reference's sums are stored, so the device has to confirm them.
        return np.array([found[index] for index in range(len(rows))])

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        self.engine.model.eval()
        try:
            yield
        finally:
            self.engine.model.train()


def _mean_loss(judge: partial[mx.array], weight: float, sums: mx.array) -> mx.array:
    return judge(sums)[:, 0].sum() / weight


def means(figures: Figures, weight: float) -> dict[str, Any]:
    """As fields of an event."""
    names = "loss", "reward_margin", "reward_accuracy"
    return dict(zip(names, (np.sum(figures, axis=0) / weight).tolist(), strict=False))
