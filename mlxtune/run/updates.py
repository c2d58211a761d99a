"""Average gradients over batches and apply them, unless they are not finite."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from mlxtune.data.rows import Row
from mlxtune.engine import Engine, Plan
from mlxtune.engine.trees import Arrays, add, assign, trainable
from mlxtune.memory.planner import UPDATE_GROUP_BYTES
from mlxtune.model.neftune import noisy_embeddings
from mlxtune.objectives import token_mean
from mlxtune.run.evaluate import in_parts, pad


@dataclass(frozen=True)
class Gradient:
    """Of one batch's mean loss. `culprits` are the rows that made it not finite, if any."""

    sums: dict[int, float]
    weight: float
    grads: Arrays
    culprits: list[str]

    def loss(self, rows: Sequence[Row]) -> float:
        """The mean over some of its rows."""
        return -sum(self.sums[id(row)] for row in rows) / sum(row.weight for row in rows)


def gradient(engine: Engine, rows: Sequence[Row], plan: Plan, neftune_alpha: float) -> Gradient:
    """Changes nothing, so a failed attempt can be repeated under another plan."""
    weight = sum(row.weight for row in rows)
    grads: Arrays = {}
    sums: list[tuple[Row, float]] = []
    for part in in_parts(rows, plan):
        with noisy_embeddings(engine.model, neftune_alpha, [len(row.tokens) for row in part]):
            step = engine.step(pad(part), token_mean(weight), plan)
        sums += zip(part, np.array(step.sums).tolist(), strict=True)
        grads = add(grads, step.grads)
        del step
        mx.eval(grads)  # Frees this part's gradients.
    culprits = [row.origin for row, total in sums if not math.isfinite(total)]
    if not culprits and not math.isfinite(_norm(grads)):
        culprits = [row.origin for row in rows]
    return Gradient({id(row): total for row, total in sums}, weight, grads, culprits)


class Updater:
    """Holds the update in the making: the mean gradient over `weight` trained tokens so far.

    It works in place, which keeps the floor of live memory exact to the byte. So if an
    evaluation fails in here, only a checkpoint has a good state.
    """

    def __init__(
        self, model: nn.Module, optimizer: optim.Optimizer, max_grad_norm: float | None
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.grads: Arrays = {}
        self.weight = 0.0
        self.culprits: list[str] = []

    def pending_bytes(self) -> int:
        return sum(grad.nbytes for grad in self.grads.values())

    def accumulate(self, found: Gradient) -> None:
        """Takes the gradients out of `found`."""
        if found.culprits:
            self.culprits += found.culprits
        elif not self.grads:
            self.grads, self.weight = dict(found.grads), found.weight
        else:
            self.weight += found.weight
            share = found.weight / self.weight
            for names in _groups(self.grads):
                for name in names:
                    self.grads[name] = (
                        self.grads[name] * (1 - share) + found.grads.pop(name) * share
                    )
                mx.eval([self.grads[name] for name in names])  # Frees the batch's gradients.
        found.grads.clear()

    def apply(self) -> float:
        """Update the weights. Returns the gradient's norm before clipping."""
        norm, groups = _norm(self.grads), list(_groups(self.grads))
        grads, self.grads = self.grads, {}
        if self.max_grad_norm and norm > self.max_grad_norm:
            grads = {name: grad * (self.max_grad_norm / norm) for name, grad in grads.items()}
        old = trainable(self.model)
        new = self.optimizer.apply_gradients(grads, old)
        # Float32 gradients would otherwise promote half-precision weights.
        new = {name: value.astype(old[name].dtype) for name, value in new.items()}
        assign(self.model, new)
        del grads, old
        state = self.optimizer.state
        for names in groups:
            mx.eval([(new[name], state[name]) for name in names])  # Frees their gradients.
        mx.eval(state)
        return norm

    def discard(self) -> tuple[str, ...]:
        """Drop the update. Returns the rows that spoiled it."""
        culprits = tuple(dict.fromkeys(self.culprits))
        self.grads, self.culprits = {}, []
        return culprits


def _norm(grads: Arrays) -> float:
    # By name, so that the sum's order survives a checkpoint. A dot product needs no temporary.
    flat = (grads[name].reshape(-1) for name in sorted(grads))
    return math.sqrt(float(mx.stack([mx.inner(grad, grad) for grad in flat]).sum()))


def _groups(grads: Arrays) -> Iterator[list[str]]:
    """Evaluating a group at a time bounds the temporaries of a full fine-tune."""
    names, size = [], 0
    for name, count in [(name, grad.nbytes) for name, grad in grads.items()]:
        names.append(name)
        size += count
        if size >= UPDATE_GROUP_BYTES:
            yield names
            names, size = [], 0
    yield names
