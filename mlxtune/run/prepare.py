"""Build the model that a run trains or tests. Nothing here reads weights: arrays stay lazy."""

import logging
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm.utils import get_total_parameters

from mlxtune.config import Config
from mlxtune.engine.trees import trainable
from mlxtune.model import cpu, weights
from mlxtune.model.attach import attach
from mlxtune.model.files import ModelFiles
from mlxtune.model.streaming import StreamedWeights
from mlxtune.run.optimizer import build_optimizer
from mlxtune.run.updates import init_optimizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """`shape` describes the adapters, if any. A `hollow` model has shapes but no weights."""

    config: Config
    files: ModelFiles
    shape: Config | None
    hollow: bool = False


@dataclass(frozen=True)
class Built:
    """`keys` tell mlx-lm which layers have adapters."""

    model: nn.Module
    keys: list[str]
    optimizer: optim.Optimizer
    streaming: StreamedWeights | None
    base_parameters: int

    def announce(self, shape: Config) -> None:
        blocks, trained = self.model.layers, count_trainable(self.model)
        if shape.num_layers > len(blocks) and "num_layers" in shape.model_fields_set:
            log.warning(
                "num_layers is %d, but the model has %d blocks.", shape.num_layers, len(blocks)
            )
        log.info(
            "%s on %s in %d of %d blocks: %s parameters, %.3f%% of the model.",
            {"lora": "LoRA", "dora": "DoRA", "full": "Full fine-tuning"}[shape.fine_tune_type],
            ", ".join(self.keys) or "all layers",
            sum(1 for block in blocks if count_trainable(block)),
            len(blocks),
            f"{trained:,}",
            100 * trained / self.base_parameters,
        )


def build(recipe: Recipe, room: int, streamed: bool) -> Built:
    """`room` is what the weights and a step may take together."""
    config, files, shape = recipe.config, recipe.files, recipe.shape
    folder = None if recipe.hollow else files.fetch_weights()
    if folder:
        model = weights.load_model(folder, config.trust_remote_code)
    else:
        model = weights.hollow_model(files.config)
    base_parameters = get_total_parameters(model)
    if config.cpu_float32 and not streamed and cpu.float32_fits(model, room):
        model = cpu.fast_on_cpu(model)
    elif config.cpu_float32 and folder and (streamed or weights.is_quantized(model)):
        model = cpu.float32_but_packed(model)
    streaming = StreamedWeights(model, folder) if streamed else None
    keys = []
    if shape:
        mx.random.seed(config.seed)
        keys = attach(model, shape.fine_tune_type, shape.num_layers, shape.lora_parameters)
    if streaming:
        streaming.start()
    optimizer = build_optimizer(config)
    if config.trains:
        init_optimizer(optimizer, model)
    return Built(model, keys, optimizer, streaming, base_parameters)


def count_trainable(module: nn.Module) -> int:
    return sum(parameter.size for parameter in trainable(module).values())
