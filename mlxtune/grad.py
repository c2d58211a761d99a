"""The engine alone, for anyone's own training loop."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune import device
from mlxtune.engine import Loss, Plan, engine_for
from mlxtune.engine.check import training
from mlxtune.engine.trees import nested, trainable
from mlxtune.errors import InputError


def value_and_grad(
    model: nn.Module, *, recompute: bool = True, tile_tokens: int | None = None
) -> Callable[..., tuple[mx.array, dict[str, Any]]]:
    """A stand-in for `nn.value_and_grad` of an mlx-lm model's next-token loss.

    Returns `step(tokens, weights=None)`. Both have shape (rows, length), padded on the right.
    `weights[r, t]` is how much predicting `tokens[r, t]` counts: 1 by default, 0 for padding.
    Single weights may be negative, but their sum must be positive.
    The step returns the weighted mean loss and float32 gradients in the shape of
    `model.trainable_parameters()`. It evaluates as it goes, so do not call it inside
    `mx.compile` or another transform.
    """
    if not trainable(model):
        raise InputError("The model has no trainable parameters. Attach adapters first.")
    return planned_step(model, Plan(recompute, tile_tokens or device.default_tile_tokens(model)))


def token_mean(total_weight: float) -> Loss:
    """Cross-entropy per trained token."""
    return lambda sums: -sums.sum() / total_weight


def planned_step(model: nn.Module, plan: Plan) -> Callable[..., tuple[mx.array, dict[str, Any]]]:
    engine = engine_for(model)

    def step(tokens: Any, weights: Any = None) -> tuple[mx.array, dict[str, Any]]:
        tokens = np.asarray(tokens)
        if weights is None:
            weights = np.ones(tokens.shape)
        weights = np.asarray(mx.array(weights).astype(mx.float32))
        if tokens.ndim != 2 or weights.shape != tokens.shape or not weights[:, 1:].any():
            raise InputError(
                f"tokens {tokens.shape} and weights {weights.shape} should both have the shape"
                " (rows, length), with a weight that is not 0 after the first token."
            )
        loss = token_mean(_total(weights[:, 1:]))
        ends = [np.flatnonzero(line).max(initial=0) + 1 for line in weights]  # Less the padding.
        lines = [[line[:end] for line, end in zip(x, ends, strict=True)] for x in (tokens, weights)]
        batch = engine.arrange(lines[0], lines[1], device.tile_cost())
        engine.split.find_parameters()
        with training(model):
            found = engine.step(batch, loss, plan)
        return found.loss, nested(found.grads, model.trainable_parameters())

    return step


def _total(weights: np.ndarray) -> float:
    """What the weighted mean is divided by."""
    if not np.isfinite(weights).all():
        raise InputError("weights holds NaN or infinity. Give every token a finite weight.")
    total, size = float(weights.sum(dtype=float)), float(np.abs(weights).sum(dtype=float))
    if total <= 1e-6 * size:  # Weights that cancel leave their rounding errors.
        raise InputError(
            f"The weights after each row's first token sum to {total:.3g}, and a weighted mean"
            " needs a sum that is clearly positive. For signed weights such as advantages, take"
            " one step with the positive weights and one with the negative weights negated."
            " Multiply each result by the sum of its weights, and subtract the second."
        )
    return total
