"""Models at their real size, in 4 bits and bfloat16, for dry runs. Their weights take no disk."""

import json
import struct

from mlx.utils import tree_flatten

from mlxtune.model.weights import hollow_model
from tests import tiny


def text_config(family, hidden, inner, blocks, heads, vocabulary, tied=False, **more):  # noqa: PLR0913
    """`heads` are the numbers of query heads and key heads, and their width."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": blocks}
    sizes |= zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    sizes |= {"vocab_size": vocabulary, "tie_word_embeddings": tied, "eos_token_id": tiny.EOS}
    common = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 131072}
    common |= {"model_type": family, "quantization": {"group_size": 64, "bits": 4}}
    return common | sizes | more


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_SINKS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_SINKS |= {"layer_types": ["sliding_attention", "full_attention"] * 12}
_WINDOWS = {"sliding_window": 1024, "sliding_window_pattern": 6}
_SCANS = {"full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_SCANS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}

CONFIGS = {
    "Llama 3.2 1B": text_config("llama", 2048, 8192, 16, (32, 8, 64), 128256, True),
    "Llama 3 8B": text_config("llama", 4096, 14336, 32, (32, 8, 128), 128256),
    "Llama 3 70B": text_config("llama", 8192, 28672, 80, (64, 8, 128), 128256),
    "Qwen3-0.6B": text_config("qwen3", 1024, 3072, 28, (16, 8, 128), 151936, True),
    "Qwen3-4B": text_config("qwen3", 2560, 9728, 36, (32, 8, 128), 151936, True),
    "Qwen3-32B": text_config("qwen3", 5120, 25600, 64, (64, 8, 128), 151936),
    "Qwen3-30B-A3B": text_config("qwen3_moe", 2048, 6144, 48, (32, 4, 128), 151936, **_EXPERTS),
    "gpt-oss-20b": text_config("gpt_oss", 2880, 2880, 24, (64, 8, 64), 201088, **_SINKS),
    "Gemma 3 4B": text_config("gemma3_text", 2560, 10240, 34, (8, 4, 256), 262208, **_WINDOWS),
    "Qwen3.5-9B": text_config("qwen3_5", 4096, 12288, 32, (16, 4, 256), 248320, **_SCANS),
}
_TYPES = {"mlx.core.bfloat16": "BF16", "mlx.core.float32": "F32", "mlx.core.uint32": "U32"}


def save(folder, config, weights=True, build=hollow_model):
    """Write a model's folder. The weights are a sparse file behind a real header."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.save_tokenizer(folder)
    if weights:
        header, end = {}, 0
        for name, value in tree_flatten(build(config).parameters()):
            place = [end, end := end + value.nbytes]
            kind = _TYPES[str(value.dtype)]
            header[name] = {"dtype": kind, "shape": value.shape, "data_offsets": place}
        text = json.dumps(header).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
    return str(folder)
