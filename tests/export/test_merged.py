"""`export --format merged`, loaded by mlx-lm and transformers."""

import json
import re
from pathlib import Path

import huggingface_hub
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import transformers

import mlxtune
from mlxtune.exporting import merged
from mlxtune.model.lora import dense_weight
from tests import tiny
from tests.export.logits import assert_tuned, by_mlx_lm, by_transformers, saved_by_transformers
from tests.oracle import peak
from tests.runs import contents, weights

WIDE = {"hidden_size": 64, "intermediate_size": 128}


def layers_of(folder):
    model, _ = mlx_lm.load(str(folder))
    return dict(model.named_modules())


def updates_of(run):
    """What the adapter adds to each layer's weight, at the default scale."""
    adapter = weights(run)
    paths = {name.rpartition(".")[0] for name in adapter}
    return {path: 20 * (adapter[f"{path}.lora_a"] @ adapter[f"{path}.lora_b"]).T for path in paths}


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"fine_tune_type": "full", "num_layers": 2}),
        (
            "qwen2",
            {},
            {
                "fine_tune_type": "dora",
                "lora_parameters": {"keys": ["model.embed_tokens", "q_proj"]},
            },
        ),
        ("gpt2", {"tie_word_embeddings": True, "max_position_embeddings": 128}, {}),
        ("qwen3_moe", {}, {}),
        ("gemma3_text", {"tie_word_embeddings": True}, {"offload": "all"}),
    ],
    ids=str,
)
def test_both_libraries_load_it(exported, config, tmp_path, family, changes, settings):
    model = saved_by_transformers(tmp_path / "model", family, **changes)
    code, said, output = exported("merged", model=model, **settings)
    assert code == 0, said
    assert "100.0% of the update survives" in said
    assert_tuned(by_mlx_lm(output), model, config["adapter_path"])
    assert_tuned(by_transformers(output), model, config["adapter_path"])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_quantized_base_is_dequantized(exported, config, tmp_path, family):
    model = tiny.save(tmp_path / "model", family, bits=4)
    output = exported("merged", model=model)[2]
    assert "quantization" not in json.loads((output / "config.json").read_text())
    assert_tuned(by_mlx_lm(output), model, config["adapter_path"])
    assert_tuned(by_transformers(output), model, config["adapter_path"])


@pytest.mark.parametrize(
    ("base", "flags", "rate", "forgets"),
    [
        ({"bits": 4}, ["--quantize"], 1e-4, False),
        ({"bits": 4}, ["--q-bits", 8], 3e-3, False),
        ({}, ["--quantize"], 1e-2, False),
        ({"dtype": mx.bfloat16}, [], 1e-6, True),
        ({"dtype": mx.bfloat16}, ["--dtype", "float32"], 1e-6, False),
    ],
    ids=str,
)
def test_what_survives_of_the_update_is_measured(
    exported, config, tmp_path, base, flags, rate, forgets
):
    model = tiny.save(tmp_path / "model", **base, **WIDE)
    code, said, output = exported("merged", *flags, model=model, learning_rate=rate, num_layers=1)
    assert code == 0, said
    before, after = layers_of(model), layers_of(output)
    along = meant = 0
    for path, update in updates_of(config["adapter_path"]).items():
        change = dense_weight(after[path]).astype(mx.float32) - dense_weight(before[path])
        along += (change * update).sum()
        meant += mx.square(update).sum()
    told = float(re.search(r"([-\d.]+)% of the update survives", said)[1])
    assert told == pytest.approx(100 * float(along / meant), abs=0.1)
    assert ("forget its tuning" in said) == forgets
    assert ("scales" in after["lm_head"]) == any(str(f).startswith("--q") for f in flags)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_small_update_moves_a_few_codes_by_one_step(exported, cli, config, tmp_path, bits):
    model = tiny.save(tmp_path / "model", bits=bits, dtype=mx.bfloat16, **WIDE)
    output = exported("merged", "--quantize", model=model, learning_rate=4e-4 / 2**bits)[2]
    before, after = layers_of(model), layers_of(output)
    along = meant = 0
    for path, update in updates_of(config["adapter_path"]).items():
        old, new = before[path], after[path]
        assert mx.array_equal(old.scales, new.scales)
        grid = old.scales.astype(mx.float32), old.biases.astype(mx.float32), 32, bits
        change = mx.dequantize(new.weight, *grid) - mx.dequantize(old.weight, *grid)
        assert (mx.abs(change / mx.repeat(grid[0], 32, 1)) < 1.01).all()
        assert (change != 0).mean() < 0.2
        along += (change * update).sum()
        meant += mx.square(update).sum()
    assert 0.7 < along / meant < 1.2
    again = tmp_path / "again" / "merged"
    cli("export", config["adapter_path"], "--format", "merged", "--quantize", "--output", again)
    assert [*contents(again).values()] == [*contents(output).values()]


