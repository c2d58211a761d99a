"""`export --format gguf-adapter`, loaded by llama.cpp itself."""

import gguf
import numpy as np
import pytest
from tokenizers import pre_tokenizers

from tests import tiny
from tests.export.logits import assert_tuned, by_llama_cpp, by_mlx_lm
from tests.runs import weights

ARCHITECTURES = {
    "llama": "LLAMA",
    "qwen2": "QWEN2",
    "qwen3": "QWEN3",
    "qwen3_moe": "QWEN3MOE",
    "gemma3_text": "GEMMA3",
    "gemma3": "GEMMA3",
    "qwen3_5": "QWEN35",
}
_GEMMA = tiny.config(
    "gemma3_text", sliding_window_pattern=6, num_hidden_layers=6, query_pre_attn_scalar=8
)
CHANGES = {
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA},
    "qwen3_5": {
        "linear_num_value_heads": 4,
        "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 1.0, "type": "default"},
    },
}
_KEYS = {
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
    "sliding_window": "sliding_window",
    "full_attention_interval": "full_attention_interval",
    "ssm_state_size": "linear_key_head_dim",
    "ssm_group_count": "linear_num_key_heads",
    "ssm_time_step_rank": "linear_num_value_heads",
}


def write_base(path, folder, family):
    """Write a base model as GGUF. The test checks first that its logits are right."""
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[family]]
    settings = tiny.config(family, **CHANGES.get(family, {}))
    settings = settings.get("text_config", settings)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    for key, name in _KEYS.items():
        if name in settings:
            getattr(writer, f"add_{key}")(settings[name])
    if family == "qwen3_5":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(32)
        writer.add_rope_dimension_sections([2, 1, 1, 0])
    pieces = tiny.SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces + [f"<{n}>" for n in range(len(pieces), tiny.VOCABULARY)])
    writer.add_token_merges(["~ ~"])
    names = gguf.get_tensor_name_map(architecture, settings["num_hidden_layers"])
    for name, tensor in weights(folder, "model.safetensors").items():
        name = name.removeprefix("language_model.").replace("switch_mlp", "experts")
        theirs = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        writer.add_tensor(theirs, np.ascontiguousarray(converted(name, np.array(tensor), family)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(name, tensor, family):
    """Rearrange a tiny model's tensor as llama.cpp's converter does."""
    rows = np.arange(len(tensor))
    if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        return tensor[rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4]
    if family.startswith("gemma") and "norm" in name:
        return tensor + 1
    if "linear_attn" not in name or "norm" in name:
        return tensor
    heads = np.array([0, 2, 1, 3])
    values = (8 * heads[:, None] + np.arange(8)).ravel()
    if "out_proj" in name:
        return tensor[:, values]
    order = {4: heads, 32: values, 64: [*range(32), *(32 + values)]}[len(tensor)]
    return -np.exp(tensor[order]) if "A_log" in name else tensor[order].squeeze()


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_llama_cpp_gives_the_same_logits(exported, config, tmp_path, family):
    model = tiny.save(tmp_path / "model", family, **CHANGES.get(family, {}))
    base = tmp_path / "base.gguf"
    write_base(base, model, family)
    tokens, logits = by_llama_cpp(base)
    tolerance = 5e-3 if "gemma" in family else 1e-3  # llama.cpp looks GELU up in float16.
    assert logits == pytest.approx(by_mlx_lm(model, None, tokens)[-1], abs=tolerance)
    code, said, output = exported(
        "gguf-adapter", model=model, lora_parameters={"rank": 4, "scale": 15}
    )
    assert code == 0, said
    logits = by_llama_cpp(base, "--lora", output)[1]
    assert_tuned(logits[None], model, config["adapter_path"], tolerance, tokens)
