"""What one rank computes of a batch: its rows' losses, and their gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlxtune.data.rows import Row
from mlxtune.engine import Engine, Plan
from mlxtune.engine.noise import with_noise
from mlxtune.engine.trees import Arrays, add
from mlxtune.objectives import token_mean
from mlxtune.run.parts import in_parts


@dataclass(frozen=True)
class Worker:
    """It changes nothing, so a failed attempt can be repeated under another plan."""

    engine: Engine
    neftune_alpha: float

    def gradient(
        self, rows: Sequence[Row], weight: float, plan: Plan
    ) -> tuple[list[float], Arrays]:
        """Each row's summed loss, and the gradient of their sum over `weight`."""
        losses, grads = [0.0] * len(rows), Arrays()
        for part in in_parts(self.engine, rows, plan):
            lengths = [len(rows[index].tokens) for index in part.indices]
            batch = with_noise(part.batch, self.neftune_alpha, lengths)
            step = self.engine.step(batch, token_mean(weight), part.plan)
            for index, total in zip(part.indices, np.array(step.sums).tolist(), strict=True):
                losses[index] = -total
            grads = add(grads, step.grads) if grads else step.grads
            del step
            mx.eval(grads)  # Frees this part's gradients.
        trained = {} if rows else self.engine.split.parameters.get()
        return losses, grads | {name: mx.zeros(value.shape) for name, value in trained.items()}

    def score(self, rows: Sequence[Row], plan: Plan) -> float:
        """Their summed loss."""
        parts = in_parts(self.engine, rows, replace(plan, keep_tokens=0))
        return -sum(float(self.engine.score(p.batch, plan.tile_tokens).sum()) for p in parts)
