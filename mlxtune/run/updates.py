"""Average gradients over batches and apply them, unless they are not finite."""

import math
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map

from mlxtune.engine.trees import Arrays, Parameters, in_groups
from mlxtune.memory.planner import UPDATE_GROUP_BYTES


class Updater:
    """Holds the update in the making: the mean gradient over a `weight` of rows so far.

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
        self._parameters = Parameters(model)
        self._known_norm: float | None = None
        # These see one set of shapes, so each is traced once. A partial's trace dies with it.
        self._norm = mx.compile(partial(_norm))
        self._step = mx.compile(partial(_step, optimizer), optimizer.state, optimizer.state)

    def accumulate(self, grads: Arrays, weight: float, suspects: Sequence[str]) -> None:
        """Empties `grads`. If they are not finite, the rows `suspects` become `culprits`."""
        if not math.isfinite(norm := self._measure(grads)):
            self.culprits += suspects
        elif not self.grads:
            self.grads, self.weight, self._known_norm = dict(grads), weight, norm
        else:
            self.weight, self._known_norm = self.weight + weight, None
            share = weight / self.weight
            for names in in_groups(self.grads, UPDATE_GROUP_BYTES):
                for name in names:
                    self.grads[name] = self.grads[name] * (1 - share) + grads.pop(name) * share
                mx.eval([self.grads[name] for name in names])  # Frees the batch's gradients.
        grads.clear()

    def apply(self) -> float:
        """Update the weights. Returns the gradient's norm before clipping."""
        norm = self._measure(self.grads) if self._known_norm is None else self._known_norm
        grads, self.grads = dict(sorted(self.grads.items())), {}
        if self.max_grad_norm and norm > self.max_grad_norm:
            grads = {name: grad * (self.max_grad_norm / norm) for name, grad in grads.items()}
        new, state = self._step(grads, self._parameters.get()), self.optimizer.state
        self._parameters.put(new)
        for names in in_groups(grads, UPDATE_GROUP_BYTES):
            # The gradients are held until now, or results would move into their buffers.
            mx.eval([(new[name], state[name]) for name in names])
            for name in names:
                del grads[name]
        mx.eval(state)
        return norm

    def discard(self) -> tuple[str, ...]:
        """Drop the update. Returns the rows that spoiled it."""
        culprits = tuple(dict.fromkeys(self.culprits))
        self.grads, self.culprits = {}, []
        return culprits

    def _measure(self, grads: Arrays) -> float:
        # By name, so that the sum's order survives a checkpoint.
        norm = self._norm([grads[name] for name in sorted(grads)])
        mx.eval(norm)
        return float(norm)


def _norm(grads: list[mx.array]) -> mx.array:
    flat = (grad.reshape(-1) for grad in grads)  # A dot product needs no temporary.
    return mx.sqrt(mx.stack([mx.inner(grad, grad) for grad in flat]).sum())


def _step(optimizer: optim.Optimizer, grads: Arrays, old: Arrays) -> Arrays:
    new = optimizer.apply_gradients(grads, old)
    # Unless something else reads the moments, they are fused with the weight into one kernel,
    # and a kernel with several outputs never works in place.
    optimizer.state.update({name: tree_map(mx.contiguous, optimizer.state[name]) for name in new})
    # Float32 gradients would otherwise promote half-precision weights.
    return {name: value.astype(old[name].dtype) for name, value in new.items()}
