"""A whole model with the adapter merged in. One shard is in memory at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune.atomic import is_sidecar
from mlxtune.engine.trees import Arrays
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.prompting import write_json, write_stop_tokens, write_template
from mlxtune.exporting.rounding import Survival, stored
from mlxtune.exporting.tensors import Tensor, merged_tensors
from mlxtune.exporting.trained import Trained

_SHARD_BYTES = 16 * 2**20, 512 * 2**20  # A sixteenth of the model, within these.
_COMPANIONS = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")
_NOT_COMPANIONS = ("config.json", "hf_quant_config.json", "adapter_config.json")


def merged_writer(trained: Trained, precision: Precision) -> Callable[[Path], Survival]:
    tensors, metadata = merged_tensors(trained, precision)
    config = _config(trained, precision, tensors)

    def write(folder: Path) -> Survival:
        folder.mkdir()
        survival = Survival()
        _write_shards(folder, _shards(tensors, precision, survival), metadata)
        write_json(folder / "config.json", config)
        _copy_tokenizer(trained, folder)
        _change_image_processor(trained.shape.image_processor_kwargs, folder)
        return survival

    return write


def _shards(tensors: list[Tensor], precision: Precision, survival: Survival) -> Iterator[Arrays]:
    """Empties `tensors`: an array that has been read stays in memory while anything holds it."""
    share = sum(tensor.base.nbytes for tensor in tensors) // 16
    limit, shard = min(max(share, _SHARD_BYTES[0]), _SHARD_BYTES[1]), Arrays()
    while tensors:
        if shard and sum(array.nbytes for array in shard.values()) + tensors[0].base.nbytes > limit:
            yield shard
            shard.clear()
        shard |= stored(tensors.pop(0), precision, survival)
    yield shard


def _write_shards(folder: Path, shards: Iterator[Arrays], metadata: dict[str, str]) -> None:
    contents, total = [], 0
    for number, shard in enumerate(shards):
        mx.save_safetensors(str(folder / f"{number}.safetensors"), shard, metadata)
        contents.append(list(shard))
        total += sum(array.nbytes for array in shard.values())
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        part = f"-{number + 1:05d}-of-{len(contents):05d}" * (len(contents) > 1)
        (folder / f"{number}.safetensors").rename(folder / f"model{part}.safetensors")
        files |= dict.fromkeys(names, f"model{part}.safetensors")
    index = {"metadata": {"total_size": total}, "weight_map": files}
    write_json(folder / "model.safetensors.index.json", index)


def _config(trained: Trained, precision: Precision, tensors: list[Tensor]) -> dict[str, Any]:
    config = json.loads((trained.files.folder / "config.json").read_bytes())
    for level in (config, config.get("text_config") or {}):
        for key in ("quantization", "quantization_config", "quantize_activations"):
            level.pop(key, None)
        for key in {"dtype", "torch_dtype"} & level.keys() if precision.dtype else ():
            level[key] = precision.dtype
    if by_path := {
        t.name.removesuffix(".weight"): t.quantization for t in tensors if t.quantization
    }:
        settings = list(by_path.values())
        usual = max(settings, key=settings.count)
        unusual = {path: own for path, own in by_path.items() if own != usual}
        config["quantization"] = config["quantization_config"] = usual | unusual
    return config


def _copy_tokenizer(trained: Trained, folder: Path) -> None:
    for file in trained.files.folder.iterdir():
        wanted = file.suffix in _COMPANIONS and not file.name.endswith(".index.json")
        wanted = wanted and not is_sidecar(file)
        if wanted and file.is_file() and file.name not in _NOT_COMPANIONS:
            shutil.copyfile(file, folder / file.name)
    if trained.template is not None:
        write_template(folder, trained.template)
    if trained.prompt_format:
        write_stop_tokens(folder, trained.prompt_format)


def _change_image_processor(changes: dict[str, Any], folder: Path) -> None:
    """The model is to see images as it did in training. Either file may hold those settings."""
    for path in folder.glob("*processor_config.json") if changes else ():
        if is_sidecar(path):
            continue
        settings = json.loads(path.read_bytes())
        is_own = path.name == "preprocessor_config.json"
        (settings if is_own else settings.get("image_processor", {})).update(changes)
        write_json(path, settings)
