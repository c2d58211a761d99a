"""The models that benchmarks share."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from mlxtune.bench.workload import NARROW_LLAMA
from mlxtune.model.files import ModelFiles

SMOL = "HuggingFaceTB/SmolLM2-135M"


def save_smol_float32(folder):
    """So that mlx-lm gets the weights that are fast on a CPU too."""
    shutil.copytree(ModelFiles.find(SMOL).fetch_weights(), folder)
    path = str(folder / "model.safetensors")
    weights = {name: weight.astype(mx.float32) for name, weight in mx.load(path).items()}
    mx.eval(weights)
    mx.save_safetensors(path, weights, {"format": "pt"})
    return str(folder)


def save_narrow_llama(folder, four_bit=False):
    """Llama 3 8B at a sixteenth of its width ("8B/16"), with random weights."""
    mx.random.seed(0)
    config = dict(NARROW_LLAMA)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    if four_bit:
        model.set_dtype(mx.bfloat16)
        config["quantization"] = {"group_size": 64, "bits": 4}
        nn.quantize(model, **config["quantization"])
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return str(folder)
