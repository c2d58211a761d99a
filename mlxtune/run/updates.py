"""Accumulate gradients and apply them, unless they are not finite."""

import math
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_map

from mlxtune.data.rows import Row
from mlxtune.engine import Step
from mlxtune.engine.trees import Arrays, add, nested


class Updater:
    """Holds the update in the making."""

    def __init__(
        self, model: nn.Module, optimizer: optim.Optimizer, max_grad_norm: float | None
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.grads: Arrays = {}
        self.culprits: list[str] = []
        self._norm = 0.0

    def accumulate(self, step: Step, rows: Sequence[Row]) -> None:
        """Add a batch's gradient, or note its rows if that would spoil the sum."""
        grads = add(self.grads, step.grads)
        norm = mx.sqrt(mx.stack([mx.square(grad).sum() for grad in grads.values()]).sum())
        mx.eval(grads, norm)  # Frees the previous sum.
        if math.isfinite(float(norm)) and math.isfinite(float(step.loss)):
            self.grads, self._norm = grads, float(norm)
        else:
            broken = np.flatnonzero(~np.isfinite(np.array(step.sums))).tolist()
            self.culprits += [rows[i].origin for i in broken or range(len(rows))]

    def apply(self) -> float:
        """Update the weights. Returns the gradient's norm before clipping."""
        grads, norm = self.grads, self._norm
        self.grads = {}
        if self.max_grad_norm and norm > self.max_grad_norm:
            grads = {name: grad * (self.max_grad_norm / norm) for name, grad in grads.items()}
        old = self.model.trainable_parameters()
        new = self.optimizer.apply_gradients(nested(grads, old), old)
        # Float32 gradients would otherwise promote half-precision weights.
        self.model.update(tree_map(lambda after, before: after.astype(before.dtype), new, old))
        del grads, old, new
        mx.eval(self.model.trainable_parameters(), self.optimizer.state)  # Frees the gradients.
        return norm

    def discard(self) -> tuple[str, ...]:
        """Drop the update. Returns the rows that spoiled it."""
        culprits = tuple(dict.fromkeys(self.culprits))
        self.grads, self.culprits = {}, []
        return culprits
