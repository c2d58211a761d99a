"""Sinks and windows give what MLX's own attention gives, and keep no scores.

These run under the twin too, where heads of 64 take Metal's fused kernel.
"""

import functools

import mlx.core as mx
import pytest
from mlx_lm.models import base, gpt_oss
from mlx_lm.models.base import create_causal_mask

import mlxtune
from mlxtune.device import meter
from mlxtune.device.backend import on_gpu
from mlxtune.engine import Batch, Plan, attention, engine_for
from mlxtune.engine.kernels import suited_kernels
from mlxtune.grad import of_logprobs
from mlxtune.plan.extrapolation import ProbeRoom, Shape
from mlxtune.plan.measured_costs import MeasuredCosts
from tests import tiny, zoo
from tests.oracle import assert_same_step, branching, error, peak, plain_step, ragged, trimmed

SCALE = 0.11  # No power of two, so it rounds.


def inputs(queries, keys, dims=64, has_sinks=True):
    """Return q, k, v and any sinks, for two rows and six heads that share keys in threes."""
    mx.random.seed(0)
    shapes = [(2, 6, queries, dims), (2, 2, keys, dims), (2, 2, keys, dims)]
    arrays = [mx.random.normal(shape) for shape in shapes]
    return [*arrays, 2 + mx.random.normal((6,))] if has_sinks else arrays


def theirs(window, q, k, v, sinks=None):
    mask = create_causal_mask(q.shape[2], k.shape[2] - q.shape[2], window)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=mask, sinks=sinks)


def ours(window, q, k, v, sinks=None):
    with suited_kernels():
        mask = "causal"
        if window:
            mask = base.create_causal_mask(q.shape[2], k.shape[2] - q.shape[2], window_size=window)
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=mask, sinks=sinks)


def output_and_gradients(attend, window, arrays):
    cotangent = mx.random.normal(arrays[0].shape, key=mx.random.key(1)).astype(arrays[0].dtype)
    output, gradients = mx.vjp(functools.partial(attend, window), arrays, [cotangent])
    return [*output, *gradients]


@pytest.mark.parametrize("has_sinks", [True, False])
@pytest.mark.parametrize("dims", [64, 8])
@pytest.mark.parametrize(
    ("queries", "earlier", "window"),
    [
        (20, 0, None),
        (9, 30, None),
        (12, 0, 13),  # The window cuts nothing off.
        (14, 0, 13),  # One query is beyond it.
        (45, 0, 13),  # Full bands.
        (46, 0, 13),  # The last band is padded.
        (20, 7, 13),  # Too few early queries for the fused kernel.
        (20, 11, 13),
        (20, 12, 13),  # No early queries.
        (20, 40, 13),  # Keys that no query sees.
        (9, 70, 64),  # Too few queries for bands.
        (70, 0, 64),  # One band.
        (30, 0, 1),
        (30, 0, 2),
    ],
)
def test_outputs_and_gradients(queries, earlier, window, dims, has_sinks):
    arrays = inputs(queries, earlier + queries, dims, has_sinks)
    found = output_and_gradients(ours, window, arrays)
    assert error(found, output_and_gradients(theirs, window, arrays)) < 1e-5


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("window", [None, 16])
def test_half_precision_rounds_about_as_in_mlx(window, dtype):
    arrays = [array.astype(dtype) for array in inputs(60, 60)]
    exact = output_and_gradients(theirs, window, [array.astype(mx.float32) for array in arrays])
    found = output_and_gradients(ours, window, arrays)
    assert {array.dtype for array in found} == {dtype}
    plain = output_and_gradients(theirs, window, arrays)
    assert error(found[:4], exact[:4]) < 2 * error(plain[:4], exact[:4])
    assert error(found[4:], exact[4:]) < 2 * error(plain[4:], exact[4:])


