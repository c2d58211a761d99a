"""The engine's loss and gradients are those of plain autodiff."""

import functools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten

import mlxtune
from mlxtune.engine import Plan, block, engine_for
from mlxtune.engine.batch import tile_edges
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.engine.trees import Parameters, trainable
from mlxtune.grad import of_logprobs
from tests import tiny
from tests.oracle import assert_same_step, branching, error, plain_step, ragged, trimmed

both_paths = pytest.mark.parametrize("recompute", [True, False])


def check(model, lengths=(41, 17, 30), tolerance=1e-4, **plan):
    batch = ragged(lengths)
    step = mlxtune.value_and_grad(model, **{"tile_tokens": 10 * len(lengths)} | plan)
    found = step(*batch)
    assert_same_step(found, plain_step(model, *batch), tolerance)
    return found


@functools.cache
def shared(family):
    return tiny.adapted(tiny.model(family))


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "gemma3", "gemma4_text", "phi3", "gpt2"]
)
@given(
    lengths=st.lists(st.integers(2, 60), min_size=1, max_size=3),
    tile_tokens=st.integers(1, 70),
    recompute=st.sampled_from([True, True, False]),
)
def test_any_tiles_of_any_batch(family, lengths, tile_tokens, recompute):
    # OpenBLAS rounds by a product's shape, which moves gemma4's gradients by up to 1.2e-4.
    tolerance = 3e-4 if family == "gemma4_text" else 1e-4
    check(shared(family), lengths, tolerance, tile_tokens=tile_tokens, recompute=recompute)


@pytest.mark.parametrize("width", [12, 13, 14, 25, 26, 27])
@pytest.mark.parametrize("tile_tokens", [9, 12, 13, 14])
def test_tiles_around_a_sliding_window_of_13(width, tile_tokens):
    check(shared("gemma3_text"), [width + 1], tile_tokens=tile_tokens)


def test_llama_with_sliding_layers():
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    check(tiny.adapted(tiny.model(layer_types=kinds, sliding_window=7)))


@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        ("llama", {"type": "dynamic", "factor": 4.0}),
        ("llama", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        ("phi3", {"type": "longrope", "long_factor": [1, 2, 3, 4], "short_factor": [1, 1, 1, 1]}),
    ],
)
def test_rope_past_its_trained_length(family, scaling):
    limits = {"max_position_embeddings": 24, "original_max_position_embeddings": 16}
    check(tiny.adapted(tiny.model(family, rope_scaling=scaling, **limits)))


@both_paths
@pytest.mark.parametrize("num_layers", [1, 3, 9, 16])
def test_deep_model_with_its_last_blocks_trained(num_layers, recompute):
    """With nine tiles, some inputs of the deeper ones are rebuilt."""
    model = tiny.adapted(tiny.model(num_hidden_layers=16), num_layers=num_layers)
    check(model, recompute=recompute, tile_tokens=10)


@pytest.mark.parametrize("keep_blocks", [1, 2, 3, 9])
@pytest.mark.parametrize(
    ("family", "keys"),
    [("gemma4_text", None), ("qwen3_5", None), ("qwen2", ["model.embed_tokens", "mlp.up_proj"])],
)
def test_the_top_blocks_keep_their_activations(family, keys, keep_blocks):
    model, batch = tiny.adapted(tiny.model(family), keys=keys), branching()
    engine = engine_for(model)
    layout = engine.arrange(*trimmed(*batch), tile_cost=0)
    loss = of_logprobs(batch[1])
    found = engine.step(layout, loss, Plan(True, 20, keep_blocks=keep_blocks))
    assert_same_step((found.loss, found.grads), plain_step(model, *batch))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_tile_that_is_launched_in_three_parts(family, monkeypatch):
    monkeypatch.setattr(block, "WORTH_A_WAIT_BYTES", 0)
    check(shared(family))


def test_float16_keeps_the_gradient_of_a_young_adapter():
    """After one update `lora_b` is about 1e-5, and `lora_a`'s gradient below float16's range."""
    model, batch = tiny.adapted(tiny.model(dtype=mx.float16)), ragged([41, 30])
    young = {k: v * 1e-4 if "lora_b" in k else v for k, v in trainable(model).items()}
    Parameters(model).put(young)
    ours = dict(tree_flatten(mlxtune.value_and_grad(model, recompute=False)(*batch)[1]))
    model.set_dtype(mx.float32)
    for name, exact in tree_flatten(plain_step(model, *batch)[1]):
        assert error([ours[name]], [exact]) < 0.02, name


