"""A vision model at its real size, for dry runs. Its tower is in bfloat16, as is usual."""

from mlxtune.vision.loading import hollow_whole
from tests.vision import tiny
from twin import models

_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_TOWER |= {"patch_size": 16, "out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]}
_TEXT = models.text_config("qwen3_vl_text", 4096, 12288, 36, (32, 8, 128), 151936)


def save_qwen3_vl_8b(folder):
    config = tiny.config("qwen3_vl") | {"text_config": _TEXT, "vision_config": _TOWER}
    config |= {"dtype": "bfloat16", "quantization": _TEXT["quantization"]}
    models.save(folder, config, build=hollow_whole)
    tiny.save_processor(folder, "qwen3_vl", patch_size=16, max_pixels=2**24)
    return str(folder)
