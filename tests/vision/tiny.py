"""Real mlx-vlm models that are small enough to test with, with their processors, and pictures."""

import copy
import json
from itertools import cycle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from PIL import Image
from tokenizers import Tokenizer

from mlxtune.vision.loading import hollow_whole
from tests import tiny

FAMILIES = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
_OPENING, IMAGE, _CLOSING, _OTHER = range(261, 265)  # The ids of the tokens that are added.

_TEXT = tiny.config(num_hidden_layers=4)
_SIGLIP = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
_SIGLIP |= {"model_type": "siglip_vision_model", "num_hidden_layers": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_GRID = {"hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "depth": 3, "patch_size": 4}
_GRID |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_ROPE = {"type": "default", "mrope_section": [2, 1, 1]}
_QWEN = {"image_token_id": IMAGE, "video_token_id": _OTHER}
_QWEN |= {"vision_start_token_id": _OPENING, "vision_end_token_id": _CLOSING}
_WINDOWS = {"window_size": 16, "fullatt_block_indexes": [1], "model_type": "qwen2_5_vl"}
_SCANS = tiny.config("qwen3_5", num_hidden_layers=4, full_attention_interval=2)
_SCANS |= {"linear_conv_kernel_dim": 4}
_SCANS |= {"rope_parameters": _ROPE | {"rope_theta": 1e4, "partial_rotary_factor": 1.0}}
_GEMMA = tiny.config("gemma3_text", num_hidden_layers=4, sliding_window=21, mm_tokens_per_image=16)

_CONFIGS = {
    "smolvlm": {"text_config": _TEXT, "vision_config": _SIGLIP, "image_token_id": IMAGE},
    "qwen2_5_vl": _TEXT | _QWEN | {"rope_scaling": _ROPE, "vision_config": _GRID | _WINDOWS},
    "qwen3_vl": _QWEN
    | {"text_config": _TEXT | {"rope_scaling": _ROPE}}
    | {"vision_config": _GRID | {"deepstack_visual_indexes": [0, 1]}},
    "qwen3_5": _QWEN | {"text_config": _SCANS, "vision_config": _GRID},
    "gemma3": {"text_config": _GEMMA, "vision_config": _SIGLIP, "image_token_index": IMAGE},
}
_CONFIGS["qwen2_vl"] = _CONFIGS["qwen2_5_vl"] | {
    "vision_config": _GRID | {"embed_dim": 16, "hidden_size": 32}
}
_CONFIGS["paligemma"] = _CONFIGS["gemma3"] | {
    "text_config": _TEXT | {"model_type": "gemma"},
    "vision_config": _SIGLIP | {"projection_dim": 32, "patch_size": 8},
    "hidden_size": 32,
}

# Each has the added tokens, what the template writes for an image, and the processor's settings.
_FOR_QWEN = (
    ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"patch_size": 4, "min_pixels": 64, "max_pixels": 4096},
)
_PROCESSORS = {
    "smolvlm": (
        ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"],
        "<image>",
        {"image_processor_type": "SmolVLMImageProcessor", "do_image_splitting": False}
        | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "gemma3": (
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    ),
    "paligemma": (
        ["<unused>", "<image>"],
        "<image>",
        {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
        | {"image_seq_length": 16},
    ),
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def config(family):
    own = {"model_type": family, "dtype": "float32", "eos_token_id": tiny.EOS}
    return copy.deepcopy(_CONFIGS[family] | own)


def save(folder, family, dtype=mx.float32, bits=None):
    """Write a model's folder, whose tokenizer has one token for each byte."""
    settings = config(family)
    mx.random.seed(0)
    model = hollow_whole(settings)
    if family == "gemma3":  # Its projector starts as ones, and its head is its embedding.
        projector, language = model.multi_modal_projector, model.language_model
        projector.mm_input_projection_weight = 0.2 * mx.random.normal((16, 32))
        language.lm_head.weight = language.model.embed_tokens.weight
    for scan in (module for module in model.modules() if "A_log" in module):
        scan.A_log = mx.log(mx.array([0.05, 0.5]))  # At random, it forgets all but the last token.
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model.language_model, group_size=32, bits=bits, class_predicate=_can_be_packed)
        settings["quantization"] = {"group_size": 32, "bits": bits}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    save_processor(folder, family)
    return str(folder)


def save_processor(folder, family, **changes):
    added, written, settings = _PROCESSORS.get(family, _FOR_QWEN)
    tiny.save_tokenizer(folder, template=None)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = json.loads((folder / "tokenizer_config.json").read_text()) | {"pad_token": "<unk>"}
    names["chat_template"] = tiny.TEMPLATE  # For text alone, as some real ones are.
    if family == "gemma3":
        keys = "boi_token", "image_token", "eoi_token"
        names["extra_special_tokens"] = dict(zip(keys, added, strict=True))
    for name, contents in {
        "tokenizer_config": names,
        "chat_template": {"chat_template": _TEMPLATE.replace("IMAGE", written)},
        "preprocessor_config": settings | changes,
        "processor_config": {"image_seq_len": 16, "image_seq_length": 16},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def _can_be_packed(path, layer):
    return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 32 == 0


def picture(seed, size=(40, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def chat(*said):
    """Turns of the user and the assistant. A turn is a text, or a list of texts and images."""

    def part(value):
        kind = "text" if isinstance(value, str) and not value.endswith(".png") else "image"
        return {"type": kind, kind: value}

    messages = []
    for role, turn in zip(cycle(["user", "assistant"]), said):
        content = [part(value) for value in turn] if isinstance(turn, list) else turn
        messages.append({"role": role, "content": content})
    return messages