@both_paths
@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize(
    ("tied", "keys"),
    [
        (True, ["model.embed_tokens", "mlp.up_proj"]),
        (False, ["model.embed_tokens"]),
        (False, ["lm_head"]),
        (False, ["lm_head", "model.layers.1.self_attn.k_proj"]),
    ],
)
def test_adapters_on_the_embedding_and_the_head(tied, keys, kind, recompute):
    check(tiny.adapted(tiny.model(tie_word_embeddings=tied), kind, keys=keys), recompute=recompute)


@both_paths
@pytest.mark.parametrize(
    ("kind", "bits"), [("lora", 4), ("dora", None), ("dora", 4), ("dora", 6), ("full", None)]
)
def test_kinds_of_fine_tune(kind, bits, recompute):
    check(tiny.adapted(tiny.model(bits=bits), kind), recompute=recompute)


@both_paths
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_half_precision_is_as_close_to_float32_as_plain_autodiff_is(kind, bits, recompute):
    model = tiny.adapted(tiny.model(dtype=mx.bfloat16, bits=bits), kind)
    _, ours = check(model, tolerance=0.05, recompute=recompute)
    assert {grad.dtype for _, grad in tree_flatten(ours)} == {mx.float32}
    batch = ragged((41, 17, 30))
    _, plain = plain_step(model, *batch)
    model.set_dtype(mx.float32)
    _, exact = plain_step(model, *batch)
    assert error(ours, exact) < 2 * error(plain, exact)


class _Recording(nn.Dropout):
    def __init__(self):
        super().__init__(0.5)
        self.__dict__["masks"] = []

    def __call__(self, x):
        self.masks.append(super().__call__(mx.ones(x.shape)))
        return x * self.masks[-1]


def test_recomputation_replays_dropout():
    model = tiny.adapted(tiny.model(), dropout=0.5)
    layers = [module for module in model.modules() if "lora_a" in module]
    for layer in layers:
        layer.dropout = _Recording()
    batch = ragged([31, 31], masked=False)
    found = mlxtune.value_and_grad(model, tile_tokens=20)(*batch)
    for layer in layers:
        forward = [mask for mask in layer.dropout.masks if len(mask) == 2][:3]
        assert not mx.array_equal(forward[0], forward[1])
        layer.dropout = functools.partial(mx.multiply, mx.concatenate(forward, axis=1))
    assert_same_step(found, plain_step(model, *batch))


def test_each_step_draws_new_masks_and_the_seed_fixes_them():
    step = mlxtune.value_and_grad(tiny.adapted(tiny.model(), dropout=0.5), tile_tokens=20)

    def two_losses():
        mx.random.seed(1)
        return [float(step(*ragged([31, 31]))[0]) for _ in range(2)]

    first, second = two_losses()
    assert first != second
    assert two_losses() == [first, second]


@both_paths
@pytest.mark.parametrize("keys", [None, ["lm_head", "mlp.up_proj"]])
def test_an_objective_that_couples_the_rows(keys, recompute):
    model = tiny.adapted(tiny.model(), keys=keys)
    tokens, weights = branching([45, 51], [25, 25])
    engine = engine_for(model)
    batch = engine.arrange(*trimmed(tokens, weights), tile_cost=0)
    assert batch.tiles[0].is_continued

    def objective(logprobs):
        sums = (logprobs * mx.array(weights[:, 1:])).sum(axis=1)
        return -nn.log_sigmoid(0.05 * (sums[0] - sums[1]))

    def loss():
        losses = nn.losses.cross_entropy(model(mx.array(tokens[:, :-1])), mx.array(tokens[:, 1:]))
        return objective(-losses)

    found = engine.step(batch, objective, Plan(recompute, 20))
    value, grads = nn.value_and_grad(model, loss)()
    assert_same_step((found.loss, found.grads), (value, grads))


@pytest.mark.parametrize("sharpness", [0.01, 30, 1000])
def test_flat_and_very_sure_predictions(sharpness):
    model = tiny.adapted(tiny.model())
    model.lm_head.weight *= sharpness
    tokens, weights = ragged([30, 30], masked=False)
    for column in range(10, 30):  # From here on, the target is the likeliest token.
        tokens[:, column] = model(mx.array(tokens[:, :column]))[:, -1].argmax(axis=-1)
    found = mlxtune.value_and_grad(model)(tokens, weights)
    assert_same_step(found, plain_step(model, tokens, weights))


@given(rows=st.integers(1, 9), width=st.integers(MIN_WIDTH, 500), size=st.integers(1, 600))
def test_no_tile_is_too_short_for_metal(rows, width, size):
    edges = tile_edges(np.ones((rows, width), np.int32), size)
    assert (edges[0], edges[-1]) == (0, width)
    assert np.diff(edges).min() >= MIN_WIDTH
