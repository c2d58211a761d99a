"""An adapter that PEFT loads on the same model in transformers."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError
from mlxtune.exporting.trained import Trained
from mlxtune.model import lora

log = logging.getLogger(__name__)

# Where transformers names a module otherwise than mlx-lm does.
_ROOTS = {"gpt2": ("model.", "transformer.")}


def peft_writer(trained: Trained) -> Callable[[Path], None]:
    layers, config = trained.layers("PEFT"), trained.files.config
    stored = trained.tensors()[0]
    tensors: Arrays = {}
    for path, layer in layers.items():
        name = _their_name(path, layer, config["model_type"], stored)
        if isinstance(layer, lora.LoRAEmbedding):
            tensors |= {f"{name}.lora_embedding_A": layer.lora_a.T}
            tensors |= {f"{name}.lora_embedding_B": layer.lora_b.T}
            if "lm_head" not in trained.base():  # The table is the head too, but not for PEFT.
                tensors |= {
                    "lm_head.lora_A.weight": layer.lora_b,
                    "lm_head.lora_B.weight": layer.lora_a,
                }
        else:
            tensors |= {
                f"{name}.lora_A.weight": layer.lora_a.T,
                f"{name}.lora_B.weight": layer.lora_b.T,
            }
            tensors |= {f"{name}.lora_magnitude_vector": layer.m} if "m" in layer else {}
    shape = trained.shape.lora_parameters
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": trained.files.name,
        "revision": trained.files.commit,
        "target_modules": sorted({name.partition(".lora_")[0] for name in tensors}),
        "r": shape.rank,
        "lora_alpha": shape.scale * shape.rank,
        "lora_dropout": shape.dropout,
        "use_dora": trained.shape.fine_tune_type == "dora",
        "fan_in_fan_out": config["model_type"] == "gpt2",
        "inference_mode": True,
    }
    if "quantization" in config:
        log.warning("transformers cannot load this quantized base. Use the model it was made from.")

    def write(folder: Path) -> None:
        folder.mkdir()
        named = {f"base_model.model.{name}": mx.contiguous(t) for name, t in tensors.items()}
        mx.save_safetensors(str(folder / "adapter_model.safetensors"), named, {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
        if trained.template is not None:
            (folder / "chat_template.jinja").write_text(trained.template, "utf-8")

    return write


def _their_name(path: str, layer: lora.Adapter, model_type: str, stored: Arrays) -> str:
    reason = None
    if isinstance(layer, lora.LoRASwitchLinear) or path.endswith((".gate", ".router")):
        reason = "transformers does not keep experts and their routers as linear layers"
    elif isinstance(layer, lora.DoRAEmbedding):
        reason = "PEFT's DoRA normalizes an embedding along its other axis"
    elif model_type in _ROOTS:
        return path.replace(*_ROOTS[model_type], 1)
    elif f"{path}.weight" not in stored or "language_model" in path:
        reason = "transformers lays this model out in another way than mlx-lm"
    if reason:
        raise InputError(
            f"PEFT has no place for the adapter of {path}: {reason}. Use --format merged."
        )
    return path
