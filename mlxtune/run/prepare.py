"""Build the model that a run trains or tests. Nothing here reads weights: arrays stay lazy."""

import logging
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map
from mlx_lm.utils import get_total_parameters

from mlxtune.config import Config
from mlxtune.engine.trees import trainable
from mlxtune.memory import system
from mlxtune.memory.limits import Budget
from mlxtune.model import adapters, weights
from mlxtune.model.attach import attach
from mlxtune.model.files import ModelFiles

log = logging.getLogger(__name__)


def initial_adapter(config: Config) -> tuple[Config | None, adapters.StoredWeights | None]:
    """The settings that shape the adapter, and its weights if it is not a new one."""
    if config.trains:
        file = config.resume_adapter_file
        return config, adapters.StoredWeights.open(Path(file)) if file else None
    if not config.adapter_path:
        return None, None
    folder = Path(config.adapter_path)
    return adapters.read_config(folder), adapters.StoredWeights.open(folder)


def build_model(
    config: Config, files: ModelFiles, shape: Config | None, budget: Budget, hollow: bool = False
) -> tuple[nn.Module, list[str]]:
    """The model with the adapters that `shape` describes, if any, and their keys."""
    if hollow:
        model = weights.hollow_model(files.config)
    else:
        model = weights.load_model(files.fetch_weights(), config.trust_remote_code)
    if config.cpu_float32:
        model = weights.fast_on_cpu(model, budget.target - system.process_bytes())
    if not shape:
        return model, []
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
    return model, keys


def start_optimizer(optimizer: optim.Optimizer, model: nn.Module, config: Config) -> None:
    """Create its state now, in float32, so that the plan counts it and the floor is flat."""
    if config.trains:
        optimizer.init(tree_map(lambda p: mx.zeros(p.shape), trainable(model)))


def count_trainable(module: nn.Module) -> int:
    return sum(parameter.size for parameter in trainable(module).values())
