"""Build the model that a run trains or tests. Nothing here reads weights: arrays stay lazy."""

import logging

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import get_total_parameters

from mlxtune.config import AdapterSettings, Config
from mlxtune.engine.modality import modality_of
from mlxtune.engine.trees import trainable
from mlxtune.errors import format_list
from mlxtune.layers import is_quantized, stored_bits
from mlxtune.model import cpu
from mlxtune.model.attach import adapted_layers, adapter_keys, attach_all
from mlxtune.model.lora import DoRAEmbedding, DoRALinear
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights

log = logging.getLogger(__name__)


def build_model(
    source: ModelSource,
    adapters: AdapterSettings | None,
    config: Config,
    room: int,
    streamed: bool,
) -> tuple[nn.Module, StreamedWeights | None]:
    """The model with new `adapters`, and what streams its weights if they are `streamed`.

    `room` is what the weights and a step may take together.
    """
    model, folder = source.load()
    if config.cpu_float32 and not streamed and cpu.float32_fits(model, room):
        model = cpu.fast_on_cpu(model)
    elif config.cpu_float32 and folder and (streamed or is_quantized(model)):
        model = cpu.float32_but_packed(model)
    loader = StreamedWeights(model, folder) if streamed else None
    if adapters:
        mx.random.seed(config.seed)
        attach_all(model, adapters)
    if loader:
        loader.start()
    return model, loader


def warn_of_limits(model: nn.Module, adapters: AdapterSettings) -> None:
    """At the start of a run, say what it cannot do as asked, and who cannot load its result."""
    blocks, layers = len(model.layers), adapted_layers(model).values()
    if adapters.num_layers > blocks and "num_layers" in adapters.model_fields_set:
        log.warning("num_layers is %d, but the model has %d blocks.", adapters.num_layers, blocks)
    if modality_of(model).library == "mlx-vlm":
        has_table = any("embedding" in layer for layer in layers)
        if has_table or adapters.fine_tune_type == "full":
            log.warning(
                "mlx-vlm cannot load %s as an adapter. mlxtune export --format merged makes a model"
                " that it loads.",
                "a tuned embedding" if has_table else "a full fine-tune of some blocks",
            )
    elif unloadable := {layer._key for layer in layers if not _mlx_lm_loads(layer)}:
        log.warning(
            "mlx-lm cannot load this adapter, because its DoRA does not support a quantized"
            " embedding or a layer of 3, 5 or 6 bits (here %s). Use fine_tune_type: lora, or"
            " turn the run into a model that mlx-lm loads with mlxtune export --format merged.",
            format_list(sorted(unloadable)),
        )


def _mlx_lm_loads(adapter: nn.Module) -> bool:
    if isinstance(adapter, DoRAEmbedding):
        return not stored_bits(adapter.embedding)
    bits = stored_bits(adapter.linear) if isinstance(adapter, DoRALinear) else None
    return not bits or 32 % bits == 0


def announce(model: nn.Module, adapters: AdapterSettings) -> None:
    """Say what trains."""
    blocks, trained = model.layers, sum(value.size for value in trainable(model).values())
    log.info(
        "%s on %s in %d of %d blocks%s: %s parameters, %.3f%% of the model.",
        {"lora": "LoRA", "dora": "DoRA", "full": "Full fine-tuning"}[adapters.fine_tune_type],
        ", ".join(adapter_keys(model)) or "all layers",
        sum(1 for block in blocks if trainable(block)),
        len(blocks),
        ", and the projector" * adapters.train_projector,
        f"{trained:,}",
        100 * trained / get_total_parameters(model),
    )
