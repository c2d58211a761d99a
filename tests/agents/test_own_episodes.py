"""`Trainer.step` on episodes that a program has played, against GRPO's loss written out."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxtune
from mlxtune import Example
from mlxtune.errors import InputError
from tests.oracle import error

REWARDS = [1.0, 0.0, 0.5, 2.0]


@pytest.fixture
def make(config):
    def make(**changes):
        settings = {key: value for key, value in config.items() if key != "data"}
        settings |= {"objective": "grpo", "num_generations": 2, "optimizer": "sgd"}
        return mlxtune.Trainer(settings | {"learning_rate": 1.0} | changes, quiet=True)

    return make


def play(trainer):
    """Four episodes. In the last two, the second turn does not see the first answer."""
    firsts = trainer.generate([[1, 9, 10]] * 2 + [[1, 11]] * 2, max_tokens=5)
    prompts = [[*first.tokens.tolist(), 20, 21] for first in firsts[:2]] + [[1, 11, 22]] * 2
    seconds = [trainer.generate([p], max_tokens=2 + n)[0] for n, p in enumerate(prompts)]
    return [list(turns) for turns in zip(firsts, seconds, strict=True)]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_the_update_is_the_policy_gradient_of_every_turn_in_its_own_context(make, loss_type):
    trainer = make(loss_type=loss_type, scale_rewards="none", max_completion_length=8)
    episodes = play(trainer)
    lengths = [sum(turn.weights.sum() for turn in turns) for turns in episodes]
    divisors = {"dapo": [sum(lengths)] * 4, "grpo": [4 * n for n in lengths], "dr_grpo": [32] * 4}

    def loss(model):
        total = 0
        advantages = [0.5, -0.5, -0.75, 0.75]
        for turns, advantage, divisor in zip(
            episodes, advantages, divisors[loss_type], strict=True
        ):
            for turn in turns:
                tokens = mx.array(turn.tokens)[None]
                losses = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
                total += advantage * (losses * mx.array(turn.weights[1:])).sum() / float(divisor)
        return total

    def parameters():
        return {k: np.array(v) for k, v in tree_flatten(trainer.model.trainable_parameters())}

    expected = dict(tree_flatten(nn.value_and_grad(trainer.model, loss)(trainer.model)[1]))
    mx.eval(expected)
    before = parameters()
    step = trainer.step(episodes, rewards=REWARDS)
    found = {name: mx.array(before[name] - value) for name, value in parameters().items()}
    assert error(found, expected) < 1e-4
    assert step.metrics["reward"] == np.mean(REWARDS)
    assert step.metrics["sampler_kl"] < 1e-6


def test_the_samplers_kl_shows_that_episodes_came_from_another_distribution(make):
    trainer = make()
    samples = trainer.generate([[1, 9]] * 4, max_tokens=6, temperature=0.3)
    sampled = np.concatenate([sample.logprobs for sample in samples[:2]])
    lines = [np.array(line) for line in trainer.logprobs(samples[:2])]
    gaps = np.concatenate([line[line != 0] for line in lines]) - sampled
    step = trainer.step(samples, rewards=[0, 1, 1, 1])  # The second group teaches nothing.
    assert step.metrics["sampler_kl"] == pytest.approx(np.mean(np.expm1(gaps) - gaps), rel=1e-3)
    assert step.metrics["sampler_kl"] > 0.01


GOOD = Example([1, 9, 10], [0, 0, 1])


@pytest.mark.parametrize(
    ("episodes", "rewards", "message"),
    [
        ([GOOD] * 3, [0, 1, 2], "whole groups"),
        ([GOOD] * 2, [0], "for each of the 2 episodes"),
        ([GOOD] * 2, [0, "high"], r"rewards\[1\] is 'high'"),
        ([GOOD] * 2, [0, float("nan")], r"rewards\[1\] is nan"),
        ([GOOD, {"prompt": "Hi"}], [0, 1], r"rows\[1\].*a row is an episode"),
        ([GOOD, Example([1, 9], [0, 0.5])], [0, 1], r"rows\[1\] should have .* weight 1"),
        ([GOOD, Example([1, 9999])], [0, 1], r"rows\[1\].*9,?999"),
        ([{"prompt": "Hi"}], None, "Or pass step your own episodes"),
    ],
)
def test_what_is_no_group_of_episodes_is_refused(make, episodes, rewards, message):
    trainer = make()
    with pytest.raises(InputError, match=message):
        trainer.step(episodes, rewards=rewards)
    assert trainer.step([GOOD, Example([1, 9, 11], [0, 0, 1])], rewards=[0, 1]).iter == 1
