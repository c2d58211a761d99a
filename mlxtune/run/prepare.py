"""Build the model that a run trains or tests."""

import logging

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import get_total_parameters

from mlxtune.config import Config
from mlxtune.model.adapters import StoredWeights
from mlxtune.model.attach import attach
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import load_model, materialize

log = logging.getLogger(__name__)


def build_model(
    config: Config, files: ModelFiles, shape: Config | None, start: StoredWeights | None
) -> tuple[nn.Module, list[str]]:
    """The model with the adapters that `shape` describes, if any, and their keys."""
    convert = config.cpu_float32
    model = load_model(files.fetch_weights(), convert, config.trust_remote_code)
    keys = []
    if shape:
        blocks, total = len(model.layers), get_total_parameters(model)
        if shape.num_layers > blocks and "num_layers" in shape.model_fields_set:
            log.warning("num_layers is %d, but the model has %d blocks.", shape.num_layers, blocks)
        mx.random.seed(config.seed)
        keys = attach(model, shape.fine_tune_type, shape.num_layers, shape.lora_parameters)
        trained = count_trainable(model)
        log.info(
            "%s on %s in %d of %d blocks: %s parameters, %.3f%% of the model.",
            {"lora": "LoRA", "dora": "DoRA", "full": "Full fine-tuning"}[shape.fine_tune_type],
            ", ".join(keys) or "all layers",
            sum(1 for block in model.layers if count_trainable(block)),
            blocks,
            f"{trained:,}",
            100 * trained / total,
        )
    if start:
        start.load_into(model)
    materialize(model)
    return model, keys


def count_trainable(module: nn.Module) -> int:
    return sum(parameter.size for _, parameter in tree_flatten(module.trainable_parameters()))
