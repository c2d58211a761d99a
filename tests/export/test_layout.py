"""A merged model has transformers' layout, even if its base was converted for MLX."""

import copy
import json

import mlx.core as mx
import mlx_lm
import mlx_vlm.utils
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten
from transformers.core_model_loading import revert_weight_conversion

from mlxtune.exporting import layout
from mlxtune.model.weights import sanitized
from tests import tiny, zoo
from tests.export.logits import TOKENS, assert_tuned, by_mlx_lm, by_transformers
from tests.runs import weights
from tests.vision import tiny as tiny_vision

_SCANS = tiny.config("qwen3_5", num_hidden_layers=2, full_attention_interval=2)
_SCANS |= {"linear_conv_kernel_dim": 4, "partial_rotary_factor": 1.0, "eos_token_id": tiny.EOS}
_SCANS |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
_TEXT = _SCANS | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_TEXT |= {"hidden_size": 64}  # Routers are quantized in groups of 64.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 32, "norm_topk_prob": True}
_EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
# The two libraries have different defaults for these.
_SPELLED_OUT = {"pad_token_id": 0, "rope_parameters": zoo.REQUIRED["rope_parameters"]}
_LAGUNA = {"pad_token_id": 0, "hidden_size": 64, "partial_rotary_factor": 1.0}
_LAGUNA |= {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}}
CONFIGS = {
    "qwen3_5": {"text_config": _TEXT | {"model_type": "qwen3_5_text"}},
    "qwen3_5_moe": {"text_config": _TEXT | _EXPERTS | {"model_type": "qwen3_5_moe_text"}},
    "qwen3_next": _SCANS | _EXPERTS | {"hidden_size": 64},
    "apertus": zoo.config("apertus") | _SPELLED_OUT,
    "dbrx": zoo.config("dbrx"),
    "exaone_moe": zoo.config("exaone_moe") | _SPELLED_OUT,
    "laguna": zoo.config("laguna") | _LAGUNA,
    "olmo_hybrid": zoo.config("olmo_hybrid") | _SPELLED_OUT,
    "lfm2": zoo.config("lfm2") | {"block_auto_adjust_ff_dim": False},
}


def converted(folder, family, bits):
    """As mlx_lm.convert leaves a model, with norms that differ from each other."""
    settings = CONFIGS[family] | {"model_type": family}
    model_class, arguments_class = mlx_lm.utils._get_classes(settings)
    mx.random.seed(0)
    model = model_class(arguments_class.from_dict(json.loads(json.dumps(settings))))
    model.apply(lambda x: x + 0.1 * mx.random.normal(x.shape) if x.ndim == 1 else x)
    if bits:
        model, settings = mlx_lm.utils.quantize_model(model, settings, 32, bits)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    tiny.save_tokenizer(folder)
    return str(folder)


@pytest.mark.parametrize(("family", "bits"), [*((name, 4) for name in CONFIGS), ("qwen3_5", None)])
def test_both_libraries_compute_the_tuned_model(exported, config, tmp_path, family, bits):
    model = converted(tmp_path / "model", family, bits)
    code, said, output = exported("merged", model=model, iters=1, learning_rate=1e-2)
    assert code == 0, said
    assert "laid out for mlx-lm" not in said
    assert_tuned(by_mlx_lm(output), model, config["adapter_path"])
    assert_tuned(by_transformers(output), model, config["adapter_path"])


