"""What released versions stored still opens. Add a folder to tests/stored for each new format.

Never write these files again: they stand for users' own.
"""

import shutil

import pytest

import mlxtune
from mlxtune.config import load_config
from tests.runs import metrics


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """A run of format 1 that was interrupted in the middle of its second update."""
    shutil.copytree("tests/stored/v1", tmp_path / "v1")
    monkeypatch.chdir(tmp_path / "v1")
    return load_config("run.yaml").model_dump(exclude_unset=True)


def test_a_checkpoint_resumes_to_the_loss_of_the_uninterrupted_run(settings):
    result = mlxtune.train(settings | {"resume": True}, quiet=True)
    assert result.valid_loss == pytest.approx(6.077397, rel=1e-4)
    assert [step["iter"] for step in metrics("run", "step")] == list(range(1, 9))


def test_an_adapter_is_tested_and_trained_further(settings):
    tested = mlxtune.train(settings | {"test": True, "data": "data/valid.jsonl"}, quiet=True)
    further = {"resume_adapter_file": "run/adapters.safetensors", "adapter_path": "next"}
    mlxtune.train(settings | further, quiet=True)
    assert metrics("next", "validation")[0]["loss"] == pytest.approx(tested.test_loss)
    assert tested.test_loss != pytest.approx(metrics("run", "validation")[0]["loss"])
