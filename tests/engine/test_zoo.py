"""The architectures that skip the check at load, and one of each other outcome.

`python -m benchmarks exactness architectures` runs all the rest.
"""

import json

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta

import mlxtune
from mlxtune.device import meter
from mlxtune.engine import Batch, Plan, Support, block, engine_for
from mlxtune.engine.check import PROVEN
from tests import tiny, zoo
from tests.oracle import assert_same_step, peak, plain_step, ragged

OUTCOMES = dict.fromkeys([*sorted(PROVEN), "hunyuan"], Support.TILES)
OUTCOMES |= {"llama4": Support.BLOCKS, "afm7": Support.WHOLE, "gemma3n": Support.WHOLE}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTCOMES)
def test_the_gradients_are_those_of_plain_autodiff(name):
    support, error = zoo.verdict(name)
    assert support is OUTCOMES[name]
    # Changing qwen3_5's weights in their last bit moves its smallest gradients by 2e-4.
    assert error < (3e-4 if name.startswith("qwen3_5") else 1e-4)


def test_what_cannot_be_trained_is_refused_with_a_reason(cli, config_file, tmp_path):
    with pytest.raises(mlxtune.InputError, match="Cannot calculate VJP"):
        zoo.verdict("deepseek_v41")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bitnet"}))
    code, _, said = cli("lora", "-c", config_file(model=str(tmp_path)))
    assert code == 2
    assert "no gradient" in said


@pytest.mark.parametrize("num_layers", [1, 2, 3])
def test_shared_keys_from_below_the_trained_blocks(num_layers):
    model, batch = tiny.adapted(zoo.model("gemma4_text"), num_layers=num_layers), ragged([45, 20])
    found = mlxtune.value_and_grad(model, tile_tokens=20)(*batch)
    assert_same_step(found, plain_step(model, *batch))


def test_an_embedding_that_also_feeds_each_block():
    model = tiny.adapted(zoo.model("gemma4_text"), keys=["model.embed_tokens", "mlp.up_proj"])
    batch = ragged([30])
    assert_same_step(mlxtune.value_and_grad(model)(*batch), plain_step(model, *batch))


@pytest.mark.parametrize("bits", [None, 4])
def test_experts_take_adapters(bits):
    model, batch = tiny.adapted(tiny.model("qwen3_moe", bits=bits)), ragged([45, 20])
    found = mlxtune.value_and_grad(model, tile_tokens=20)(*batch)
    assert_same_step(found, plain_step(model, *batch))
    assert found[1]["model"]["layers"][0]["mlp"]["switch_mlp"]["up_proj"]["lora_a"].any()


def test_a_sliding_layer_carries_only_its_window(monkeypatch):
    lengths, pull_back = [], block.pull_back

    def watching(function, primals, cotangents):
        lengths.extend(v.shape[-2] for k, v in (primals[1] | cotangents).items() if "kv" in k)
        return pull_back(function, primals, cotangents)

    monkeypatch.setattr(block, "pull_back", watching)
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    model = tiny.adapted(tiny.model(layer_types=kinds, sliding_window=13), num_layers=2)
    mlxtune.value_and_grad(model, tile_tokens=20)(*ragged([200]))
    assert set(lengths) == {12}


def test_a_recurrent_layer_is_bounded_by_the_tile():
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 3}
    step = mlxtune.value_and_grad(tiny.adapted(tiny.model("qwen3_5", **sizes)), tile_tokens=32)
    assert peak(lambda: step(*ragged([257]))) < 2 * peak(lambda: step(*ragged([65])))


def test_array_masks_do_not_pile_up(monkeypatch):
    model = tiny.adapted(zoo.model("gemma2"), num_layers=1)
    floors = []
    backward = block.backward

    def noting(*arguments):
        floors.append(meter.active_bytes())
        return backward(*arguments)

    monkeypatch.setattr(block, "backward", noting)
    before = meter.active_bytes()
    mlxtune.value_and_grad(model, tile_tokens=100)(*ragged([1501]))
    assert floors[0] - before < 1500**2 / 4 + 2 * 1500 * 32 * 4


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma3_text", "qwen3_5"])
def test_the_rules_of_metals_kernels(name, recompute, monkeypatch):
    """What would raise, or have no gradient, or leave the fused path, on a Mac."""
    seen = []
    attend = mx.fast.scaled_dot_product_attention
    scan = mx.fast.gated_delta_update

    def fused_scan(*arguments):
        seen.append("scan")
        return scan(*arguments)

    def attention(q, k, v, **options):
        seen.append("attention")
        assert q.shape[2] > 8
        is_fused = isinstance(options["mask"], str)
        assert is_fused or name in ("gpt_oss", "gemma3_text")
        assert options.get("sinks") is None or not is_fused
        return attend(q, k, v, **options)

    def in_training_mode(*arguments, use_kernel, **options):
        assert not use_kernel
        return gated_delta.gated_delta_update(*arguments, use_kernel=use_kernel, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(mx.fast, "gated_delta_update", fused_scan)
    monkeypatch.setattr("mlx_lm.models.qwen3_5.gated_delta_update", in_training_mode)
    model = tiny.adapted(zoo.model(name))
    model.eval()
    step = mlxtune.value_and_grad(model, recompute=recompute, tile_tokens=20)
    for length in (3, 24):
        step(*ragged([length]))
    assert set(seen) == ({"attention", "scan"} if name == "qwen3_5" else {"attention"})
    assert mx.fast.scaled_dot_product_attention is attention
    assert not model.training


def test_scoring_is_the_loss_of_a_step():
    engine = engine_for(tiny.adapted(zoo.model("gemma4_text")))
    batch = Batch.pad(*map(list, ragged([45, 20])))
    assert mx.allclose(
        engine.score(batch, 20), engine.step(batch, mx.sum, Plan(False, 20)).logprobs
    )
