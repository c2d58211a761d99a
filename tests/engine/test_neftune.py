"""Noise on the embeddings."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxtune
from mlxtune.model.neftune import noisy_embeddings
from tests import tiny
from tests.oracle import ragged
from tests.runs import of_kind


def test_the_noise_has_the_papers_size():
    model, tokens = tiny.model(), mx.ones((2, 400), mx.int32)
    table = model.model.embed_tokens
    with noisy_embeddings(model, 5, [400, 100]):
        noisy = table(tokens)
    largest = mx.abs(noisy - table(tokens)).max(axis=(1, 2))
    assert largest.tolist() == pytest.approx([5 / (n * 32) ** 0.5 for n in (400, 100)], rel=0.01)
    assert type(table) is nn.Embedding


def test_the_gradient_belongs_to_the_noisy_loss():
    """In a model deep enough that its lowest inputs are rebuilt, with the same noise."""
    model = tiny.adapted(tiny.model(num_hidden_layers=8, tie_word_embeddings=True))
    layer, batch = model.layers[0].mlp.up_proj, ragged([30, 30])
    step, start = mlxtune.value_and_grad(model, tile_tokens=20), layer.lora_b

    def at(value):
        layer.lora_b = value
        mx.random.seed(0)
        with noisy_embeddings(model, 20, [30, 30]):
            return step(*batch)

    grad = at(start)[1]["model"]["layers"][0]["mlp"]["up_proj"]["lora_b"]
    length = float(mx.linalg.norm(grad))
    above, below = (float(at(start + sign * 0.01 * grad / length)[0]) for sign in (1, -1))
    assert (above - below) / 0.02 == pytest.approx(length, rel=0.02)


def test_only_training_is_noisy(train):
    plain, noisy = train(iters=1), train(iters=1, neftune_alpha=5)
    assert of_kind(plain, "validation")[0].loss == of_kind(noisy, "validation")[0].loss
    assert of_kind(plain, "step")[0].loss != of_kind(noisy, "step")[0].loss
