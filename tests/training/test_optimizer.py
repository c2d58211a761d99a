"""The rate, its schedule and the weight decay are those that the settings name."""

import math

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn

import mlxtune
from mlxtune.config import load_config
from mlxtune.session.optimizer import build_optimizer, learning_rate
from mlxtune.session.updates import Updater, init_optimizer
from tests.runs import of_kind, weights


@pytest.fixture
def config(config, one_block):
    return config | {"model": one_block, "val_batches": 0}


@pytest.mark.parametrize(
    ("name", "after_warmup"),
    [
        ("cosine", [1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_a_schedule_spans_the_whole_run(train, name, after_warmup):
    """An epoch is 11 batches, and so 6 updates, of which 2 warm up."""
    events = train(lr_schedule=name, epochs=1, grad_accumulation_steps=2, warmup_ratio=0.25)
    rates = [step.learning_rate for step in of_kind(events, "step") if step.grad_norm is not None]
    assert rates == pytest.approx([1e-3 * share for share in (0, 0.5, *after_warmup)], rel=1e-5)


def test_the_weights_follow_the_schedule(train, config):
    train(iters=1, warmup_steps=1)
    assert not any(v.any() for k, v in weights(config["adapter_path"]).items() if "lora_b" in k)


@pytest.mark.parametrize("named", [{}, {"optimizer": "sgd"}, {"optimizer": "adafactor"}], ids=str)
def test_weight_decay_shrinks_the_weights(train, config, named):
    """In the first update `lora_a` has no gradient, so only the decay moves it."""

    def size(decay):
        train(iters=1, learning_rate=0.1, weight_decay=decay, **named)
        found = weights(config["adapter_path"])
        return sum(float(mx.abs(v).sum()) for k, v in found.items() if "lora_a" in k)

    assert size(0.5) / size(0) == pytest.approx(0.95, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adam"}, "Write optimizer: adamw"),
        ({"optimizer_config": {"adamw": {"weight_decay": 0.2}}}, "Keep one"),
    ],
)
def test_a_weight_decay_that_would_not_apply_is_refused(train, settings, message):
    with pytest.raises(mlxtune.InputError, match=message):
        train(weight_decay=0.1, **settings)


@pytest.mark.parametrize(
    ("arguments", "rate"), [({}, 1e-3), ({"relative_step": True, "scale_parameter": False}, 1e-2)]
)
def test_adafactor_moves_by_the_rate_that_is_logged(train, config, arguments, rate):
    events = train(iters=1, optimizer="adafactor", optimizer_config={"adafactor": arguments})
    moved = next(v for k, v in weights(config["adapter_path"]).items() if "up_proj.lora_b" in k)
    assert of_kind(events, "step")[0].learning_rate == pytest.approx(rate)
    assert float(mx.sqrt(mx.square(moved).mean())) == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({}, {"weight_decay": 0}),
        ({"weight_decay": 0.1}, {"weight_decay": 0.1}),
        (
            {"optimizer_config": {"adamw": {"betas": [0.0, 0.95], "eps": 1e-3}}},
            {"weight_decay": 0, "betas": (0.0, 0.95), "eps": 1e-3},
        ),
    ],
    ids=str,
)
def test_adamw_torch_follows_torch(settings, theirs):
    config = load_config({"optim": "adamw_torch", "learning_rate": 1e-2} | settings)
    layer, optimizer = nn.Linear(8, 8, bias=False), build_optimizer(config)
    init_optimizer(optimizer, layer)
    updater = Updater(layer, optimizer, learning_rate(config), None)
    updater.start()
    weight = torch.nn.Parameter(torch.tensor(np.array(layer.weight)))
    peer = torch.optim.AdamW([weight], lr=1e-2, **theirs)
    for gradient in np.random.default_rng(0).normal(0.5, 1, (100, 8, 8)).astype(np.float32):
        updater.accumulate({"weight": mx.array(gradient)}, 1, [])
        updater.apply()
        weight.grad = torch.tensor(gradient)
        peer.step()
        assert np.abs(np.array(layer.weight) - weight.detach().numpy()).max() < 1e-5
