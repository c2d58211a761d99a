"""Dropout acts only inside a step, and not at all where a loss compares two passes of the model."""

import math

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.engine import Engine
from tests import tiny

TOKENS = mx.array([[5, 6, 7, 8, 9]])


class Paired(mlxtune.Objective):
    pairs = True

    def loss(self, logprobs, weights):
        return -(weights * logprobs).sum(axis=1)[::2]


def letters(completions):
    return [sum(map(ord, text)) % 7 for text in completions]


SAMPLED = {"num_generations": 3, "max_completion_length": 4}
CASES = {
    "sft": ({}, {}, tiny.texts(2)),
    "dpo": ({"objective": "dpo"}, {}, tiny.pairs(2)),
    "orpo": ({"objective": "orpo"}, {}, tiny.pairs(2)),
    "kto": ({"objective": "kto"}, {}, tiny.labelled(2)),
    "grpo": ({"objective": "grpo"} | SAMPLED, {"rewards": [letters]}, [{"prompt": "Say"}]),
    "on_policy": (
        {"objective": "distill", "on_policy": True, "max_completion_length": 4},
        {},
        [{"prompt": "Say"}],
    ),
    "own": ({}, {"objective": Paired()}, tiny.pairs(2)),
}


@pytest.fixture
def trainer_with(one_block, model_folder, tmp_path):
    def make(dropout, case="sft", callbacks=(), **changes):
        settings, arguments, _ = CASES[case]
        settings = settings | {"model": one_block, "adapter_path": str(tmp_path / "run")}
        settings |= {"learning_rate": 0.01, "lora_parameters": {"dropout": dropout}} | changes
        if case == "on_policy":
            settings["teacher"] = model_folder
        return mlxtune.Trainer(settings, quiet=True, callbacks=callbacks, **arguments)

    return make


@pytest.mark.parametrize(
    ("case", "setting", "is_off"),
    [
        *((case, None, case != "sft") for case in CASES),
        ("sft", True, True),
        ("dpo", False, False),
    ],
)
def test_dropout_follows_the_objective_unless_it_is_set(trainer_with, case, setting, is_off):
    def gradient_norm(dropout):
        trainer = trainer_with(dropout, case, disable_dropout=setting)
        return trainer.step(CASES[case][2]).grad_norm

    assert math.isclose(gradient_norm(0.5), gradient_norm(0), rel_tol=1e-5) == is_off


def test_a_step_without_dropout_is_still_in_training_mode(trainer_with, monkeypatch):
    """In evaluation mode, some layers take Metal kernels that have no gradient."""
    trainer, step, modes = trainer_with(0.5, "dpo"), Engine.start, []

    def noting(engine, *arguments):
        modes.append(engine.model.layers[0].self_attn.training)
        return step(engine, *arguments)

    monkeypatch.setattr(Engine, "start", noting)
    trainer.step(tiny.pairs(2))
    assert set(modes) == {True}


def test_between_steps_the_model_gives_the_same_logits_twice(trainer_with):
    def look(event=None):
        if not event or event.event == "step":
            assert mx.array_equal(trainer.model(TOKENS), trainer.model(TOKENS))

    trainer = trainer_with(0.5, callbacks=[look])
    trainer.step(tiny.texts(2))
    look()
    trainer.save()
    trainer = trainer_with(0.5, resume=True)
    look()
