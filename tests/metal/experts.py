"""Experts in 4 bits and bfloat16, whose adapters only a GPU applies in that type."""

import mlx.core as mx
import pytest

from mlxtune.device import meter
from mlxtune.engine import Batch, Plan, engine_for, experts
from mlxtune.engine.pace import Stage
from mlxtune.engine.trees import trainable
from mlxtune.grad import of_logprobs
from tests import tiny
from tests.engine.test_experts import mixture, step
from tests.oracle import error, plain_step, ragged, trimmed

pytestmark = pytest.mark.worst_case


def model_without_a_choice():
    """Each token goes to all experts, so that no rounding can send it to another one."""
    sizes = {"head_dim": 64, "num_experts": 32, "num_experts_per_tok": 32}
    return tiny.adapted(tiny.model("qwen3_moe", mx.bfloat16, bits=4, **sizes), rank=8)


@pytest.mark.parametrize("kind", ["gated", "plain, with biases"])
def test_given_choices_have_the_gradients_of_float32_to_rounding(kind):
    module = mixture(kind, "adapters in 4 bits")
    _, expected = step(module, 20)
    for layer in experts.layers_of(module):
        layer.linear.set_dtype(mx.bfloat16)

    def in_bfloat16(outputs, weights):
        assert outputs.dtype == mx.bfloat16
        return (outputs * weights).sum(axis=-2)

    with experts.lean_experts():
        _, found = step(module, 20, in_bfloat16, mx.bfloat16)
    assert error(found, expected) < 0.05


def test_a_block_of_one_tile_gives_float32_gradients_in_parts(monkeypatch):
    monkeypatch.setattr(experts, "PART_BYTES", 2**16)
    model, (tokens, weights) = model_without_a_choice(), ragged([33])
    batch = Batch.pad(*trimmed(tokens, weights))
    grads = engine_for(model).step(batch, of_logprobs(weights), Plan(True, tile_tokens=64)).grads
    assert {grad.dtype for grad in grads.values()} == {mx.float32}
    assert error(grads, plain_step(model, tokens, weights)[1]) < 0.05


def test_their_gradients_wait_in_bfloat16_until_the_last_block_is_done():
    model, levels = model_without_a_choice(), {}

    def note(stage):
        levels[stage] = meter.active_bytes()

    engine = engine_for(model).only([0, 1, 2], note)
    engine.step(Batch.pad(*trimmed(*ragged([33]))), mx.sum, Plan(True, tile_tokens=64))
    left_by_a_block = levels[Stage("backward", 1)] - levels[Stage("backward", 2)]
    block = model.layers[1]
    saved = meter.tree_bytes(trainable(block)) - left_by_a_block
    assert 0.4 < saved / meter.tree_bytes(trainable(block.mlp.switch_mlp)) < 0.6
