"""What a run has said about its model and its plan is not said again by later commands."""

import io
import json
import logging
import shutil

import pytest

from mlxtune.plan.block_sizes import block_sizes_of
from tests import tiny, zoo

NOTES = "cannot run in tiles", "offload has no", "cache_frozen has", "more than this", "wildcard"


@pytest.fixture
def warnings(caplog):
    """Gives those since the last call."""

    def taken():
        found = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
        caplog.clear()
        return "\n".join(found)

    return taken


def test_notes_on_the_model_and_the_settings_come_only_from_training(
    train, cli, config, tmp_path, warnings, monkeypatch
):
    model = tmp_path / "model[1]"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(zoo.config("gemma3n")))
    zoo.model("gemma3n").save_weights(str(model / "model.safetensors"))
    tiny.save_tokenizer(model)
    settings = {"offload": "activations", "cache_frozen": True, "memory_budget": "90000GB"}
    train(model=str(model), iters=1, val_batches=1, **settings)
    said = warnings()
    assert [said.count(note) for note in NOTES] == [1] * len(NOTES)
    run = config["adapter_path"]
    code, _, said = cli("lora", "--test", "--adapter-path", run)
    assert code == 0, said
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    code, _, said = cli("chat", run, "--max-tokens", 1)
    assert code == 0, said
    said = warnings()
    assert not [note for note in NOTES if note in said]


def test_only_training_says_that_the_frozen_cache_is_full(
    train, cli, config, warnings, monkeypatch
):
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setenv("MLXTUNE_CACHE", config["adapter_path"] + "-cache")
    train(num_layers=1, cache_frozen=True, iters=1)
    assert "takes no more" in warnings()
    assert cli("lora", "--test", "--adapter-path", config["adapter_path"])[0] == 0
    assert "takes no more" not in warnings()


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_the_estimate_sees_past_a_router(name, warnings):
    """It gives a pair, of experts and their weights."""
    last = block_sizes_of(tiny.adapted(zoo.model(name)))[-1]
    assert last.hidden == 4 * zoo.SIZES["hidden_size"]
    assert not warnings()
