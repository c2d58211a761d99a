"""The models that benchmarks share."""

import json
import re
import shutil
from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from mlxtune.commands.bench.workload import NARROW_LLAMA
from mlxtune.data.encode.template import read_template
from mlxtune.device import backend
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import hollow_model
from tests import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = f"{SMOL}-Instruct"


def weights_folder(name):
    """Return the folder of a model from the Hub, and fetch it if it is missing."""
    return ModelFiles.find(name).fetch_weights()


def save_smol(folder, name=SMOL):
    """Copy a SmolLM2 model, with a chat template. On a CPU it is in float32, for mlx-lm too."""
    shutil.copytree(weights_folder(name), folder)
    if name == SMOL:
        (folder / "chat_template.jinja").write_text(read_template("chatml"))
    if backend.on_cpu():
        path = str(folder / "model.safetensors")
        weights = {name: weight.astype(mx.float32) for name, weight in mx.load(path).items()}
        mx.eval(weights)
        mx.save_safetensors(path, weights, {"format": "pt"})
    return str(folder)


def save_llama_8b(folder):
    """Write Llama 3 8B at full size, 4-bit, with random weights and a shard for each block."""
    wide = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "eos_token_id": tiny.EOS}
    config = NARROW_LLAMA | wide | heads | {"quantization": {"group_size": 64, "bits": 4}}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.save_tokenizer(folder)
    shards = defaultdict(dict)
    for name, hollow in tree_flatten(hollow_model(config).parameters()):
        block = re.match(r"model\.layers\.\d+", name)
        shards[block[0] if block else name][name] = hollow
    rng = np.random.default_rng(0)
    for number, shard in enumerate(shards.values(), 1):
        tensors = {name: _stand_in(name, hollow, rng) for name, hollow in shard.items()}
        mx.save_safetensors(str(folder / f"model-{number:05d}-of-{len(shards):05d}"), tensors)
    return str(folder)


def _stand_in(name, hollow, rng):
    """Make a tensor of the shape of `hollow`, with values that keep the activations finite."""
    if hollow.dtype == mx.uint32:
        return mx.array(rng.integers(0, 2**32, hollow.shape, np.uint32))
    values = {"scales": 0.004, "biases": -0.03, "weight": 1}
    kind = name.rpartition(".")[2]
    return mx.full(hollow.shape, values[kind], mx.bfloat16)


def save_narrow_llama(folder, four_bit=False):
    """Write Llama 3 8B at a sixteenth of its width ("8B/16"), with random weights."""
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
