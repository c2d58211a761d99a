"""A run remembers its settings, an adapter brings its shape, and a test says what it scores."""

import json
import shutil
from pathlib import Path

import pytest

import mlxtune
from mlxtune.config import load_config
from tests import tiny
from tests.oracle import error
from tests.runs import metrics, of_kind, weights
from tests.training.test_resume import TOLERANCE, PowerCutError, fail_at

UNUSUAL = {
    "epochs": 0.5,
    "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.2, "keys": ["q_proj"]},
    "lr_schedule": "cosine",
    "warmup_ratio": 0.3,
    "weight_decay": 0.5,
    "max_grad_norm": 0.01,
    "neftune_alpha": 5,
    "train_on": "assistant",
    "overwrite": True,
}


@pytest.fixture
def config(config, one_block):
    return config | {"model": one_block}


def stored(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def score(place, **settings):
    return mlxtune.train(
        {"adapter_path": str(place), "test": True} | settings, quiet=True
    ).test_loss


def test_the_folder_alone_resumes_a_run_exactly(train, cli, tmp_path):
    train(adapter_path=str(tmp_path / "calm"), **UNUSUAL)
    with pytest.raises(PowerCutError):
        train([fail_at(3)], **UNUSUAL)
    code, _, said = cli("lora", "--adapter-path", tmp_path / "run", "--resume")
    assert (code, "differ" in said or "ignored" in said) == (0, False), said
    assert len(metrics(tmp_path / "run", "step")) == 6
    assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) <= TOLERANCE


def test_only_what_differs_is_named(train, cli, config_file, config):
    train(**UNUSUAL)
    file = config_file(**UNUSUAL | {"overwrite": False})
    flags = ("--iters", 7, "--neftune-alpha", 1, "--max-grad-norm", "null")
    said = cli("lora", "-c", file, "--resume", *flags)[2]
    assert (
        "stored run: iters was 6 and is now 7; epochs was 0.5 and is now null; max_grad_norm was"
        " 0.01 and is now null; neftune_alpha was 5.0 and is now 1.0.\n"
    ) in said
    assert metrics(config["adapter_path"], "step")[-1]["iter"] == 7


@pytest.mark.parametrize("moved", ["nothing", "project", "run"])
def test_from_another_working_directory(config, tmp_path, monkeypatch, moved):
    project = tmp_path / "project"
    for name in ("model", "data"):
        shutil.copytree(config[name], project / name)
    (project / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    monkeypatch.chdir(project)
    places = {
        "model": "model",
        "data": "data",
        "adapter_path": "runs/a",
        "chat_template": "t.jinja",
    }
    expected = mlxtune.train(config | places | {"train": True, "test": True}, quiet=True).test_loss
    monkeypatch.chdir(tmp_path)
    (project / "t.jinja").unlink()
    run = (project.rename("elsewhere") if moved == "project" else project) / "runs/a"
    run = run.rename("alone") if moved == "run" else run
    assert score(run) == pytest.approx(expected, rel=1e-5)
    result = mlxtune.train({"adapter_path": run, "resume": True, "iters": 5}, quiet=True)
    assert (result.iters, result.test_loss) == (5, None)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_every_save_of_a_run_can_be_tested(train, config, tmp_path, objective):
    texts = [row["text"] for row in tiny.texts(12)]
    rows = [{"prompt": a, "chosen": "yes", "rejected": a} for a in texts]
    rows = rows if objective == "dpo" else tiny.texts(12)
    for name, part in {"train": rows[:8], "valid": rows[8:], "test": rows[8:]}.items():
        tiny.write_jsonl(tmp_path / "data" / f"{name}.jsonl", part)
    train(adapter_path=str(tmp_path / "start"))  # So that DPO's reference is not the base.
    events = train(
        data=str(tmp_path / "data"),
        resume_adapter_file=str(tmp_path / "start"),
        objective=objective,
        beta=0.5,
        save_every=2,
        steps_per_eval=2,
    )
    losses = {event.iter: event.loss for event in of_kind(events, "validation")}
    run = Path(config["adapter_path"])
    assert score(run / "0000002_adapters.safetensors") == pytest.approx(losses[2], rel=1e-4)
    assert score(run / "best") == pytest.approx(min(losses.values()), rel=1e-4)
    assert losses[2] != pytest.approx(min(losses.values()), rel=1e-3)


@pytest.mark.parametrize(("name", "streaming"), [("rows", False), ("rows", True), ("train", False)])
def test_a_test_scores_the_rows_that_were_held_out(
    train, config, tmp_path, caplog, name, streaming
):
    file = str(tiny.write_jsonl(tmp_path / "data" / f"{name}.jsonl", tiny.texts(20)))
    settings = {"data": file, "valid_fraction": 0.2, "seed": 3, "streaming": streaming}
    events = train(train=True, test=True, **settings)
    first, last = (event.loss for event in of_kind(events, "validation"))
    assert events[-1].loss == pytest.approx(last, rel=1e-5)
    caplog.clear()
    assert score(config["adapter_path"], seed=4) == pytest.approx(last, rel=1e-5)
    assert "the 4 rows that valid_fraction: 0.2 holds out" in caplog.text
    assert "also training rows" not in caplog.text
    assert train(test=True, adapter_path="", **settings)[0].loss == pytest.approx(first, rel=1e-5)


def test_training_rows_in_a_test_are_named(train, config, tmp_path, caplog):
    rows = tiny.texts(8)
    file = str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    train(data=file)
    score(config["adapter_path"])
    assert "8 of the 8 test rows are also training rows" in caplog.text
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [*tiny.texts(2, seed=7), rows[4]])
    score(config["adapter_path"], data=other)
    assert f"1 of the 3 test rows are also training rows ({other}:3)" in caplog.text


