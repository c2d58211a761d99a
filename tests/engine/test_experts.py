"""Mixtures of experts: our backward pass against autodiff of mlx-lm's own code."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

import mlxtune
from mlxtune.device import meter
from mlxtune.engine import Batch, Plan, engine_for, experts
from mlxtune.engine.pace import Deferred, Pace, Stage
from mlxtune.engine.trees import Parameters, pull_back
from mlxtune.model.lora import LoRASwitchLinear
from tests import tiny
from tests.oracle import assert_same_step, error, peak, plain_step, ragged, trimmed

WIDTH, INNER, EXPERTS, CHOSEN = 32, 64, 5, 3
MIXTURES = {
    "gated": lambda: SwitchGLU(WIDTH, INNER, EXPERTS),
    "gated, with biases": lambda: SwitchGLU(WIDTH, INNER, EXPERTS, SwigluOAI(limit=1), bias=True),
    "plain, with biases": lambda: SwitchMLP(WIDTH, INNER, EXPERTS, bias=True),
}


def weighted_sum(outputs, weights):
    return (outputs * weights).sum(axis=-2)


def doubled_in_place(outputs, weights):
    outputs *= 2
    return weighted_sum(outputs, weights)


def zeroed_in_place(outputs, weights):
    product = outputs * weights
    product[..., 0, :] = 0
    return product.sum(axis=-2)


ENDINGS = {
    "weights first": lambda outputs, weights: (weights * outputs).sum(-2),
    "mx.sum": lambda outputs, weights: mx.sum(outputs * weights, axis=-2),
    "another axis": lambda outputs, weights: (outputs * weights).sum(axis=-1),
    "one weight a token": lambda outputs, weights: (outputs * weights[..., :1, :]).sum(axis=-2),
    "read twice": lambda outputs, weights: weighted_sum(outputs, weights) * outputs[..., 0, :],
    "outputs changed in place": doubled_in_place,
    "product changed in place": zeroed_in_place,
}


def mixture(kind="gated, with biases", trains="adapters", dropout=0.0):
    """A mixture in which no bias and no adapter is zero."""
    mx.random.seed(0)
    module = MIXTURES[kind]()
    if trains == "adapters in 4 bits":
        nn.quantize(module, group_size=32)
    if trains != "everything":
        module.freeze()
    for name, layer in module.children().items():
        if "bias" in layer:
            layer.bias = mx.random.normal(layer.bias.shape)
        if "weight" in layer and trains.startswith("adapters"):
            module[name] = LoRASwitchLinear(layer, rank=2, scale=2.0, dropout=dropout)
            module[name].lora_b = 0.1 * mx.random.normal(module[name].lora_b.shape)
    return module


def inputs_for(tokens):
    """Return two rows of so many tokens with their weights, and the indices of their experts."""
    mx.random.seed(1)
    x = mx.random.normal((2, tokens, WIDTH))
    weights = mx.random.uniform(shape=(2, tokens, CHOSEN, 1))
    indices = mx.argsort(mx.random.uniform(shape=(2, tokens, EXPERTS)))[..., :CHOSEN]
    return {"x": x, "weights": weights}, indices


def loss_of(module, inputs, indices, ending=weighted_sum):
    mx.random.seed(2)
    return mx.sin(ending(module(inputs["x"], indices), inputs["weights"])).sum()


def step(module, tokens, ending=weighted_sum, dtype=mx.float32):
    """Return a loss, and its gradients for the tokens, the router's weights and the parameters."""
    inputs, indices = inputs_for(tokens)
    inputs = {name: value.astype(dtype) for name, value in inputs.items()}
    parameters = Parameters(module)

    def run(inputs, values):
        parameters.put(values)
        return {"loss": loss_of(module, inputs, indices, ending)}

    with parameters.restored() as values:
        grads = pull_back(run, [inputs, values], {"loss": mx.array(1.0)})
    return loss_of(module, inputs, indices, ending), grads


class CountingPace(Pace):
    launches = 0

    def launch(self, *trees):
        self.launches += 1
        super().launch(*trees)