def test_a_mask_that_the_model_has_added_to_is_obeyed():
    q, k, v = inputs(30, 30, has_sinks=False)
    with suited_kernels():
        mask = base.create_causal_mask(30, window_size=13) | (mx.arange(30) == 0)
        found = mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=mask)
    assert mx.array_equal(
        found, mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=mask)
    )
    assert not mx.allclose(found, theirs(13, q, k, v), atol=1e-3)


def with_sinks(**changes):
    """Return gpt-oss with heads of 64, a window of 13, and sinks that matter."""
    mx.random.seed(0)
    config = zoo.config("gpt_oss") | {"head_dim": 64, "num_hidden_layers": 2} | changes
    model = gpt_oss.Model(gpt_oss.ModelArgs.from_dict(config))
    for block in model.layers:
        block.self_attn.sinks = 1 + mx.random.normal(block.self_attn.sinks.shape)
    model.freeze()
    return model


def plain_autodiff(model, *batch):
    with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):  # Metal would raise on the sinks.
        return plain_step(model, *batch)


@pytest.mark.parametrize("plan", [Plan(False, 20), Plan(True, 20), Plan(True, 1000)])
@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("last", ["sliding_attention", "full_attention"])
def test_a_step_with_sinks_that_train(last, shares, plan):
    """The loss starts late, so that the last block leaves out its first queries."""
    kinds = ["full_attention", "sliding_attention", last]
    model = tiny.adapted(with_sinks(num_hidden_layers=3, layer_types=kinds))
    for block in model.layers:
        block.self_attn.unfreeze(keys="sinks", recurse=False)
    tokens, weights = branching() if shares else ragged([52, 52])
    weights[:, :18] = 0
    engine = engine_for(model)
    batch = engine.arrange(*trimmed(tokens, weights), tile_cost=0)
    found = engine.step(batch, of_logprobs(weights), plan)
    assert sum(name.endswith("sinks") for name in found.grads) == 3
    assert_same_step((found.loss, found.grads), plain_autodiff(model, tokens, weights))


def test_a_window_in_the_last_block_leaves_out_the_untrained_queries(monkeypatch):
    seen, in_bands = set(), attention._in_bands

    def noting(inputs, window):
        seen.add(inputs.q.shape[2])
        return in_bands(inputs, window)

    monkeypatch.setattr(attention, "_in_bands", noting)
    model = tiny.adapted(with_sinks(layer_types=["full_attention", "sliding_attention"]))
    tokens, weights = ragged([101], masked=False)
    weights[:, :-20] = 0
    mlxtune.value_and_grad(model, recompute=False)(tokens, weights)
    assert seen == {20}


def bytes_that_wait(window, arrays):
    """Return what a forward pass leaves in memory while its backward pass is yet to run."""
    mx.eval(arrays)
    before = meter.active_bytes()
    output, *_gradients = output_and_gradients(ours, window, arrays)
    mx.eval(output)
    return meter.active_bytes() - before


def test_bands_keep_only_their_output():
    arrays = inputs(512, 127 + 512)
    assert bytes_that_wait(128, arrays) < 1.1 * arrays[0].nbytes


def test_sinks_keep_no_scores_where_attention_is_fused():
    score_bytes = 2 * 6 * 512**2 * 4
    assert (bytes_that_wait(None, inputs(512, 512)) < score_bytes) == on_gpu()


def test_the_plan_tells_blocks_apart_that_differ_only_in_their_window():
    kinds = ["sliding_attention", "full_attention"] * 4
    engine = engine_for(tiny.adapted(with_sinks(num_hidden_layers=8, layer_types=kinds)))
    tokens, weights = ragged([513], masked=False)
    batch, plan = Batch.pad(list(tokens), list(weights)), Plan(False, 512)
    planned = MeasuredCosts(engine).step(plan, Shape.of(batch), ProbeRoom(2**30, 2**30))
    found = peak(lambda: engine.step(batch, mx.sum, plan).grads)
    assert planned.bytes == pytest.approx(found, rel=0.05)