def test_an_adapter_is_tested_in_its_own_shape(train, config, caplog):
    expected = train(train=True, test=True, lora_parameters={"scale": 2})[-1].loss
    assert score(config["adapter_path"], lora_parameters={"scale": 9}) == pytest.approx(expected)
    assert "although lora_parameters.scale was 2.0 and is now 9.0" in caplog.text


def test_a_continued_adapter_brings_its_model_and_shape(train, config, model_folder, tmp_path):
    shape = {"fine_tune_type": "dora", "num_layers": 2}
    shape["lora_parameters"] = {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": ["mlp.up_proj"]}
    last = of_kind(train(model=model_folder, **shape), "validation")[-1]
    settings = {"data": config["data"], "iters": 1, "adapter_path": tmp_path / "next"}
    settings["resume_adapter_file"] = f"{config['adapter_path']}/adapters.safetensors"
    mlxtune.train(settings, quiet=True)
    assert metrics(tmp_path / "next", "validation")[0]["loss"] == pytest.approx(last.loss, rel=1e-5)
    assert stored(tmp_path / "next").items() >= shape.items()
    assert load_config(settings | {"lora_alpha": 4}).lora_parameters.scale == 2
    for change, message in [
        ({"lora_parameters": {"scale": 20}}, "scale was 2.0 and is now 20.0"),
        ({"rank": 8}, "rank was 2 and is now 8"),
        ({"fine_tune_type": "lora"}, "fine_tune_type was dora and is now lora"),
        ({"num_layers": 1}, "which this run does not train"),
    ]:
        with pytest.raises(mlxtune.InputError, match=message):
            mlxtune.train(settings | change, quiet=True)


def test_weights_without_their_settings_need_their_scale(train, config, tmp_path):
    last = of_kind(train(), "validation")[-1]
    alone = shutil.copy(f"{config['adapter_path']}/adapters.safetensors", tmp_path)
    with pytest.raises(mlxtune.InputError, match="scale is not known"):
        train(resume_adapter_file=alone)
    events = train(resume_adapter_file=alone, lora_parameters={"scale": 20})
    assert of_kind(events, "validation")[0].loss == pytest.approx(last.loss, rel=1e-5)


@pytest.mark.parametrize("action", ["resume", "test"])
def test_the_default_data_never_stands_in_for_rows_from_python(config, action):
    del config["data"]
    mlxtune.train(config, train_data=tiny.texts(4), quiet=True)
    with pytest.raises(mlxtune.InputError, match="does not name its data"):
        mlxtune.train({"adapter_path": config["adapter_path"], action: True}, quiet=True)


def test_a_mistyped_folder_does_not_start_a_run_of_the_default_model(cli, tmp_path):
    code, _, said = cli("lora", "--adapter-path", tmp_path / "nun", "--resume")
    assert (code, "There is no run to resume" in said) == (2, True)


def test_a_stored_run_cannot_permit_a_models_code(train, config, caplog):
    train(trust_remote_code=True)
    mlxtune.train({"adapter_path": config["adapter_path"], "resume": True}, quiet=True)
    assert stored(config["adapter_path"])["trust_remote_code"] is False
    assert "Pass trust_remote_code=True" in caplog.text
