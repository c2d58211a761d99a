"""Build the model that a run trains or tests. Nothing here reads weights: arrays stay lazy."""

import logging

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import get_total_parameters

from mlxtune.config import AdapterSettings
from mlxtune.engine.trees import trainable
from mlxtune.model import cpu, weights
from mlxtune.model.attach import adapter_keys, attach
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights

log = logging.getLogger(__name__)


def build_model(
    source: ModelSource,
    adapters: AdapterSettings | None,
    seed: int,
    cpu_float32: bool,
    room: int,
    streamed: bool,
) -> tuple[nn.Module, StreamedWeights | None]:
    """The model with new `adapters`, and what streams its weights if they are `streamed`.

    `room` is what the weights and a step may take together.
    """
    model, folder = source.load()
    if cpu_float32 and not streamed and cpu.float32_fits(model, room):
        model = cpu.fast_on_cpu(model)
    elif cpu_float32 and folder and (streamed or weights.is_quantized(model)):
        model = cpu.float32_but_packed(model)
    loader = StreamedWeights(model, folder) if streamed else None
    if adapters:
        mx.random.seed(seed)
        attach(model, adapters.fine_tune_type, adapters.num_layers, adapters.lora_parameters)
    if loader:
        loader.start()
    return model, loader


def announce(model: nn.Module, adapters: AdapterSettings) -> None:
    """Say what trains."""
    blocks, trained = model.layers, sum(value.size for value in trainable(model).values())
    if adapters.num_layers > len(blocks) and "num_layers" in adapters.model_fields_set:
        log.warning(
            "num_layers is %d, but the model has %d blocks.", adapters.num_layers, len(blocks)
        )
    log.info(
        "%s on %s in %d of %d blocks: %s parameters, %.3f%% of the model.",
        {"lora": "LoRA", "dora": "DoRA", "full": "Full fine-tuning"}[adapters.fine_tune_type],
        ", ".join(adapter_keys(model)) or "all layers",
        sum(1 for block in blocks if trainable(block)),
        len(blocks),
        f"{trained:,}",
        100 * trained / get_total_parameters(model),
    )
