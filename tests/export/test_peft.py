"""`export --format peft`, loaded by PEFT."""

import pytest

from tests import tiny
from tests.export.logits import assert_tuned, by_transformers, saved_by_transformers

OUTER = {"lora_parameters": {"keys": ["model.embed_tokens", "mlp.up_proj"]}}


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {"num_layers": 2, "lora_parameters": {"rank": 3, "scale": 7.5}}),
        ("llama", {}, {"fine_tune_type": "dora"}),
        ("llama", {}, {"lora_parameters": {"keys": ["lm_head", "model.embed_tokens"]}}),
        ("qwen2", {}, OUTER),
        ("gpt2", {"tie_word_embeddings": True, "max_position_embeddings": 128}, {}),
        ("qwen3_moe", {}, {"lora_parameters": {"keys": ["self_attn.q_proj"]}}),
    ],
    ids=str,
)
def test_peft_gives_the_same_logits(exported, config, tmp_path, family, changes, settings):
    model = saved_by_transformers(tmp_path / "model", family, **changes)
    code, said, output = exported("peft", model=model, **settings)
    assert code == 0, said
    assert_tuned(by_transformers(model, output), model, config["adapter_path"])


@pytest.mark.parametrize(
    ("kind", "family", "settings", "words"),
    [
        ("peft", "qwen3_moe", {}, "experts"),
        ("peft", "gemma3", {}, "another way"),
        ("peft", "llama", {"fine_tune_type": "full"}, "full fine-tune"),
        ("gguf-adapter", "phi3", {}, "this model is phi3"),
        ("gguf-adapter", "llama", {"fine_tune_type": "dora"}, "only LoRA"),
        ("gguf-adapter", "llama", OUTER, "embed_tokens"),
    ],
    ids=str,
)
def test_what_has_no_form_is_refused_before_anything_is_written(
    exported, tmp_path, kind, family, settings, words
):
    code, said, output = exported(kind, model=tiny.save(tmp_path / "model", family), **settings)
    assert code == 2
    assert words in said
    assert "--format merged" in said
    assert not output.parent.exists()


def test_a_numbered_save_is_exported_as_it_was(exported, train, cli, config, tmp_path):
    settings = {"iters": 2, "save_every": 2, "learning_rate": 3e-3, "val_batches": 0}
    then = exported("peft", **settings)[2] / "adapter_model.safetensors"
    train(train_data=tiny.texts(4), resume=True, **settings | {"iters": 3})
    for name, is_same in {"0000002_adapters": True, "adapters": False}.items():
        save = f"{config['adapter_path']}/{name}.safetensors"
        assert cli("export", save, "--format", "peft", "--output", tmp_path / name)[0] == 0
        assert ((tmp_path / name / then.name).read_bytes() == then.read_bytes()) == is_same
