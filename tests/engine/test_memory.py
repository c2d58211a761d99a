"""What a step holds, by MLX's own counters."""

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.device import meter
from mlxtune.engine import Batch, engine_for
from tests import tiny
from tests.oracle import peak, plain_step, ragged


def test_tiles_need_a_fraction_of_plain_autodiff_and_grow_linearly():
    model = tiny.adapted(tiny.model(num_hidden_layers=4))
    step = mlxtune.value_and_grad(model, tile_tokens=32)
    short, long = ragged([257], masked=False), ragged([513], masked=False)
    assert peak(lambda: step(*long)) < peak(lambda: plain_step(model, *long)) / 10
    # A square would give 4. How far evaluation runs ahead moves a small peak by a tenth.
    assert peak(lambda: step(*long)) < 2.6 * peak(lambda: step(*short))


@pytest.mark.parametrize("recompute", [True, False])
def test_the_logits_of_a_batch_never_exist(recompute):
    model = tiny.adapted(tiny.model(vocab_size=20_000, num_hidden_layers=1))
    step = mlxtune.value_and_grad(model, recompute=recompute, tile_tokens=16)
    assert peak(lambda: step(*ragged([65] * 8, masked=False))) < 512 * 20_000 * 4 / 2


def test_scoring_needs_less_than_training():
    model = tiny.adapted(tiny.model(vocab_size=2000))
    tokens, weights = ragged([200, 150], masked=False)
    step, engine = mlxtune.value_and_grad(model, tile_tokens=32), engine_for(model)
    batch = Batch.pad(list(tokens), list(weights))
    assert peak(lambda: engine.score(batch, 32)) < peak(lambda: step(tokens, weights))


@pytest.mark.parametrize("recompute", [True, False])
def test_nothing_outlives_a_step(recompute):
    model = tiny.adapted(tiny.model(), dropout=0.1, keys=["lm_head", "mlp.up_proj"])
    step = mlxtune.value_and_grad(model, recompute=recompute, tile_tokens=16)
    floors = []
    for length in (20, 70, 33, 90):
        step(*ragged([length, 12]))
        mx.clear_cache()
        mx.random.seed(0)  # Else its key may lie in a recycled buffer that is a few bytes larger.
        floors.append(meter.active_bytes())
    assert max(floors) == floors[0]
