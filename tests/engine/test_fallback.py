"""Models that are not proven are checked as they load, and none is silently wrong."""

import mlx.core as mx
import pytest
from mlx_lm.models import llama

import mlxtune
from mlxtune.engine import Engine, Support, engine_for
from mlxtune.engine.check import PROVEN
from tests import tiny, zoo
from tests.oracle import assert_same_step, error, plain_step, ragged


def assert_exact(model):
    batch = ragged([40, 23])
    found = mlxtune.value_and_grad(model, tile_tokens=20)(*batch)
    assert_same_step(found, plain_step(model, *batch))


each_type = pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)


@pytest.mark.slow
@each_type
@pytest.mark.parametrize(
    ("name", "support"),
    [("cohere2", Support.TILES), ("mamba", Support.TILES), ("plamo3", Support.BLOCKS)],
)
def test_other_architectures(name, support, dtype, caplog):
    """plamo3's gradient in tiles is a few percent off, which is close to bfloat16's rounding."""
    assert name not in PROVEN
    model = zoo.model(name)
    model.set_dtype(dtype)
    assert engine_for(tiny.adapted(model)).support is support
    assert ("cannot run in tiles" in caplog.text) == (support is not Support.TILES)
    if dtype == mx.float32:
        assert_exact(model)


def test_the_oracle_sees_a_small_tensor_that_is_wrong():
    expected = {"large": mx.array([100.0]), "small": mx.array([0.001]), "zero": mx.array([0.0])}
    assert error(expected, expected) == 0
    assert error(expected | {"small": mx.array([0.002])}, expected) == pytest.approx(1)
    assert error(expected | {"zero": mx.array([1.0])}, expected) == pytest.approx(0.01)
    assert not error(expected | {"small": mx.array([float("nan")])}, expected) < 1


class _Unlisted(llama.Model):
    pass


class _RunningSum(llama.TransformerBlock):
    """Looks back in time without using its cache."""

    strength = 0.3

    def __call__(self, x, mask=None, cache=None):
        return super().__call__(x + self.strength * mx.cumsum(x, axis=1), mask, cache)


class _LongSkip(llama.Model):
    """Its tail reads the first block's output."""

    def __call__(self, inputs, cache=None):
        outputs = [self.model.embed_tokens(inputs)]
        for index, block in enumerate(self.layers):
            outputs.append(block(outputs[-1], "causal", cache and cache[index]))
        return self.lm_head(outputs[1] + outputs[-1])


def test_a_block_with_hidden_memory_runs_on_whole_rows(caplog):
    model = tiny.adapted(tiny.model())
    object.__setattr__(model, "__class__", _Unlisted)
    object.__setattr__(model.layers[1], "__class__", _RunningSum)
    assert engine_for(model).support is Support.BLOCKS
    assert "whole rows" in caplog.text
    assert_exact(model)


@pytest.mark.parametrize(
    ("dtype", "strength"), [(mx.float32, 0.001), (mx.float16, 0.01), (mx.bfloat16, 0.03)], ids=str
)
def test_a_faint_hidden_memory_is_found_in_each_type(dtype, strength, monkeypatch):
    model = tiny.adapted(tiny.model(dtype=dtype))
    object.__setattr__(model, "__class__", _Unlisted)
    object.__setattr__(model.layers[1], "__class__", _RunningSum)
    for value, support in ((0, Support.TILES), (strength, Support.BLOCKS)):
        monkeypatch.setattr(_RunningSum, "strength", value)
        assert engine_for(model).support is support


def test_the_check_at_load_does_not_round_to_tf32(monkeypatch):
    seen = set()
    step = Engine.step

    def noting(*arguments):
        seen.add(mx.config.get("MLX_ENABLE_TF32", 1))
        return step(*arguments)

    monkeypatch.setattr(Engine, "step", noting)
    model = tiny.adapted(tiny.model())
    object.__setattr__(model, "__class__", _Unlisted)
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        engine_for(model)
    assert seen == {0}


@each_type
def test_a_path_around_the_blocks_falls_back_to_plain_autodiff(dtype):
    model = tiny.adapted(tiny.model(dtype=dtype))
    object.__setattr__(model, "__class__", _LongSkip)
    assert engine_for(model).support is Support.WHOLE
    if dtype == mx.float32:
        assert_exact(model)


def test_a_step_leaves_the_model_as_it_was_even_if_it_fails():
    model = tiny.adapted(tiny.model())
    call, adapter = llama.TransformerBlock.__call__, model.layers[2].mlp.up_proj
    before = adapter.lora_a
    step = mlxtune.value_and_grad(model, tile_tokens=10)
    step(*ragged([30]))
    model.layers[0].mlp = None
    with pytest.raises(TypeError):
        step(*ragged([30]))
    assert {type(block) for block in model.layers} == {llama.TransformerBlock}
    assert llama.TransformerBlock.__call__ is call
    assert adapter.lora_a is before
