"""Arrays that the backward pass computes again give the gradients of those that it keeps."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlxtune.engine.activations import Activations
from mlxtune.engine.recipes import recipe_of, recipes_for_norms
from mlxtune.model.lora import LoRALinear
from tests.oracle import error


def normed(x):
    return mx.fast.rms_norm(x, None, 1e-6)


def with_its_output_scaled(x):
    y = normed(x)
    y *= 3
    return y


def with_its_output_assigned_to(x):
    y = normed(x)
    y[0] = 1
    return y


def with_its_input_changed_later(x):
    x = 2 * x
    y = normed(x)
    x += 1
    return y


def gated(x):
    return nn.gelu_approx(3 * x) * mx.cos(x)


def gated_by_what_changes_later(x):
    other = mx.cos(x)
    y = nn.gelu_approx(3 * x) * other
    other += 1
    return y


@pytest.mark.parametrize(
    ("compute", "has_recipe"),
    [
        (normed, True),
        (lambda x: mx.fast.layer_norm(x, None, None, 1e-6), True),
        (gated, True),
        (with_its_input_changed_later, True),
        (gated_by_what_changes_later, True),
        (with_its_output_scaled, False),
        (with_its_output_assigned_to, False),
    ],
)
def test_an_adapter_gets_the_gradients_of_plain_autodiff(compute, has_recipe):
    mx.random.seed(0)
    layer = LoRALinear(nn.Linear(8, 8), rank=2, scale=1, dropout=0)
    layer.lora_b = mx.random.normal((2, 8))
    primals = mx.random.normal((5, 8)), layer.lora_a
    recipes = []

    def loss(x, down):
        layer.lora_a = down
        y = compute(x)
        recipes.append(bool(recipe_of(y)))
        return mx.sin(layer(y)).sum()

    expected = mx.grad(loss, argnums=(0, 1))(*primals)
    with Activations(layer).recomputed(), recipes_for_norms():
        found = mx.grad(loss, argnums=(0, 1))(*primals)
    assert recipes == [False, has_recipe]
    assert error(list(found), list(expected)) < 1e-5
