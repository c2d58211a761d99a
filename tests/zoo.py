"""A tiny random model of every architecture in mlx-lm, and the engine's verdict on it.

Each model's arguments are filled in by name, and `PARTICULAR` has what is its own. Windows are 13
tokens and chunks are short, so that a row of 40 crosses all their boundaries.
"""

import copy
import dataclasses
import importlib
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from mlxtune.engine import Plan, engine_for
from mlxtune.grad import of_logprobs
from mlxtune.layers import freeze
from mlxtune.model.files import check_trainable
from tests import tiny
from tests.oracle import branching, error, plain_step, trimmed

FOLDER = Path(mlx_lm.models.__path__[0])
NAMES = sorted(path.stem for path in FOLDER.glob("*.py") if "\nclass Model(" in path.read_text())
NOT_BUILT = {
    "olmo": "It needs the package ai2-olmo",
    "prism_hadamard_qwen35": "It exists only as a packed checkpoint",
}


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# These replace defaults too.
SIZES = {
    **_each(1, "n_group n_groups topk_group n_shared_experts num_shared_experts num_shared_expert"),
    **_each(1, "first_k_dense_replace num_dense_layers decoder_sparse_step mamba_n_groups"),
    **_each(2, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups index_n_heads"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    **_each(2, "swa_num_key_value_heads linear_num_key_heads linear_num_value_heads"),
    **_each(2, "sliding_window_pattern full_attention_interval layer_group_size"),
    **_each(4, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    **_each(4, "num_attention_heads n_head n_heads num_heads swa_num_attention_heads"),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(8, "head_dim swa_head_dim v_head_dim swa_v_head_dim global_head_dim kv_channels"),
    **_each(8, "qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim"),
    **_each(8, "mamba_num_heads mamba_n_heads mamba_head_dim mamba_d_head hidden_size_per_head"),
    **_each(8, "mamba_d_state ssm_state_size state_size hidden_size_per_layer_input"),
    **_each(13, "sliding_window sliding_window_size attention_window_size window_size"),
    **_each(16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim index_topk mamba_chunk_size"),
    **_each(32, "hidden_size d_model n_embd model_dim hidden_dim block_dim moe_intermediate_size"),
    **_each(32, "shared_expert_intermediate_size shared_intermediate_size share_expert_dim"),
    **_each(32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    **_each(64, "intermediate_size intermediate_size_mlp ff_intermediate_size ffn_hidden_size"),
    **_each(64, "n_inner mamba_d_ssm block_ff_dim"),
    **_each(4, "rotary_dim"),
    **_each(0.5, "partial_rotary_factor"),
    **_each(tiny.VOCABULARY, "vocab_size num_vocab vocab_size_per_layer_input"),
}
# These only fill what has no default. Any other such argument is False.
REQUIRED = {
    **_each(1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps"),
    **_each(1e4, "rope_theta swa_rope_theta rotary_emb_base"),
    **_each(512, "max_position_embeddings model_max_length n_ctx n_positions block_size"),
    **_each(1.5, "attention_multiplier embedding_multiplier logits_scaling residual_multiplier"),
    **_each(1.5, "routed_scaling_factor scale_depth scale_emb block_ffn_dim_multiplier"),
    **_each(0.5, "rotary_pct"),
    **_each(2, "mamba_expand conv_window group_norm_size cla_share_factor zero_expert_num"),
    **_each(2, "dense_attention_every_n_layers attn_layer_period expert_layer_period"),
    **_each(4, "conv_kernel conv_L_cache conv1d_width mamba_d_conv linear_conv_kernel_dim"),
    **_each(4, "time_step_rank block_multiple_of ffn_dim_divisor"),
    **_each(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    **_each(20, "dim_model_base gegelu_limit logits_soft_cap"),
    **_each(1, "attn_layer_offset expert_layer_offset moe_layer_freq interleave_moe_layer_step"),
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "rope_scaling": None,
    "mlp_only_layers": [],
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "time_step_limit": (0.0, 100.0),
}
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
_MIXED = REQUIRED["layer_types"]
_LINEAR = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": 8}
_LINEAR["short_conv_kernel_size"] = 4
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
_SCALED = {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}
_BY_LAYER = dict.fromkeys(_MIXED, REQUIRED["rope_parameters"])
_LONGCAT = {"attention_method": "MLA", "zero_expert_type": "identity"}
_LONGCAT |= {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
PARTICULAR = {
    "deepseek_v2": {"rope_scaling": _YARN},
    "exaone4": {"sliding_window_pattern": "LG"},
    "gemma3n": {
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.0] * 4,
        "altup_num_inputs": 2,
        "altup_coef_clip": 100.0,
        "altup_active_idx": 0,
        "laurel_rank": 4,
        "rope_local_base_freq": 1e4,
        "final_logit_softcapping": 30.0,
    },
    "kimi_k3": {"linear_attn_config": _LINEAR, "attn_res_block_size": 2},
    "lille-130m": {"n_embd": 128},
    "llama4": {"attention_chunk_size": 16, "num_experts_per_tok": 1},
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 16}},
    "mistral4": {"rope_parameters": _SCALED},
    "muse_spark": {
        "num_shared_experts": 0,
        "post_norm_eps": 1e-5,
        "layer_rope_theta": [1e4] * 4,
        "final_logit_softcapping": 30.0,
        "output_multiplier": 1.0,
        "moe_hidden_size": 32,
    },
    "plamo": {"n_shared_head": 2},
    "qwen3": {"rope_theta": 1e4},
    "spark2_5": {"rope_parameters": _BY_LAYER},
    "afm7": {"num_kv_reuse_layers": 2},
    "baichuan_m1": {"sliding_window_layers": [0, 2]},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
    },
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_d_conv": 4},
    "hunyuan": {"use_cla": True, "rope_scaling": {"type": "dynamic", "alpha": 2.0, "factor": 1.0}},
    "kimi_linear": {"linear_attn_config": _LINEAR},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"no_rope_layers": [1, 0, 1, 0]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT,
    "mellum": {"rope_parameters": _BY_LAYER},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 0, 1],
        "moe_layer_freq": [0, 1, 1, 1],
        "add_swa_attention_sink_bias": True,
    },
    "ministral3": {"layer_types": _MIXED, "rope_parameters": _SCALED},
    "nemotron_h": {"hybrid_override_pattern": ["M", "*", "E", "-"], "routed_scaling_factor": 1},
    "openelm": {"num_query_heads": [4] * 4, "num_kv_heads": [2] * 4, "ffn_multipliers": [2] * 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 2}}] * 4
    },
}


