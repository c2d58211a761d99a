"""Models are found under any name, and the user is told if mlx-lm could not load an adapter."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten

import mlxtune
from mlxtune.config import Config
from mlxtune.engine.trees import trainable
from mlxtune.model import adapter_files, cpu
from mlxtune.model.attach import attach
from mlxtune.model.loading import warn_of_limits
from mlxtune.model.weights import load_model
from tests import tiny
from tests.runs import of_kind

TOKENS = [[5, 6, 7]]
LAYERS = {
    "linear": ("llama", "self_attn.q_proj"),
    "head": ("llama", "lm_head"),
    "embedding": ("llama", "model.embed_tokens"),
    "tied embedding": ("qwen2", "model.embed_tokens"),
    "experts": ("qwen3_moe", "mlp.switch_mlp.up_proj"),
}
QUANTIZATIONS = [None, *({"bits": bits} for bits in (2, 3, 4, 5, 6, 8))]
QUANTIZATIONS += [{"bits": 4, "mode": "mxfp4"}, {"bits": 8, "mode": "mxfp8"}]


def save_model(folder, family, quantization):
    model, settings = tiny.model(family), tiny.config(family)
    if quantization:
        settings["quantization"] = {"group_size": 32} | quantization
        nn.quantize(model, **settings["quantization"])
    (folder / "config.json").write_text(json.dumps(settings))
    mx.save_safetensors(str(folder / "model"), dict(tree_flatten(model.parameters())))


def runs_in_mlx_lm(folder):
    try:
        model = mlx_lm.utils.load_adapters(mlx_lm.utils.load_model(folder)[0], str(folder))
        mx.eval(model(mx.array(TOKENS)))
    except (ValueError, RuntimeError):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("quantization", QUANTIZATIONS, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_warning_comes_exactly_when_mlx_lm_fails(tmp_path, caplog, layer, quantization):
    family, key = LAYERS[layer]
    save_model(tmp_path, family, quantization)
    for kind in ["lora"] if layer == "experts" else ["lora", "dora"]:
        shape = Config(fine_tune_type=kind, lora_parameters={"keys": [key]})
        for prepare in (lambda model: model, cpu.fast_on_cpu, cpu.float32_but_packed):
            caplog.clear()
            model = prepare(load_model(tmp_path))
            attach(model, kind, shape.num_layers, shape.lora_parameters)
            warn_of_limits(model, shape)
            settings = adapter_files.settings_text(shape, model)
            (tmp_path / "adapter_config.json").write_text(settings)
            adapter_files.save_weights(trainable(model), tmp_path / adapter_files.WEIGHTS_FILE)
            assert ("mlx-lm cannot load" in caplog.text) != runs_in_mlx_lm(tmp_path), kind


def test_a_merged_export_is_the_remedy_that_the_warning_names(train, cli, config, tmp_path, caplog):
    settings = {"fine_tune_type": "dora", "lora_parameters": {"keys": ["model.embed_tokens"]}}
    train(model=tiny.save(tmp_path / "model", bits=4), iters=1, **settings)
    assert "(here model.embed_tokens)" in caplog.text
    cli("export", config["adapter_path"], "--format", "merged", "--output", tmp_path / "merged")
    assert mx.isfinite(mlx_lm.load(str(tmp_path / "merged"))[0](mx.array(TOKENS))).all()


@pytest.mark.parametrize("cpu_float32", [True, False])
def test_full_tuning_of_a_quantized_model_is_refused(train, config, tmp_path, cpu_float32):
    model = tiny.save(tmp_path / "model", bits=4)
    with pytest.raises(mlxtune.InputError, match="cannot train quantized weights"):
        train(model=model, fine_tune_type="full", cpu_float32=cpu_float32)
    assert not Path(config["adapter_path"]).exists()


@pytest.mark.parametrize(("name", "offload"), [("a[1]", "none"), ("a[1]", "all"), ("a*", "none")])
def test_a_name_is_not_a_pattern(train, cli, tmp_path, caplog, name, offload):
    tiny.save(tmp_path / "a1" / "model", num_hidden_layers=4)  # What the pattern would match.
    model, run = tiny.save(tmp_path / name / "model", num_hidden_layers=2), tmp_path / name / "run"
    data = tiny.write_jsonl(tmp_path / name / "data" / "train.jsonl", tiny.texts(4))
    settings = {"data": str(Path(data).parent), "iters": 1}
    [expected] = of_kind(train(**settings), "step")
    events = train(model=model, adapter_path=str(run), offload=offload, **settings)
    assert of_kind(events, "step")[0].loss == pytest.approx(expected.loss)
    assert "for a wildcard" in caplog.text
    assert cli("export", run, "--format", "merged", "--output", tmp_path / name / "merged")[0] == 0
