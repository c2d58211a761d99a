"""The engine alone, for anyone's own training loop."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.device.profile import fixed_profile
from mlxtune.engine import Loss, Plan, engine_for
from mlxtune.engine.kernels import training
from mlxtune.engine.trees import nested, trainable
from mlxtune.errors import InputError

Step = Callable[..., tuple[mx.array, dict[str, Any]]]
TokenLoss = Callable[[mx.array, mx.array], mx.array]


def value_and_grad(
    model: nn.Module,
    *,
    recompute: bool = True,
    tile_tokens: int | None = None,
    loss: TokenLoss | None = None,
) -> Step:
    """Stand in for `nn.value_and_grad` of a loss on an mlx-lm model's log-probabilities.

    Returns `step(tokens, weights=None)`. Both have shape (rows, length), padded on the right.
    `weights[r, t]` is how much predicting `tokens[r, t]` counts: 1 by default, 0 for padding.
    The step returns the loss, and float32 gradients in the shape of
    `model.trainable_parameters()`. It evaluates as it goes, so do not call it inside
    `mx.compile` or another transform.

    `loss(logprobs, weights)` gets two arrays of shape (rows, length - 1), and returns a scalar. A
    log-probability whose weight is 0 is not computed, and reads 0. By default the loss is the
    weighted mean of the cross-entropy, for which the weights must have a positive sum.
    """
    if not trainable(model):
        raise InputError("The model has no trainable parameters. Attach adapters first.")
    if loss is not None and not callable(loss):
        raise InputError("loss should be a function of logprobs and weights.")
    plan = Plan(recompute, tile_tokens or fixed_profile(model).tile_tokens)
    return planned_step(model, plan, loss)


def planned_step(model: nn.Module, plan: Plan, loss: TokenLoss | None = None) -> Step:
    """Return the step of `value_and_grad`, under any `plan`."""
    engine = engine_for(model)

    def step(tokens: Any, weights: Any = None) -> tuple[mx.array, dict[str, Any]]:
        tokens = np.asarray(tokens)
        if weights is None:
            weights = np.ones(tokens.shape)
        weights = np.asarray(mx.array(weights).astype(mx.float32))
        have_one_shape = tokens.ndim == 2 and weights.shape == tokens.shape
        if not have_one_shape or not (loss or weights[:, 1:].any()):
            raise InputError(
                f"tokens {tokens.shape} and weights {weights.shape} should both have the shape"
                " (rows, length), with a weight that is not 0 after the first token."
            )
        if not np.isfinite(weights).all():
            raise InputError("weights holds NaN or infinity. Give every token a finite weight.")
        ends = [np.flatnonzero(line).max(initial=0) + 1 for line in weights]  # Less the padding.
        token_rows = [line[:end] for line, end in zip(tokens, ends, strict=True)]
        weight_rows = [line[:end] for line, end in zip(weights, ends, strict=True)]
        batch = engine.arrange(token_rows, weight_rows, engine.profile.tile_cost)
        engine.split.find_parameters()
        with training(model):
            found = engine.step(batch, of_logprobs(weights, loss), plan)
        return found.loss, nested(found.grads, model.trainable_parameters())

    return step


def of_logprobs(weights: np.ndarray, loss: TokenLoss | None = None) -> Loss:
    """Make a loss for the engine, whose log-probabilities end where the batch's last tile does."""
    total = 1 if loss else _total(weights[:, 1:])
    width = weights.shape[1] - 1

    def scalar(logprobs: mx.array) -> mx.array:
        logprobs = mx.pad(logprobs[:, :width], [(0, 0), (0, max(0, width - logprobs.shape[1]))])
        of_targets = mx.array(weights[:, 1:], mx.float32)
        value = loss(logprobs, of_targets) if loss else -(of_targets * logprobs).sum() / total
        if not isinstance(value, mx.array) or value.ndim:
            raise InputError("loss should return an MLX scalar. End it with a sum or a mean.")
        return value

    return scalar


def _total(weights: np.ndarray) -> float:
    """Return what the weighted mean is divided by."""
    total = float(weights.sum(dtype=float))
    size = float(np.abs(weights).sum(dtype=float))
    if total <= 1e-6 * size:  # Weights that cancel leave their rounding errors.
        raise InputError(
            f"The weights after each row's first token sum to {total:.3g}, and a weighted mean"
            " needs a sum that is clearly positive. For signed weights such as advantages, pass a"
            " loss of your own to value_and_grad."
        )
    return total
