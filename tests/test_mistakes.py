"""Bad input ends with a short message and exit code 2, before weights load where it can."""

import shutil
from pathlib import Path

import mlx.core as mx
import pytest

from tests import tiny


@pytest.fixture
def weightless(model_folder, tmp_path):
    """Loading this model's weights would be a different error."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return str(shutil.copytree(model_folder, tmp_path / "weightless", ignore=ignore))


@pytest.fixture
def refusal(cli, config_file, config):
    def run(**changes):
        code, _, message = cli("lora", "-c", config_file(**changes))
        assert code == 2
        assert not Path(config["adapter_path"]).exists()
        return message[message.index("error: ") :]

    return run


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "./nowhere"}, "there is no folder ./nowhere"),
        ({"model": "tests"}, "has no config.json"),
        ({"data": "./testz"}, "Did you mean tests"),
        ({"data": "scripts"}, "train.jsonl"),
        ({"resume_adapter_file": "gone.safetensors"}, "no adapter file gone.safetensors"),
        ({"resume_adapter_file": "LICENSE"}, "not a whole safetensors file"),
        ({"adapter_path": "LICENSE/run"}, "not a folder"),
        ({"optimizer_config": {"adam": {"beta": [0.9, 0.9]}}}, "Did you mean betas"),
        ({"optimizer_config": {"adam": {"betas": 0.9}}}, "adam rejects"),
        ({"lr_schedule": {"name": "cosine_decay", "arguments": [1]}}, "decay_steps"),
        ({"chat_template": "gone.jinja"}, "gone.jinja"),
        ({"report_to": "swanlb"}, "swanlb is not a tracker. Write swanlab"),
        ({"test": True}, "adapter_config.json"),
        ({}, "has no model*.safetensors"),
    ],
)
def test_before_weights_load(refusal, weightless, changes, message):
    assert message in refusal(**{"model": weightless} | changes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('{"txt": "a"}', "the row has the fields txt"),
        ('{"text": null}', "text should be"),
        ('"a"', "should be an object"),
        ('{"messages": []}', "at least one message"),
        ('{"messages": [{"content": "a"}]}', "message 1"),
        ('{"text": "\\ud83d"}', "surrogate"),
    ],
)
def test_a_broken_row_is_named(refusal, weightless, tmp_path, line, message):
    (tmp_path / "train.jsonl").write_text('{"text": "fine"}\n\n' + line + "\n")
    said = refusal(model=weightless, data=str(tmp_path))
    assert "train.jsonl:3: " in said
    assert message in said


def test_a_key_that_names_no_layer_lists_the_real_ones(refusal):
    said = refusal(lora_parameters={"keys": ["self_attn.qproj"]})
    assert "Did you mean self_attn.q_proj" in said
    assert "mlp.down_proj" in said


def test_an_adapter_of_another_shape(refusal, train, tmp_path):
    train(adapter_path=str(tmp_path / "first"), lora_parameters={"rank": 2})
    file = str(tmp_path / "first/adapters.safetensors")
    assert "rank was 2 and is now 4" in refusal(resume_adapter_file=file, rank=4)
    (tmp_path / "first/adapter_config.json").unlink()
    assert "the model and rank that it was trained with" in refusal(resume_adapter_file=file)


def test_an_adapter_with_half_of_a_layer(refusal, tmp_path):
    half = {"model.layers.0.self_attn.q_proj.lora_b": mx.ones((8, 32))}
    file = str(tmp_path / "half.safetensors")
    mx.save_safetensors(file, half)
    assert "lacks model.layers.0.self_attn.q_proj.lora_a" in refusal(resume_adapter_file=file)


def test_full_fine_tuning_of_quantized_weights(refusal, tmp_path):
    model = tiny.save(tmp_path / "4bit", bits=4)
    assert "quantized" in refusal(model=model, fine_tune_type="full", cpu_float32=False)


def test_weights_that_were_cut_short(refusal, model_folder, weightless):
    whole = (Path(model_folder) / "model.safetensors").read_bytes()
    (Path(weightless) / "model.safetensors").write_bytes(whole[: len(whole) // 2])
    assert "complete" in refusal(model=weightless)


def test_users_text_cannot_drive_the_terminal(refusal):
    said = refusal(data="./\x1b[2J[bold]")
    assert "\x1b" not in said
    assert "\\x1b[2J[bold]" in said


def test_a_config_without_its_flag(cli, config_file, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("lora", config_file())
    assert "Put -c before a config." in capsys.readouterr().err