@pytest.mark.parametrize("vision", [True, False])
def test_a_vision_model_keeps_its_tower(exported, config, tmp_path, vision):
    model = tiny_vision.save(tmp_path / "model", "qwen3_5", bits=4)
    code, said, output = exported("merged", model=model, iters=1, learning_rate=1e-2, vision=vision)
    assert code == 0, said
    whole, found = transformers.AutoModelForImageTextToText.from_pretrained(
        output, output_loading_info=True
    )
    assert not found["missing_keys"]
    logits = whole.eval()(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert_tuned(logits, model, config["adapter_path"])
    loaded = mlx_vlm.utils.load_model(output)
    logits = loaded.language_model(mx.array([TOKENS])).logits[0]
    assert_tuned(np.array(logits), model, config["adapter_path"])
    before = weights(model, "model.safetensors")["vision_tower.patch_embed.proj.weight"]
    after = whole.model.visual.patch_embed.proj.weight.detach().permute(0, 2, 3, 4, 1)
    assert mx.array_equal(mx.array(after.numpy()), before)


def test_step3p5_has_its_norms_as_they_were_published(exported, config, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(zoo.config("step3p5")))
    zoo.model("step3p5").save_weights(str(model / "model.safetensors"))
    tiny.save_tokenizer(model)
    code, said, output = exported("merged", model=str(model), iters=1, learning_rate=1e-2)
    assert code == 0, said
    name = "model.norm.weight"
    before, after = (weights(folder, "model.safetensors")[name] for folder in (model, output))
    assert mx.allclose(after, before - 1)
    assert_tuned(by_mlx_lm(output), model, config["adapter_path"])


def as_published(family, **changes):
    """Return a model of mlx-lm's, its config, and transformers' tensors as its files have them."""
    settings = zoo.config(family) | {"model_type": family} | changes
    model_class, arguments_class = mlx_lm.utils._get_classes(settings)
    model = model_class(arguments_class.from_dict(copy.deepcopy(settings)))
    options = copy.deepcopy(settings) | {"pad_token_id": 0}
    if "text_config" in options and family != "mistral3":  # That wraps several kinds of model.
        del options["text_config"]["model_type"]
    described = transformers.AutoConfig.for_model(**options)
    auto = transformers.AutoModelForCausalLM
    if "text_config" in options:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if family == "mistral4":  # It is published only inside a vision model.
            theirs = transformers.Mistral4ForCausalLM(described)
        else:
            theirs = auto.from_config(described)
    return model, settings, revert_weight_conversion(theirs, dict(theirs.state_dict()))


_GEMMA4 = tiny.config("gemma4_text", enable_moe_block=True, num_experts=4, top_k_experts=2)
_GEMMA4 |= {"moe_intermediate_size": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"use_double_wide_mlp": False, "tie_word_embeddings": True}
REARRANGED = {
    **{family: {} for family in ("afmoe", "deepseek_v3", "dots1", "glm4_moe_lite", "gpt2")},
    **{family: {} for family in ("gptj", "granitemoe", "granitemoehybrid")},
    **{family: {} for family in ("lfm2_moe", "llama4", "mixtral", "nemotron_h", "qwen3_vl")},
    **{family: {} for family in ("apertus", "dbrx", "exaone_moe", "laguna", "mistral4")},
    "mistral3": {"text_config": zoo.config("mistral4")},
    "gpt_neox": {"intermediate_size": 128},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
}


@pytest.mark.parametrize("family", REARRANGED)
def test_tensors_get_transformers_names_and_shapes_and_load_back(family):
    model, settings, published = as_published(family, **REARRANGED[family])
    tensors = [
        layout.Tensor(name, mx.random.normal(array.shape), mx.random.normal(array.shape))
        for name, array in tree_flatten(model.parameters())
    ]
    arranged = layout.for_transformers(model, settings, tensors)
    assert not layout.is_laid_out_for_mlx(settings, arranged)
    prefix = "transformer." if family == "gpt2" else ""  # Its files on the Hub have none.
    for tensor in arranged:
        assert tensor.base.shape == tuple(published[prefix + tensor.name].shape), tensor.name
    loaded = sanitized(model, {tensor.name: tensor.base + tensor.update for tensor in arranged})
    for tensor in tensors:
        assert mx.array_equal(loaded[tensor.name], tensor.base + tensor.update), tensor.name


# transformers builds no model from the zoo's settings for these. Some have a test above.
_NOT_COMPARED = {"exaone4", "gemma3n", "gemma4", "gemma4_text", "mamba2", "muse_glimmer"}
_NOT_COMPARED |= {"muse_spark", "pixtral", "recurrent_gemma", "step3p5"}
IN_BOTH = {name for name in zoo.NAMES if name in transformers.CONFIG_MAPPING} - {*zoo.NOT_BUILT}


@pytest.mark.slow
def test_every_family_gets_back_the_names_that_it_was_converted_from_or_is_noticed():
    silently_changed = {}
    for family in sorted(IN_BOTH - _NOT_COMPARED):
        model, settings, published = as_published(family)
        shapes = {name: tuple(tensor.shape) for name, tensor in published.items()}
        loaded = sanitized(model, {name: mx.zeros(shape) for name, shape in shapes.items()})
        tensors = [layout.Tensor(*named) for named in loaded.items()]
        arranged = layout.for_transformers(model, settings, tensors)
        changed = [each.name for each in arranged if each.base.shape != shapes.get(each.name)]
        if changed and not layout.is_laid_out_for_mlx(settings, arranged):
            silently_changed[family] = changed[0]
    assert not silently_changed


def test_a_layout_that_mlx_lm_could_not_read_back_is_left_and_noticed():
    model, settings = zoo.model("gpt_oss"), zoo.config("gpt_oss")
    tensors = [layout.Tensor(*named) for named in tree_flatten(model.parameters())]
    assert layout.is_laid_out_for_mlx(settings, layout.for_transformers(model, settings, tensors))