def config(name, arguments_class=None):
    if name in WRAPPERS:
        text = config(WRAPPERS[name])
        return {"model_type": name, "text_config": text, "vocab_size": tiny.VOCABULARY}
    module = importlib.import_module(f"mlx_lm.models.{name}")
    values = {}
    if not arguments_class and (inner := _text_arguments(module)):
        values["text_config"] = config(name, inner)
    for field in dataclasses.fields(arguments_class or module.ModelArgs):
        if field.name in SIZES:
            values[field.name] = SIZES[field.name]
        elif field.default is field.default_factory is dataclasses.MISSING:
            values.setdefault(field.name, REQUIRED.get(field.name, False))
    return copy.deepcopy(values | {"model_type": name} | PARTICULAR.get(name, {}))


def _text_arguments(module):
    if module.__name__.endswith("qwen3_5_moe"):
        module = importlib.import_module("mlx_lm.models.qwen3_5")
    names = ("TextModelArgs", "TextArgs", "TextConfig")
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def model(name):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    built = module.Model(module.ModelArgs.from_dict(config(name)))
    freeze(built)
    # Some layers start at zero, which no gradient passes.
    built.update(tree_map(lambda p: p if p.any() else _noise(p), built.parameters()))
    return built


def _noise(parameter):
    return (0.1 * mx.random.normal(parameter.shape)).astype(parameter.dtype)


class _AsInInference:
    """With mlx-lm's own cache, as it generates."""

    def __init__(self, model):
        self.model = model

    def __call__(self, tokens):
        return self.model(tokens, cache=make_prompt_cache(self.model))


def verdict(name):
    """How the engine runs it, and its largest error against plain autodiff under any plan."""
    check_trainable(name)
    adapted = tiny.adapted(model(name))
    engine = engine_for(adapted)
    tokens, weights = branching()
    batch = engine.arrange(*trimmed(tokens, weights), tile_cost=0)
    forward = _AsInInference(adapted) if name == "gemma3n" else adapted
    loss, grads = plain_step(adapted, tokens, weights, forward)
    errors = []
    for plan in (Plan(True, 20), Plan(True, 28, inputs_on_disk=True), Plan(False, 20)):
        step = engine.step(batch, of_logprobs(weights), plan)
        errors += [error(step.grads, grads), abs(float(step.loss / loss) - 1)]
    return engine.support, float(mx.array(errors).max())
