"""A run knows its base model: it keeps to a commit of the Hub, and refuses changed files."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import constants

import mlxtune
from tests import tiny
from tests.runs import weights

FIRST, SECOND = "a" * 40, "b" * 40


def change_weights(model):
    changed = {name: 2 * value for name, value in weights(model, "model.safetensors").items()}
    mx.save_safetensors(str(Path(model, "model.safetensors")), changed)


def change_vocabulary(model):
    file = Path(model, "tokenizer.json")
    stored = json.loads(file.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["b"], vocabulary["z"] = vocabulary["z"], vocabulary["b"]
    file.write_text(json.dumps(stored))


@pytest.mark.parametrize("change", [change_weights, change_vocabulary])
def test_a_changed_base_is_refused_unless_it_is_named(
    train, config_file, config, one_block, cli, tmp_path, change
):
    model, run = shutil.copytree(one_block, tmp_path / "model"), config["adapter_path"]
    train(model=str(model), iters=1)
    change(model)
    file, short = config_file(model=str(model), iters=1), ("--max-tokens", 1)
    for command in [
        ("eval", run, *short),
        ("chat", f"{run}/best", "--prompt", "Hi", *short),
        ("export", run, "--format", "merged", "--output", tmp_path / "merged"),
        ("lora", "-c", file, "--test"),
        ("lora", "-c", file, "--resume-adapter-file", run, "--adapter-path", tmp_path / "next"),
    ]:
        code, _, said = cli(*command)
        assert code == 2, said
        assert "has changed" in said
        assert f"--model {model}" in said
        assert cli(*command, "--model", model)[0] == 0
    assert cli("chat", tmp_path / "next", "--prompt", "Hi", *short)[0] == 0


def test_a_stored_run_of_format_1_knows_its_base_by_its_checkpoint(stored_copy, cli):
    stored_copy("chats3")
    change_weights("model")
    code, _, said = cli("chat", "run", "--prompt", "Hi")
    assert code == 2
    assert "has changed" in said


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Put a commit of owner/tiny into the Hub's cache, as a download of it would."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)

    def commit(name):
        (repository / "refs" / "main").write_text(name)
        return tiny.save(repository / "snapshots" / name, num_hidden_layers=1)

    return commit


@pytest.mark.parametrize("has_new_weights", [True, False])
def test_a_run_keeps_to_its_commit(train, config, publish, has_new_weights):
    def score(**settings):
        settings |= {"adapter_path": config["adapter_path"], "test": True}
        return mlxtune.train(settings, quiet=True).test_loss

    publish(FIRST)
    train(model="owner/tiny")
    before, newer = score(), publish(SECOND)
    if has_new_weights:
        change_weights(newer)
    else:  # Only the small files of a commit have been fetched.
        Path(newer, "model.safetensors").unlink()
    assert score() == score(model="owner/tiny", allow_changed_base=True) == before
    assert train(model="owner/tiny", resume=True, iters=5)[-1].iter == 5
    if has_new_weights:
        assert score(revision="main") != score()
