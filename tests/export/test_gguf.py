"""`export --format gguf`, loaded by llama.cpp itself."""

import subprocess

import gguf
import numpy as np
import pytest
from tokenizers import pre_tokenizers

from tests import tiny
from tests.export.logits import assert_tuned, by_mlx_lm
from tests.programs import program
from tests.runs import weights

ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE"}


def write_base(path, folder, family):
    """The test first checks that llama.cpp computes the base model's logits from this."""
    architecture, settings = gguf.MODEL_ARCH[ARCHITECTURES[family]], tiny.config(family)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    for key, name in {
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }.items():
        if name in settings:
            getattr(writer, f"add_{key}")(settings[name])
    pieces = tiny.SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces + [f"<{n}>" for n in range(len(pieces), tiny.VOCABULARY)])
    writer.add_token_merges(["~ ~"])
    names = gguf.get_tensor_name_map(architecture, settings["num_hidden_layers"])
    for name, tensor in weights(folder, "model.safetensors").items():
        tensor = np.array(tensor)
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = np.arange(len(tensor))
            tensor = tensor[rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4]
        writer.add_tensor(
            names.get_name(name.replace("switch_mlp", "experts"), (".weight", ".bias")), tensor
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def by_llama_cpp(base, *flags):
    """The tokens of a prompt, and the logits that follow it."""
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-ngl", "0"
    saving = "--save-logits", "--logits-output-dir", base.parent
    command = [
        program("llama-debug"),
        "-m",
        base,
        "-p",
        "abc defg bad cafe",
        *exact,
        *saving,
        *flags,
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    stem = base.parent / f"llamacpp-{base.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(
        f"{stem}.bin", np.float32
    )


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_llama_cpp_gives_the_same_logits(exported, config, tmp_path, family):
    model, base = tiny.save(tmp_path / "model", family), tmp_path / "base.gguf"
    write_base(base, model, family)
    tokens, logits = by_llama_cpp(base)
    assert logits == pytest.approx(by_mlx_lm(model, None, tokens)[-1], abs=1e-3)
    code, said, output = exported("gguf", model=model, lora_parameters={"rank": 4, "scale": 15})
    assert code == 0, said
    logits = by_llama_cpp(base, "--lora", output)[1]
    assert_tuned(logits[None], model, config["adapter_path"], tokens=tokens)
