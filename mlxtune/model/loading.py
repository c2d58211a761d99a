"""Build the model that a run trains or tests. Nothing here reads weights: arrays stay lazy."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import get_total_parameters

from mlxtune import notices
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

_TITLES = {"lora": "LoRA", "dora": "DoRA", "full": "Full fine-tuning"}


def build_model(
    source: ModelSource,
    adapters: AdapterSettings | None,
    config: Config,
    room: int,
    streamed: bool,
) -> tuple[nn.Module, StreamedWeights | None]:
    """Return the model with new `adapters`, and the loader of its weights if they are `streamed`.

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
    """Say what a run cannot do as asked, and whether the model's library can load its result."""
    blocks = len(model.layers)
    if adapters.num_layers > blocks and "num_layers" in adapters.model_fields_set:
        notices.warn(
            "too-many-layers",
            f"num_layers is {adapters.num_layers}, but the model has {blocks} blocks.",
        )
    _warn_if_unloadable(model, adapters)


def _warn_if_unloadable(model: nn.Module, adapters: AdapterSettings) -> None:
    modality = modality_of(model)
    library = modality.library
    layers = adapted_layers(model).values()
    unloadable = None
    if any("embedding" in layer for layer in layers) and not modality.loads_tuned_embedding:
        unloadable = "a tuned embedding"
    elif adapters.fine_tune_type == "full" and not modality.loads_full_fine_tune:
        unloadable = "a full fine-tune of some blocks"
    if unloadable:
        notices.warn(
            "unloadable-adapter",
            f"{library} cannot load {unloadable} as an adapter. mlxtune export --format merged"
            " makes a model that it loads.",
        )
    if modality.loads_any_quantized_dora:
        return
    if keys := {layer._key for layer in layers if _is_unusual_dora(layer)}:
        notices.warn(
            "unloadable-adapter",
            f"{library} cannot load this adapter, because its DoRA does not support a quantized"
            f" embedding or a layer of 3, 5 or 6 bits (here {format_list(sorted(keys))}). Use"
            f" fine_tune_type: lora, or turn the run into a model that {library} loads with"
            " mlxtune export --format merged.",
        )


def _is_unusual_dora(adapter: nn.Module) -> bool:
    """Tell whether it is DoRA on a quantized embedding, or on bits that do not divide a word."""
    if isinstance(adapter, DoRAEmbedding):
        return bool(stored_bits(adapter.embedding))
    if isinstance(adapter, DoRALinear):
        bits = stored_bits(adapter.linear)
        return 32 % bits != 0 if bits else False
    return False


def announce(model: nn.Module, adapters: AdapterSettings) -> None:
    """Say what trains."""
    layers = ", ".join(adapter_keys(model)) or "all layers"
    trained_blocks = sum(1 for block in model.layers if trainable(block))
    projector = ", and the projector" if adapters.train_projector else ""
    parameters = sum(value.size for value in trainable(model).values())
    percent = 100 * parameters / get_total_parameters(model)
    notices.inform(
        "what-trains",
        f"{_TITLES[adapters.fine_tune_type]} on {layers} in {trained_blocks} of {len(model.layers)}"
        f" blocks{projector}: {parameters:,} parameters, {percent:.3f}% of the model.",
    )
