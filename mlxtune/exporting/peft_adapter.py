"""An adapter that PEFT loads on the same model in transformers."""

import json
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from mlxtune import notices
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError
from mlxtune.exporting.trained import Trained
from mlxtune.model import lora

# Where transformers names a module otherwise than mlx-lm does.
_ROOTS = {"gpt2": ("model.", "transformer.")}


def peft_writer(trained: Trained) -> Callable[[Path], None]:
    """Check that PEFT can take the adapter, and return a function that writes its folder."""
    tensors = _tensors(trained)
    model_config = trained.files.config
    lora_parameters = trained.config.lora_parameters
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": trained.files.name,
        "revision": trained.files.commit,
        "target_modules": sorted({name.partition(".lora_")[0] for name in tensors}),
        "r": lora_parameters.rank,
        "lora_alpha": lora_parameters.scale * lora_parameters.rank,
        "lora_dropout": lora_parameters.dropout,
        "use_dora": trained.config.fine_tune_type == "dora",
        "fan_in_fan_out": model_config["model_type"] == "gpt2",
        "inference_mode": True,
    }
    if "quantization" in model_config:
        notices.warn(
            "quantized-base",
            "transformers cannot load this quantized base. Use the model it was made from.",
        )

    def write(folder: Path) -> None:
        folder.mkdir()
        named = {
            f"base_model.model.{name}": mx.contiguous(tensor) for name, tensor in tensors.items()
        }
        mx.save_safetensors(str(folder / "adapter_model.safetensors"), named, {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
        if trained.template is not None:
            (folder / "chat_template.jinja").write_text(trained.template, "utf-8")

    return write


def _tensors(trained: Trained) -> Arrays:
    """Return the adapter's arrays, with PEFT's names and orientation."""
    layers = trained.layers("PEFT")
    stored, _ = trained.base_tensors()
    tensors: Arrays = {}
    for path, layer in layers.items():
        name = _their_name(path, layer, trained.files.config["model_type"], stored)
        if isinstance(layer, lora.LoRAEmbedding):
            tensors[f"{name}.lora_embedding_A"] = layer.lora_a.T
            tensors[f"{name}.lora_embedding_B"] = layer.lora_b.T
            if "lm_head" not in trained.base():  # The table is the head too, but not for PEFT.
                tensors["lm_head.lora_A.weight"] = layer.lora_b
                tensors["lm_head.lora_B.weight"] = layer.lora_a
        else:
            tensors[f"{name}.lora_A.weight"] = layer.lora_a.T
            tensors[f"{name}.lora_B.weight"] = layer.lora_b.T
            if "m" in layer:
                tensors[f"{name}.lora_magnitude_vector"] = layer.m
    return tensors


def _their_name(path: str, layer: lora.Adapter, model_type: str, stored: Arrays) -> str:
    """Return the layer's name in transformers, or refuse it if PEFT cannot adapt it."""
    reason = None
    if isinstance(layer, lora.LoRASwitchLinear) or path.endswith((".gate", ".router")):
        reason = "transformers does not keep experts and their routers as linear layers"
    elif isinstance(layer, lora.DoRAEmbedding):
        reason = "PEFT's DoRA normalizes an embedding along its other axis"
    elif model_type in _ROOTS:
        ours, theirs = _ROOTS[model_type]
        return path.replace(ours, theirs, 1)
    elif f"{path}.weight" not in stored or "language_model" in path:
        reason = "transformers lays this model out in another way than mlx-lm"
    if reason:
        raise InputError(
            f"PEFT has no place for the adapter of {path}: {reason}. Use --format merged."
        )
    return path
