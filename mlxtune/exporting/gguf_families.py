"""Describe a model to llama.cpp: its architecture's name, and its sizes and settings.

The values come from the model that mlx-lm has built, because that is what was trained. Its
`config.json` may leave out defaults, or have entries that mlx-lm does not read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.nn as nn
import numpy as np
from gguf import MODEL_ARCH, Keys, RopeScalingType
from mlx_lm.models import rope_utils

from mlxtune import notices
from mlxtune.errors import InputError
from mlxtune.model.files import ModelFiles

ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "qwen3_5": MODEL_ARCH.QWEN35,
    "gemma3": MODEL_ARCH.GEMMA3,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "gemma4": MODEL_ARCH.GEMMA4,
    "gemma4_text": MODEL_ARCH.GEMMA4,
}
USE_MERGED = "Use --format merged, which mlx_lm.server and LM Studio on a Mac load as it is."

# llama.cpp has these values built in.
_YARN_SETTINGS = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0}
_GEMMA3_WINDOW_PATTERN = 6
_GEMMA3_27B_LAYERS = 62

_NEVER_ROTATED = 1e30  # Divides a frequency to nothing.


@dataclass
class Description:
    """What llama.cpp has to know of a model, apart from its weights and its tokenizer.

    `args` are mlx-lm's settings of the text model. The keys of `metadata` have a place for the
    architecture's name. `rope_divisors` slow down RoPE's frequencies, one by one. `query_scale`
    makes up for an attention scale that differs from the one that llama.cpp assumes.
    """

    architecture: MODEL_ARCH
    args: Any
    metadata: dict[str, Any] = field(default_factory=dict)
    rope_divisors: np.ndarray | None = None
    query_scale: float = 1.0

    @property
    def head_size(self) -> int:
        given = getattr(self.args, "head_dim", None)
        return given or self.args.hidden_size // self.args.num_attention_heads


def architecture_of(files: ModelFiles) -> MODEL_ARCH:
    """Return llama.cpp's name for the model's family, or refuse the model."""
    model_type = files.config["model_type"]
    if "model_file" in files.config:
        raise _inexpressible("code of its own")
    if model_type not in ARCHITECTURES:
        raise InputError(
            f"GGUF export is for {', '.join(ARCHITECTURES)}, and this model is {model_type}."
            f" {USE_MERGED} If llama.cpp knows {model_type}, its convert_hf_to_gguf.py makes a GGUF"
            " file of that folder."
        )
    return ARCHITECTURES[model_type]


def describe(files: ModelFiles, model: nn.Module) -> Description:
    """Describe the text model. Refuse it if llama.cpp would compute something else."""
    architecture = architecture_of(files)
    text_model = getattr(model, "language_model", model)
    args = text_model.args
    description = Description(architecture, args)
    description.metadata = {
        Keys.LLM.VOCAB_SIZE: args.vocab_size,
        Keys.LLM.CONTEXT_LENGTH: args.max_position_embeddings or files.context,
        Keys.LLM.EMBEDDING_LENGTH: args.hidden_size,
        Keys.LLM.BLOCK_COUNT: args.num_hidden_layers,
        Keys.LLM.FEED_FORWARD_LENGTH: args.intermediate_size,
        Keys.Attention.HEAD_COUNT: args.num_attention_heads,
        Keys.Attention.HEAD_COUNT_KV: args.num_key_value_heads,
        Keys.Attention.KEY_LENGTH: description.head_size,
        Keys.Attention.VALUE_LENGTH: description.head_size,
        Keys.Attention.LAYERNORM_RMS_EPS: float(args.rms_norm_eps),
    }
    if getattr(args, "rope_traditional", False) and architecture is not MODEL_ARCH.LLAMA:
        raise _inexpressible("rope_traditional: true")
    _FAMILIES[architecture](description, text_model)
    return description


def _llama(description: Description, model: nn.Module) -> None:
    if "sliding_attention" in description.args.layer_types:
        raise _inexpressible("sliding_attention in its layer_types")
    _add_rope(description, model, scalings=("linear", "yarn", "llama3"))


def _qwen(description: Description, model: nn.Module) -> None:
    _add_rope(description, model, scalings=("linear", "yarn"))


def _qwen3_moe(description: Description, model: nn.Module) -> None:
    args = description.args
    if not args.norm_topk_prob:
        raise _inexpressible("norm_topk_prob: false")
    if any("switch_mlp" not in layer.mlp for layer in model.layers):
        raise _inexpressible("layers without experts")
    description.metadata |= {
        Keys.LLM.EXPERT_COUNT: args.num_experts,
        Keys.LLM.EXPERT_USED_COUNT: args.num_experts_per_tok,
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: args.moe_intermediate_size,
    }
    _add_rope(description, model, scalings=("linear", "yarn"))


def _qwen3_5(description: Description, model: nn.Module) -> None:
    args = description.args
    if args.num_experts:
        raise _inexpressible("experts")
    if args.attention_bias:
        raise _inexpressible("attention_bias: true")
    if args.linear_key_head_dim != args.linear_value_head_dim:
        raise _inexpressible("a linear_key_head_dim that differs from its linear_value_head_dim")
    _add_rope(description, model, scalings=("linear", "yarn"))
    # The pairs are dealt out in turn to an image's three axes. In text, all three are the position.
    pairs = description.metadata[Keys.Rope.DIMENSION_COUNT] // 2
    description.metadata |= {
        Keys.Rope.DIMENSION_SECTIONS: [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        Keys.LLM.FULL_ATTENTION_INTERVAL: args.full_attention_interval,
        Keys.SSM.CONV_KERNEL: args.linear_conv_kernel_dim,
        Keys.SSM.STATE_SIZE: args.linear_key_head_dim,
        Keys.SSM.GROUP_COUNT: args.linear_num_key_heads,
        Keys.SSM.TIME_STEP_RANK: args.linear_num_value_heads,
        Keys.SSM.INNER_SIZE: args.linear_num_value_heads * args.linear_value_head_dim,
    }


def _gemma3(description: Description, model: nn.Module) -> None:
    args = description.args
    description.metadata |= {
        Keys.Attention.SLIDING_WINDOW: args.sliding_window,
        Keys.Rope.FREQ_BASE_SWA: float(args.rope_local_base_freq),
    }
    if args.sliding_window_pattern != _GEMMA3_WINDOW_PATTERN:
        description.metadata[Keys.Attention.SLIDING_WINDOW_PATTERN] = args.sliding_window_pattern
    assumed_scalar = args.head_dim
    if args.num_hidden_layers == _GEMMA3_27B_LAYERS:
        assumed_scalar = args.hidden_size // args.num_attention_heads
    description.query_scale = (assumed_scalar / args.query_pre_attn_scalar) ** 0.5
    _add_rope(description, model, scalings=("linear",))


def _gemma4(description: Description, model: nn.Module) -> None:
    args = description.args
    attentions = [layer.self_attn for layer in model.layers]
    is_sliding = [attention.is_sliding for attention in attentions]
    if args.hidden_size_per_layer_input and args.vocab_size_per_layer_input != args.vocab_size:
        raise _inexpressible("a vocab_size_per_layer_input that differs from its vocab_size")
    first_shared = args.num_hidden_layers - args.num_kv_shared_layers
    # llama.cpp shares the keys of the two layers before that, whatever their kinds are.
    if args.num_kv_shared_layers and is_sliding[:first_shared][-2:] != [True, False]:
        raise _inexpressible("this num_kv_shared_layers with these layer_types")
    full_head_size = args.global_head_dim or args.head_dim
    widths = [layer.mlp.up_proj.weight.shape[0] for layer in model.layers]
    description.metadata |= {
        Keys.LLM.FEED_FORWARD_LENGTH: _one_if_alike(widths),
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: args.hidden_size_per_layer_input or 0,
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: float(args.final_logit_softcapping or 0),
        Keys.Attention.HEAD_COUNT_KV: _one_if_alike([each.n_kv_heads for each in attentions]),
        Keys.Attention.KEY_LENGTH: full_head_size,
        Keys.Attention.VALUE_LENGTH: full_head_size,
        Keys.Attention.KEY_LENGTH_SWA: args.head_dim,
        Keys.Attention.VALUE_LENGTH_SWA: args.head_dim,
        Keys.Attention.SLIDING_WINDOW: args.sliding_window,
        Keys.Attention.SLIDING_WINDOW_PATTERN: is_sliding,
        Keys.Attention.SHARED_KV_LAYERS: args.num_kv_shared_layers,
    }
    if args.enable_moe_block:
        description.metadata |= {
            Keys.LLM.EXPERT_COUNT: args.num_experts,
            Keys.LLM.EXPERT_USED_COUNT: args.top_k_experts,
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: args.moe_intermediate_size,
        }
    _add_gemma4_rope(description, attentions)


def _add_gemma4_rope(description: Description, attentions: list[nn.Module]) -> None:
    """Add the two kinds of RoPE: of the layers with a sliding window, and of the others."""
    for attention in attentions:
        settings = description.args.rope_parameters.get(attention.layer_type, {})
        base = float(settings.get("rope_theta", 10000))
        scaling = _scaling_of(settings)
        if attention.is_sliding and scaling == "default":
            description.metadata[Keys.Rope.FREQ_BASE_SWA] = base
            description.metadata[Keys.Rope.DIMENSION_COUNT_SWA] = attention.head_dim
        elif not attention.is_sliding and scaling == "proportional":
            description.metadata[Keys.Rope.FREQ_BASE] = base
            description.metadata[Keys.Rope.DIMENSION_COUNT] = attention.head_dim
            description.rope_divisors = _divisors(attention.rope, base)
        else:
            raise _inexpressible(f"RoPE of the type {scaling} for {attention.layer_type}")


def _add_rope(description: Description, model: nn.Module, scalings: tuple[str, ...]) -> None:
    """Add RoPE's settings. `scalings` are the kinds that llama.cpp has for this family."""
    args = description.args
    base = float(args.rope_theta)
    rotated = int(description.head_size * getattr(args, "partial_rotary_factor", 1))
    description.metadata |= {Keys.Rope.FREQ_BASE: base, Keys.Rope.DIMENSION_COUNT: rotated}
    settings = args.rope_scaling or {}
    scaling = _scaling_of(settings)
    if scaling in ("default", "mrope"):
        return
    ropes = [layer.self_attn.rope for layer in model.layers if "self_attn" in layer]
    if all(isinstance(rope, nn.RoPE) and rope.scale == 1 for rope in ropes):
        notices.inform(
            "rope-not-scaled",
            "mlx-lm does not apply this model's rope_scaling, so the GGUF file does not either.",
        )
        return
    if scaling not in scalings:
        raise _inexpressible(f"rope_scaling of the type {scaling}")
    if isinstance(ropes[0], rope_utils.Llama3RoPE):
        description.rope_divisors = _divisors(ropes[0], base)
        return
    description.metadata[Keys.Rope.SCALING_TYPE] = RopeScalingType(scaling).value
    description.metadata[Keys.Rope.SCALING_FACTOR] = float(settings["factor"])
    if scaling == "yarn":
        for key, usual in _YARN_SETTINGS.items():
            if settings.get(key, usual) != usual:
                raise _inexpressible(f"{key}: {settings[key]} in its rope_scaling")
        original_context = settings.get("original_max_position_embeddings", 4096)
        description.metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = int(original_context)


def _scaling_of(settings: dict[str, Any]) -> str:
    return settings.get("type") or settings.get("rope_type", "default")


def _divisors(rope: nn.Module, base: float) -> np.ndarray:
    """Return how many times slower than in plain RoPE each pair of a head rotates."""
    plain = base ** (np.arange(0, rope.dims, 2) / rope.dims)
    return np.minimum(np.array(rope._freqs) / plain, _NEVER_ROTATED).astype(np.float32)


def _one_if_alike(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer


def _inexpressible(what: str) -> InputError:
    return InputError(f"This model has {what}, which a GGUF file cannot express. {USE_MERGED}")


_FAMILIES: dict[MODEL_ARCH, Callable[[Description, nn.Module], None]] = {
    MODEL_ARCH.LLAMA: _llama,
    MODEL_ARCH.QWEN2: _qwen,
    MODEL_ARCH.QWEN3: _qwen,
    MODEL_ARCH.QWEN3MOE: _qwen3_moe,
    MODEL_ARCH.QWEN35: _qwen3_5,
    MODEL_ARCH.GEMMA3: _gemma3,
    MODEL_ARCH.GEMMA4: _gemma4,
}
