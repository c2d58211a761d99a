"""`mlxtune init` and `q_bits`."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import mlxtune
from mlxtune.config import load_config
from mlxtune.config.yaml_file import parse_yaml, yaml_line
from tests import tiny
from tests.commands.conftest import animal_chats
from tests.runs import metrics, weights

WIDE = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture
def init(cli, config, tmp_path):
    def run(records, *flags, model=config["model"]):
        data = records
        if not isinstance(records, str):
            data = tiny.write_jsonl(tmp_path / "a #1.jsonl", records)
        output = tmp_path / "new.yaml"
        output.unlink(missing_ok=True)
        code, _, said = cli("init", "--model", model, "--data", data, "--output", output, *flags)
        assert code == 0, said
        return yaml.safe_load(output.read_text())

    return run


def test_its_config_trains_as_it_is(init, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = init(animal_chats(20), model=tiny.save(tmp_path / "base", template=None))
    wanted = {"unused_columns": ["n"], "valid_fraction": 0.1, "chat_template": "chatml"}
    assert {key: settings[key] for key in wanted} == wanted
    assert "That is 23 iterations" in (tmp_path / "new.yaml").read_text()
    assert cli("lora", "-c", "new.yaml", "--sample-max-tokens", 2)[0] == 0
    first, *_, last = metrics("adapters", "validation")
    assert last["iter"] == 23
    assert last["loss"] < first["loss"]


@pytest.mark.slow
def test_it_goes_by_the_data(init, config):
    texts = init(config["data"])
    assert not texts.keys() & {"train_on", "valid_fraction", "max_seq_length", "q_bits"}
    many = init([*tiny.texts(3999, 4, 6), *tiny.texts(1, 2300, 2300)])
    assert (many["epochs"], many["valid_fraction"], many["max_seq_length"]) == (1, 0.05, 2560)
    assert [init(tiny.texts(rows))["epochs"] for rows in (20, 60, 100, 500)] == [5, 3, 2, 2]
    pairs = init(tiny.pairs(10))
    assert pairs["objective"] == "dpo"
    assert pairs["learning_rate"] < texts["learning_rate"]
    assert load_config(init(tiny.texts(1))).sample_prompts is None


def test_flags_go_into_the_config_and_win(init):
    flags = "--iters", 10, "--mask-prompt", "--rank", 4, "--system-prompt", "a: b\n# c"
    config = load_config(init(animal_chats(20), *flags))
    assert (config.iters, config.epochs, config.trained_turns) == (10, None, "last")
    assert (config.lora_parameters.rank, config.system_prompt) == (4, "a: b\n# c")


def test_it_quantizes_only_a_model_that_needs_it(init, config, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    model = shutil.copytree(config["model"], tmp_path / "large")
    (model / "config.json").write_text(json.dumps(tiny.config(**sizes, head_dim=1024)))
    small = init(config["data"], "--memory-budget", "12GB", model=model)
    large = init(config["data"], "--memory-budget", "200GB", model=model)
    assert (small["q_bits"], large.get("q_bits")) == (4, None)
    assert large["learning_rate"] < init(config["data"])["learning_rate"] / 2


def test_mistakes_are_explained_and_overwrite_nothing(cli, config, tmp_path):
    mine = tmp_path / "mine.yaml"
    mine.write_text("mine")
    bad = tmp_path / "bad.jsonl"
    bad.write_text('{"text": "a"}\n{"txt": "b"}\n')
    model, new = ("--model", config["model"]), ("--output", tmp_path / "new.yaml")
    for arguments, words in [
        ((*model, "--data", config["data"], "--output", mine), "exists already"),
        ((*model, *new), "Pass --model and --data"),
        ((*model, "--data", bad, *new), "bad.jsonl:2"),
    ]:
        code, _, said = cli("init", *arguments)
        assert code == 2, said
        assert words in said
    assert mine.read_text() == "mine"
    assert not new[1].exists()


TEXTS = st.text() | st.sampled_from(["1e3", "null", "a, b", "2026-01-31", "no", "x " * 200])


@given(TEXTS | st.floats(allow_nan=False) | st.dictionaries(TEXTS, st.lists(TEXTS | st.integers())))
def test_a_value_is_written_on_one_line_and_read_back(value):
    line = yaml_line("key", value)
    assert "\n" not in line
    assert parse_yaml(line + " # Why.", "")[0] == yaml.safe_load(line) == {"key": value}


@pytest.mark.parametrize("offload", ["none", "all"])
def test_q_bits_trains_like_a_model_that_mlx_lm_has_converted(config, cli, tmp_path, offload):
    model, converted = tiny.save(tmp_path / "model", **WIDE), str(tmp_path / "converted")
    mlx_lm.convert(model, converted, quantize=True)
    config |= {"offload": offload, "cpu_float32": False}
    theirs = mlxtune.train(config | {"model": converted}, quiet=True)
    expected = weights(theirs.adapter_path)
    ours = mlxtune.train(config | {"model": model, "q_bits": 4}, quiet=True)
    assert all(mx.array_equal(expected[k], v) for k, v in weights(ours.adapter_path).items())
    run, data = ours.adapter_path, Path(config["data"], "valid.jsonl")
    found = json.loads(cli("eval", run, "--data", data, "--json", "--max-tokens", 1)[1])
    assert found["results"][1]["loss"] == pytest.approx(theirs.valid_loss, rel=1e-4)


def test_plan_counts_quantized_weights(cli, config_file, tmp_path):
    file = config_file(model=tiny.save(tmp_path / "model", **WIDE), cpu_float32=False)
    plans = (cli("plan", "-c", file, "--json", *flags)[1] for flags in ([], ["--q-bits", 4]))
    whole, quantized = (json.loads(plan)["parts"]["weights"] for plan in plans)
    assert quantized < whole / 4
