"""Real mlx-lm models that are small enough to test with, and a tokenizer for them."""

import copy
import importlib
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from mlxtune.config import LoraParameters
from mlxtune.layers import freeze
from mlxtune.model.attach import attach

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS = 1, 2
VOCABULARY = 288
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_GEMMA = _COMMON | {"model_type": "gemma3_text", "sliding_window": 13, "sliding_window_pattern": 2}
_FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "phi3": {},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA},
    "gpt2": {
        "n_ctx": 128,
        "n_positions": 128,
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 3,
        "layer_norm_epsilon": 1e-5,
    },
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_5": {
        "full_attention_interval": 3,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "sliding_window": 13,
        "sliding_window_pattern": 2,
    },
}
_FAMILIES["gemma4"] = {"text_config": _COMMON | _FAMILIES["gemma4_text"]}


def config(family="llama", **changes):
    return copy.deepcopy(_COMMON | _FAMILIES[family] | {"model_type": family} | changes)


def model(family="llama", dtype=mx.float32, bits=None, **changes):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    built = module.Model(module.ModelArgs.from_dict(config(family, **changes)))
    built.set_dtype(dtype)
    if bits:
        nn.quantize(built, group_size=32, bits=bits)
    freeze(built)
    mx.eval(built.parameters())
    return built


def adapted(base, kind="lora", num_layers=-1, **settings):
    """`base` with adapters that are not zero, so that every gradient counts."""
    attach(base, kind, num_layers, LoraParameters(**{"rank": 2, "scale": 2.0} | settings))

    def stir(path, value):
        return 0.1 * mx.random.normal(value.shape) if path.endswith("lora_b") else value

    base.update(tree_map_with_path(stir, base.trainable_parameters()))
    mx.eval(base.parameters())
    base.train()
    return base


def save(folder, family="llama", template=TEMPLATE, dtype=mx.float32, bits=None, **changes):
    """Write a model folder whose tokenizer has one token for each byte."""
    folder.mkdir(parents=True)
    settings = config(family, **changes) | {"bos_token_id": BOS, "eos_token_id": EOS}
    if bits:
        settings["quantization"] = {"group_size": 32, "bits": bits}
    (folder / "config.json").write_text(json.dumps(settings))
    weights = dict(tree_flatten(model(family, dtype, bits, **changes).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    save_tokenizer(folder, template)
    return str(folder)


def save_tokenizer(folder, template=TEMPLATE):
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def texts(count, shortest=10, longest=40, seed=0):
    """Records of about that many tokens each."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest + 1, count)
    return [{"text": "".join(rng.choice(list("abcdefg "), length - 2))} for length in lengths]


def pairs(count):
    return [{"prompt": f"Say {n}:", "chosen": " yes", "rejected": " never"} for n in range(count)]


def labelled(count):
    rows = zip(texts(count, 12, 60, 1), texts(count, 5, 30, 2), strict=True)
    return [
        {"prompt": prompt["text"], "completion": answer["text"], "label": n % 3 != 1}
        for n, (prompt, answer) in enumerate(rows)
    ]


def prompts(count, as_messages=False):
    """With a field for rewards to read."""
    asked = ([{"role": "user", "content": f"Say {n}:"}] for n in range(count))
    return [
        {"prompt": chat if as_messages else chat[0]["content"], "level": n + 1}
        for n, chat in enumerate(asked)
    ]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    return str(path)


def short_grpo(model, folder, reward_code):
    """Return GRPO's settings for eight prompts, and a reward `letters` that the code defines."""
    (folder / "reward.py").write_text(reward_code)
    return {
        "model": model,
        "objective": "grpo",
        "rewards": [f"{folder}/reward.py:letters"],
        "data": write_jsonl(folder / "rows.jsonl", prompts(8)),
        "chat_template": "none",
        "num_generations": 3,
        "max_completion_length": 4,
        "valid_fraction": 0,
    }
