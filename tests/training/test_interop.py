"""mlx-lm loads our adapters, we load its, and PEFT computes what we compute."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm import fuse, generate, load, lora

import mlxtune
from tests import peft_oracle, tiny
from tests.oracle import assert_same_step, padded, plain_loss, ragged
from tests.runs import of_kind

RECORDS = tiny.texts(4, seed=9)


def loss_in_mlx_lm(model, adapter_path=None):
    model, tokenizer = load(model, adapter_path=adapter_path)
    return float(plain_loss(model, *padded(tokenizer, RECORDS)))


def run_script(main, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["mlx_lm", *map(str, arguments)])
    main()


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {"num_layers": 2}),
        ({}, {"rank": 2, "weight_decay": 0.1, "lr_schedule": "linear", "warmup_ratio": 0.1}),
        ({}, {"fine_tune_type": "dora"}),
        ({}, {"fine_tune_type": "full", "num_layers": 1}),
        ({"bits": 4}, {}),
        ({"bits": 4}, {"fine_tune_type": "dora"}),
        ({}, {"lora_parameters": {"rank": 3, "alpha": 6, "keys": ["q_proj", "lm_head"]}}),
        ({"family": "qwen2"}, {"lora_parameters": {"keys": ["model.embed_tokens"]}}),
        (
            {"family": "qwen2"},
            {"fine_tune_type": "dora", "lora_parameters": {"keys": ["model.embed_tokens"]}},
        ),
        ({"family": "qwen3_moe"}, {}),
        ({"family": "gemma3"}, {}),
    ],
)
def test_mlx_lm_computes_the_same_with_our_adapter(train, config, tmp_path, base, settings):
    model = tiny.save(tmp_path / "model", **base)
    events = train(model=model, valid_data=RECORDS, learning_rate=5e-3, **settings)
    first, last = of_kind(events, "validation")
    assert loss_in_mlx_lm(model, config["adapter_path"]) == pytest.approx(last.loss, rel=1e-4)
    assert last.loss < first.loss - 0.01


def test_mlx_lm_generates_with_our_adapter_and_fuses_it(train, config, tmp_path, monkeypatch):
    train(train_data=[{"text": "abcdefg"}], iters=80, learning_rate=1e-3, batch_size=1)
    base, adapter, fused = config["model"], config["adapter_path"], str(tmp_path / "fused")
    assert generate(*load(base, adapter_path=adapter), "abc", max_tokens=20) == "defg"
    arguments = ("--model", base, "--adapter-path", adapter, "--save-path", fused)
    run_script(fuse.main, monkeypatch, *arguments)
    assert loss_in_mlx_lm(fused) == pytest.approx(loss_in_mlx_lm(base, adapter), rel=1e-4)


@pytest.mark.parametrize("kind", ["lora", "dora", "full"])
def test_we_continue_and_test_an_adapter_of_mlx_lm(train, config_file, tmp_path, monkeypatch, kind):
    theirs = tmp_path / "theirs"
    settings = {"fine_tune_type": kind, "num_layers": 2}
    settings["lora_parameters"] = {"rank": 2, "scale": 2.0, "dropout": 0.0}
    settings["rank"] = 16  # mlx-lm ignores this key, and stores it all the same.
    file = config_file(adapter_path=str(theirs), train=True, **settings)
    run_script(lora.main, monkeypatch, "-c", file)
    stored = json.loads((theirs / "adapter_config.json").read_text())
    expected = loss_in_mlx_lm(stored["model"], theirs)

    file = str(theirs / "adapters.safetensors")
    events = train(resume_adapter_file=file, valid_data=RECORDS)
    assert of_kind(events, "validation")[0].loss == pytest.approx(expected, rel=1e-5)

    data = Path(tiny.write_jsonl(tmp_path / "data" / "test.jsonl", RECORDS)).parent
    [tested] = train(test=True, adapter_path=str(theirs), data=str(data))
    assert tested.loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_peft_gives_the_same_loss_and_gradients(model_folder, kind):
    model = tiny.adapted(tiny.model(num_hidden_layers=2), kind)
    batch = ragged([35, 20])
    peer = peft_oracle.Peer(model_folder, model, dora=kind == "dora")
    loss, grads = peer.step(*batch)
    found = mlxtune.value_and_grad(model, tile_tokens=20)(*batch)
    assert_same_step(found, (mx.array(loss), grads))
