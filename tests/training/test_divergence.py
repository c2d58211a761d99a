"""A run that diverges is called that, and early stopping compares like with like."""

import math
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlxtune import events
from mlxtune.output import metrics
from mlxtune.output.divergence import Divergence
from mlxtune.output.report.history import History
from mlxtune.output.report.verdict import judge
from tests import tiny
from tests.oracle import error
from tests.runs import of_kind, weights
from tests.training.test_interruptions import PAIRS


@pytest.fixture
def config(config, one_block):
    return config | {"model": one_block}


def verdict(config):
    return judge(History.read(Path(config["adapter_path"])))


@pytest.fixture
def reckless(train, tmp_path):
    """Continues a good adapter at far too high a rate, in a model that can be confidently wrong."""
    model, rows = tiny.save(tmp_path / "sharp", num_hidden_layers=1), [{"text": "abcd " * 8}]
    tensors = weights(model, "model.safetensors")
    tensors["model.norm.weight"] *= 10
    mx.save_safetensors(f"{model}/model.safetensors", tensors)
    same = {"model": model, "train_data": rows, "valid_data": rows, "batch_size": 1}
    train(adapter_path=str(tmp_path / "good"), iters=20, learning_rate=3e-3, **same)
    start = str(tmp_path / "good")
    return partial(train, resume_adapter_file=start, learning_rate=3.0, steps_per_eval=1, **same)


@pytest.mark.parametrize("val_batches", [0, 1])
def test_a_diverging_run_is_named_at_once_and_in_the_report(reckless, config, caplog, val_batches):
    said = {}
    found = reckless(
        [lambda event: said.setdefault(event.iter - 1, caplog.text)],
        val_batches=val_batches,
        iters=6,
    )
    first, *later = (step.loss for step in of_kind(found, "step"))
    assert min(later) > first + 4
    assert min(done for done in said if "diverged" in said[done]) == (1 if val_batches else 4)
    found = verdict(config)
    assert (found.is_healthy, found.headline) == (False, "The run diverged.")
    assert all(finding in caplog.text for finding in found.findings[: 1 + val_batches])


def test_warnings_of_divergence_have_the_key_that_a_sweep_mutes(reckless, caplog):
    reckless(val_batches=1, iters=6)
    keys = [record.key for record in caplog.records if "diverged" in record.getMessage()]
    assert keys == ["diverged"] * 3  # Of validation, of training, and at the end.


def test_a_resumed_run_remembers_where_its_loss_began(reckless, caplog):
    reckless(val_batches=0, iters=2)
    assert "diverged" not in caplog.text
    reckless(val_batches=0, iters=4, resume=True)
    assert "diverged at iteration 4" in caplog.text


@pytest.mark.parametrize(
    ("losses", "headline"),
    [
        ([4.4, 23.6], "The run diverged."),
        ([4.4, math.nan], "The run diverged."),
        ([4.4, 5.5], "The validation loss is higher than at the start."),
        ([4.4, 23.6, 2.0], "Healthy."),
        ([4.4, 2.0, 3.0], "Healthy."),
    ],
)
def test_the_headline_follows_the_validation_loss(tmp_path, losses, headline):
    file = tmp_path / metrics.FILE
    for done, loss in enumerate(losses):
        if done:
            metrics.append(file, events.Step(done, 4.0, 1e-5, 1.0, 99, 50, 1.0, 1, 1, 1, 1))
        metrics.append(file, events.Validation(done, loss, 99, 1.0, 1))
    metrics.append(file, events.End(done))
    found = verdict({"adapter_path": tmp_path})
    assert (found.headline, found.is_healthy) == (headline, headline == "Healthy.")


def changes(losses, tokens=100):
    """The iterations at which something is said."""
    divergence = Divergence()
    return [i for i, loss in enumerate(losses, 1) if divergence.note_step(i, loss, tokens)]


def test_a_spike_is_named_and_then_withdrawn():
    assert changes([2.0] * 50 + [9.0] * 5 + [2.0] * 50) == [53, 75]
    assert changes([4.4] * 5 + [0.5] * 200 + [7.0] * 9) == [208]
    assert changes([2.0] * 50 + [30.0, 30.0] + [2.0] * 50) == []
    assert changes([2.0] * 50 + [9.0] * 4 + [2.0] * 50, tokens=2) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_run_that_learns_is_left_alone(seed):
    level = 1 + 1.5 * np.exp(-np.arange(20_000) / 300)
    assert changes(level * np.random.default_rng(seed).lognormal(0, 0.35, len(level))) == []


def test_early_stopping_counts_only_validations_that_follow_an_update(train):
    settings = {"grad_accumulation_steps": 16, "steps_per_eval": 4, "early_stopping_patience": 3}
    found = train(learning_rate=1e-30, iters=99, batch_size=1, val_batches=1, **settings)
    assert found[-1] == events.End(3 * 16)


@pytest.mark.parametrize("change", ["The validation set", "beta"])
def test_the_best_loss_does_not_outlive_its_measure(train, config, caplog, change):
    if change == "beta":
        before = {"objective": "dpo", "train_data": PAIRS, "valid_data": PAIRS, "beta": 1.0}
        after = before | {"beta": 0.001}
    else:
        easy, hard = [{"text": "aaaa aaaa"}], tiny.texts(1)
        before = {"train_data": easy + hard, "valid_data": easy}
        after = before | {"valid_data": hard}
    folder, same = Path(config["adapter_path"]), {"steps_per_eval": 1, "early_stopping_patience": 2}
    earlier = of_kind(train(iters=3, **before, **same), "validation")
    train(iters=3, resume=True, **before, **same)
    assert "has changed" not in caplog.text
    best = weights(folder / "best")
    scores = of_kind(train(iters=7, resume=True, **after, **same), "validation")
    assert min(score.loss for score in scores) > min(score.loss for score in earlier)
    assert [score.iter for score in scores] == [3, 4, 5, 6, 7]
    assert f"{change} has changed" in caplog.text
    assert error(weights(folder / "best"), weights(folder)) == 0
    assert error(weights(folder / "earlier-1" / "best"), best) == 0
    found = verdict(config)
    assert found.headline == "Healthy."
    assert f"went from {scores[0].loss:.3f} to {scores[-1].loss:.3f}" in " ".join(found.findings)