def test_codes_at_the_ends_of_the_grid_do_not_shrink_the_update(exported, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = tiny.save(tmp_path / "model", bits=4, **sizes)
    said = exported("merged", "--quantize", model=model, learning_rate=3e-5, num_layers=1)[1]
    assert 98.5 < float(re.search(r"([\d.]+)% of the update survives", said)[1]) < 101.5


def test_an_update_of_nearly_nothing_leaves_the_codes_as_they_are(exported, tmp_path):
    model = tiny.save(tmp_path / "model", bits=4, **WIDE)
    output = exported("merged", "--quantize", model=model, learning_rate=1e-12)[2]
    before, after = (weights(folder, "model.safetensors") for folder in (model, output))
    assert all(mx.array_equal(after[name], array) for name, array in before.items())


def test_the_held_out_loss_is_given_before_and_after(exported, config, tmp_path):
    model = tiny.save(tmp_path / "model", bits=4, **WIDE)
    _, said, output = exported("merged", "--q-bits", 2, model=model, val_batches=1)
    test = config | {"test": True, "model": model}
    runs = {"adapter_path": ""}, {}, {"adapter_path": "", "model": str(output)}
    base, tuned, merged = (mlxtune.train(test | run, quiet=True).test_loss for run in runs)
    told = f"{base:.3f} for the base model, {tuned:.3f} with the adapter, and {merged:.3f} after"
    assert told in said
    assert f"keeps {(base - merged) / (base - tuned):.0%}" in said
    card = huggingface_hub.ModelCard.load(output / "README.md")
    assert (told in card.text, card.data.library_name) == (True, "mlx")
    assert str(tmp_path) not in card.content


def test_it_carries_the_template_of_training(exported, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    output = exported("merged", chat_template=str(tmp_path / "t.jinja"))[2]
    chat = [{"role": "user", "content": "é"}]
    for tokenizer in (
        mlx_lm.load(str(output))[1],
        transformers.AutoTokenizer.from_pretrained(output),
    ):
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>[é]"


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
def test_only_a_shard_is_in_memory(train, cli, config, tmp_path, monkeypatch, bits):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 40}
    model = tiny.save(tmp_path / "model", bits=bits, **sizes)
    train(
        train_data=tiny.texts(4),
        model=model,
        iters=1,
        num_layers=-1,
        learning_rate=3e-3,
        val_batches=0,
    )
    output = tmp_path / "merged"
    monkeypatch.setattr(merged, "_LARGEST_SHARD_BYTES", 10**6)
    used = peak(
        lambda: cli("export", config["adapter_path"], "--format", "merged", "--output", output)[0]
    )
    shards = list(output.glob("model-*-of-*.safetensors"))
    assert used < sum(file.stat().st_size for file in shards) / 4
    assert_tuned(by_transformers(output), model, config["adapter_path"])


def test_mistakes_are_explained_and_lose_nothing(exported, cli, config, tmp_path):
    model, run = tiny.save(tmp_path / "model"), config["adapter_path"]
    output = exported("merged", model=model)[2]
    before = contents(output)
    new = "--output", tmp_path / "new"
    moved = Path(model).rename(tmp_path / "moved")
    other = tiny.save(tmp_path / "other", **WIDE)
    for arguments, words in [
        ((run, "--output", output, "--model", moved), "exists already"),
        ((run, *new), "--model names another place"),
        ((tmp_path, *new), "has no adapter_config.json"),
        ((run, *new, "--model", other), "has shape"),
        ((run, *new, "--model", moved, "--q-group-size", 128), "Lower --q-group-size"),
    ]:
        code, _, said = cli("export", "--format", "merged", *arguments)
        assert code == 2, said
        assert words in said
    assert contents(output) == before
    assert not (tmp_path / "new").exists()
    assert cli("export", run, "--format", "merged", *new, "--model", moved)[0] == 0
    assert np.array_equal(by_mlx_lm(tmp_path / "new"), by_mlx_lm(output))
