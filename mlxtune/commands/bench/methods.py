"""The ways to run a step. The baselines use mlx-lm's own layers, loss and checkpointing.

mlx-lm's checkpointing patches a class for good, so each method needs a process of its own.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlxtune.commands.bench.linear_attention import linear_attention
from mlxtune.commands.bench.workload import Workload
from mlxtune.config import LoraParameters
from mlxtune.device.profile import fixed_profile
from mlxtune.engine import Plan
from mlxtune.grad import planned_step
from mlxtune.model.attach import attach

StepFunction = Callable[[np.ndarray], tuple[mx.array, Any]]


def prepare(method: str, model: nn.Module, work: Workload) -> Callable[[], StepFunction]:
    """Attach adapters, and return a function that makes the step once the weights are final."""
    settings = LoraParameters(rank=work.rank)
    if method.startswith("mlxtune"):
        attach(model, "lora", work.num_layers, settings)
        tile_tokens = work.tile_tokens or fixed_profile(model).tile_tokens
        plan = Plan(
            recompute=method != "mlxtune-keep",
            tile_tokens=tile_tokens,
            inputs_on_disk=method == "mlxtune-disk",
        )
        return partial(planned_step, model, plan)
    linear_to_lora_layers(model, work.num_layers, settings.model_dump())
    if method != "plain":
        trainer.grad_checkpoint(model.layers[0])
    if method == "mlx-lm-linear":
        mx.fast.scaled_dot_product_attention = linear_attention
    # Compiling reorders the chained attention tiles and raises their peak, which would weaken
    # that baseline.
    return partial(_mlx_lm_step, model, compiled=method != "mlx-lm-linear")


def attention_that_trains(model: nn.Module) -> AbstractContextManager[object]:
    """Return a context in which mlx-lm can train this model on Metal.

    The fused backward pass raises on attention sinks, so mlx-lm's users have to turn it off with
    MLX_SDPA_VJP_FALLBACK=1. Other models keep it.
    """
    if any("sinks" in module for module in model.modules()):
        return mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1)
    return nullcontext()


def _mlx_lm_step(model: nn.Module, compiled: bool) -> StepFunction:
    """Return the step of mlx-lm's trainer, up to the optimizer."""
    loss_and_grad = nn.value_and_grad(model, trainer.default_loss)

    def step(batch: mx.array, lengths: mx.array) -> tuple[mx.array, Any]:
        (loss, _), grads = loss_and_grad(model, batch, lengths)
        return loss, grads

    state = [model.state, mx.random.state]
    run = mx.compile(step, inputs=state, outputs=state) if compiled else step

    def on_whole_rows(tokens: np.ndarray) -> tuple[mx.array, Any]:
        rows, length = tokens.shape
        with attention_that_trains(model):
            found = run(mx.array(tokens), mx.array([[0, length]] * rows))
            mx.eval(found)
        return found

    return on_whole_rows