@pytest.mark.parametrize("tokens", [1, 20])  # mlx-lm sorts 64 rows or more.
@pytest.mark.parametrize("trains", ["nothing", "adapters", "adapters in 4 bits", "everything"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_the_gradients_are_those_of_mlx_lms_code(kind, trains, tokens):
    module = mixture(kind, trains)
    with experts.lean_experts():
        found = step(module, tokens)
    assert_same_step(found, step(module, tokens))


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_model_may_do_anything_with_the_outputs(ending):
    module = mixture()
    with experts.lean_experts():
        found = step(module, 20, ENDINGS[ending])
    assert_same_step(found, step(module, 20, ENDINGS[ending]))


@pytest.mark.parametrize("ending", [weighted_sum, ENDINGS["mx.sum"]])
@pytest.mark.parametrize("trains", ["adapters", "everything"])
def test_parts_of_the_rows_give_the_same_gradients(monkeypatch, trains, ending):
    monkeypatch.setattr(experts, "PART_BYTES", 11_000)  # The 120 rows take 640 bytes each.
    module, launches, pace = mixture(trains=trains), Deferred(), CountingPace(None)
    with experts.lean_experts(), experts.backward_in_parts(launches):
        found = step(module, 20, ending)
    launches.catch_up(pace)
    assert pace.launches == 1 + 7
    assert_same_step(found, step(module, 20, ending))


def test_the_backward_pass_draws_the_same_dropout_masks(monkeypatch):
    monkeypatch.setattr(experts, "PART_BYTES", 11_000)
    module, launches = mixture("gated", dropout=0.5), Deferred()
    inputs, indices = inputs_for(20)
    direction = mx.random.normal(inputs["x"].shape)
    _, (without_dropout, _) = step(mixture("gated"), 20)
    with experts.lean_experts(), experts.backward_in_parts(launches):
        _, (d_inputs, _) = step(module, 20)
        above, below = (
            loss_of(module, inputs | {"x": inputs["x"] + size * direction}, indices)
            for size in (0.01, -0.01)
        )
    assert error(d_inputs, without_dropout) > 0.05
    slope = float(above - below) / 0.02
    assert float((d_inputs["x"] * direction).sum()) == pytest.approx(slope, rel=2e-3)


def test_a_layer_of_another_kind_is_left_to_mlx_lm():
    class Squared(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def __call__(self, *args, **kwargs):
            return mx.square(self.layer(*args, **kwargs))

    module = mixture()
    module.down_proj = Squared(module.down_proj)
    with experts.lean_experts():
        found = step(module, 20)
    assert_same_step(found, step(module, 20))


def many_experts(**changes):
    sizes = {"hidden_size": 128, "num_experts": 16, "num_experts_per_tok": 16}
    return tiny.adapted(tiny.model("qwen3_moe", **sizes | changes))


def test_a_recomputed_block_goes_back_in_parts_and_needs_less_memory(monkeypatch):
    model, batch = many_experts(), ragged([65] * 4)
    compute = mlxtune.value_and_grad(model, tile_tokens=256)
    expected = plain_step(model, *batch)
    whole = peak(lambda: compute(*batch))
    monkeypatch.setattr(experts, "PART_BYTES", 2**18)
    assert_same_step(compute(*batch), expected)
    assert peak(lambda: compute(*batch)) < 0.9 * whole
    assert expected[1]["model"]["layers"][0]["mlp"]["gate"]["lora_a"].any()  # The router trains.


def test_a_kept_block_holds_no_row_of_the_hidden_size():
    batch = Batch.pad(*trimmed(*ragged([65] * 4)))

    def kept_bytes(chosen):
        levels = {}

        def note(stage):
            levels[stage] = meter.active_bytes()

        engine = engine_for(many_experts(num_experts_per_tok=chosen)).only([0, 1, 2], note)
        engine.step(batch, mx.sum, Plan(recompute=False, tile_tokens=256))
        return levels[Stage("keep", 1)] - levels[Stage("keep", 0)]

    for_a_row = (kept_bytes(16) - kept_bytes(8)) / 8 / batch.positions
    activation_inputs = 2 * 32 * 4
    assert activation_inputs <= for_a_row < 1.25 * activation_inputs
