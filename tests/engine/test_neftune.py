"""Noise on the embeddings."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlxtune.engine import Batch, Plan, engine_for
from mlxtune.engine.neftune import noisy_embeddings, with_noise
from mlxtune.grad import of_logprobs
from tests import tiny
from tests.oracle import branching, trimmed
from tests.runs import of_kind


def test_the_noise_has_the_papers_size():
    model, rows = tiny.model(), [np.ones(401), np.ones(101)]
    table, batch = model.model.embed_tokens, with_noise(Batch.pad(rows, rows), 5, [400, 100])
    tokens = mx.array(batch.tiles[0].inputs)
    with noisy_embeddings(model, batch, batch.tiles[0]):
        noisy = table(tokens)
    largest = mx.abs(noisy - table(tokens)).max(axis=(1, 2))
    assert largest.tolist() == pytest.approx([5 / (n * 32) ** 0.5 for n in (400, 100)], rel=0.01)
    assert type(table) is nn.Embedding


def test_the_gradient_belongs_to_the_noisy_loss():
    """In a model deep enough that its lowest inputs are rebuilt, with the same noise."""
    model = tiny.adapted(tiny.model(num_hidden_layers=8, tie_word_embeddings=True))
    layer, engine = model.layers[0].mlp.up_proj, engine_for(model)
    batch = with_noise(engine.arrange(*trimmed(*branching()), 0), 20, [52, 44, 30, 21])
    start = layer.lora_b

    def at(value):
        layer.lora_b = value
        mx.random.seed(0)
        step = engine.step(batch, of_logprobs(branching()[1]), Plan(True, 20))
        return step.loss, step.grads

    grad = at(start)[1]["model.layers.0.mlp.up_proj.lora_b"]
    length = float(mx.linalg.norm(grad))
    above, below = (float(at(start + sign * 0.01 * grad / length)[0]) for sign in (1, -1))
    assert (above - below) / 0.02 == pytest.approx(length, rel=0.02)


def test_only_training_is_noisy(train):
    plain, noisy = train(iters=1), train(iters=1, neftune_alpha=5)
    assert of_kind(plain, "validation")[0].loss == of_kind(noisy, "validation")[0].loss
    assert of_kind(plain, "step")[0].loss != of_kind(noisy, "step")[0].loss
