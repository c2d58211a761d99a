"""SimPO: against its paper's formula, and against TRL's trainer."""

import math

import pytest
from trl.experimental import cpo

import mlxtune
from tests.oracle import error
from tests.training.test_preference import messages, strings
from tests.trl_oracle import SecondStep, first_batch, gradients


@pytest.mark.parametrize(
    ("settings", "beta", "gamma"), [({}, 2.0, 0.5), ({"beta": 7, "simpo_gamma": 1.5}, 7, 1.5)]
)
def test_the_loss_is_the_papers(config, settings, beta, gamma):
    """Its equation 6: -log sigmoid(beta/|w| log p(w) - beta/|l| log p(l) - gamma)."""
    trainer = mlxtune.Trainer(config | {"objective": "simpo", "data": None} | settings, quiet=True)
    pairs = [
        (mlxtune.Example([5, 6, 7, 8], [0, 0, 1, 1]), mlxtune.Example([5, 6, 9], [0, 0, 1])),
        (mlxtune.Example([7, 9], [0, 1]), mlxtune.Example([7, 5, 5, 6, 8], [0, 1, 1, 1, 1])),
    ]
    losses = []
    for pair in pairs:
        chosen, rejected = (
            trainer.logprobs([answer])[0].sum().item() / sum(answer.weights) for answer in pair
        )
        losses.append(math.log1p(math.exp(-(beta * chosen - beta * rejected - gamma))))
    assert trainer.step(pairs).loss == pytest.approx(sum(losses) / len(pairs), rel=1e-5)


def test_the_loss_and_gradients_are_trls(train, config, tmp_path):
    rows, shared = [messages(pair) for pair in strings(3)], {"beta": 2.5, "simpo_gamma": 0.8}
    ours = SecondStep(train, config, tmp_path, rows, 1e-3, objective="simpo", **shared)
    peer = ours.peer(ours.first)
    args = cpo.CPOConfig(**ours.settings(loss_type="simpo", cpo_alpha=0, **shared))
    trainer = cpo.CPOTrainer(peer.model, args=args, **ours.arguments())
    loss = trainer.compute_loss(trainer.model, first_batch(trainer))
    assert ours.event.loss == pytest.approx(loss.item(), rel=1e-4)
    assert error(ours.grads, gradients(peer, loss)) < 1e-4
