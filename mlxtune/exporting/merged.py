"""A whole model with the adapter merged in. One shard is in memory at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune.atomic import is_sidecar
from mlxtune.engine.trees import Arrays
from mlxtune.exporting.layout import Tensor
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.prompting import dump_json, write_stop_tokens, write_template
from mlxtune.exporting.rounding import UpdateRetention, stored
from mlxtune.exporting.tensors import merged_tensors
from mlxtune.exporting.trained import Trained

# A shard is a sixteenth of the model, within these limits.
_SMALLEST_SHARD_BYTES = 16 * 2**20
_LARGEST_SHARD_BYTES = 512 * 2**20
_COMPANIONS = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")
_NOT_COMPANIONS = ("config.json", "hf_quant_config.json", "adapter_config.json")


def merged_writer(trained: Trained, precision: Precision) -> Callable[[Path], UpdateRetention]:
    """Check that the adapter can be merged, and return a function that writes the folder."""
    tensors, metadata = merged_tensors(trained, precision)
    return lambda folder: write_folder(folder, trained, tensors, metadata, precision.dtype)


def write_folder(
    folder: Path,
    trained: Trained,
    tensors: list[Tensor],
    metadata: dict[str, str],
    dtype: str | None,
) -> UpdateRetention:
    """Write a model of these tensors, and empty their list. `dtype` is for all floats in it."""
    if dtype:
        tensors[:] = [replace(tensor, dtype=getattr(mx, dtype)) for tensor in tensors]
    folder.mkdir()
    dump_json(folder / "config.json", _config(trained, dtype, tensors))
    survival = UpdateRetention()
    _write_shards(folder, _shards(tensors, survival), metadata)
    _copy_tokenizer(trained, folder)
    _change_image_processor(trained.config.image_processor_kwargs, folder)
    return survival


def _shards(tensors: list[Tensor], survival: UpdateRetention) -> Iterator[Arrays]:
    """Yield the arrays of each file in turn.

    It empties `tensors`, since an array that has been read stays in memory while anything holds it.
    """
    sixteenth = sum(tensor.base.nbytes for tensor in tensors) // 16
    limit = min(max(sixteenth, _SMALLEST_SHARD_BYTES), _LARGEST_SHARD_BYTES)
    shard: Arrays = {}
    while tensors:
        if shard and _bytes_of(shard) + tensors[0].base.nbytes > limit:
            yield shard
            shard.clear()
        shard |= stored(tensors.pop(0), survival)
    yield shard


def _bytes_of(shard: Arrays) -> int:
    return sum(array.nbytes for array in shard.values())


def _write_shards(folder: Path, shards: Iterator[Arrays], metadata: dict[str, str]) -> None:
    """Write the shards and their index. They get their names once their number is known."""
    names_by_shard = []
    total_bytes = 0
    for number, shard in enumerate(shards):
        mx.save_safetensors(str(folder / f"{number}.safetensors"), shard, metadata)
        names_by_shard.append(list(shard))
        total_bytes += _bytes_of(shard)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_shard):
        file = "model.safetensors"
        if len(names_by_shard) > 1:
            file = f"model-{number + 1:05d}-of-{len(names_by_shard):05d}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    dump_json(folder / "model.safetensors.index.json", index)


def _config(trained: Trained, dtype: str | None, tensors: list[Tensor]) -> dict[str, Any]:
    """Return the base model's `config.json`, with the merged model's dtype and quantization."""
    config = json.loads((trained.files.folder / "config.json").read_bytes())
    for level in (config, config.get("text_config") or {}):
        for key in ("quantization", "quantization_config", "quantize_activations"):
            level.pop(key, None)
        for key in ("dtype", "torch_dtype"):
            if dtype and key in level:
                level[key] = dtype
    by_path = {
        tensor.name.removesuffix(".weight"): tensor.quantization
        for tensor in tensors
        if tensor.quantization
    }
    if by_path:
        settings = list(by_path.values())
        usual = max(settings, key=settings.count)
        unusual = {path: own for path, own in by_path.items() if own != usual}
        config["quantization"] = config["quantization_config"] = usual | unusual
    return config


def _copy_tokenizer(trained: Trained, folder: Path) -> None:
    """Copy the files that go with the weights, and write the run's prompt format into them."""
    for file in trained.files.folder.iterdir():
        if _is_companion(file):
            shutil.copyfile(file, folder / file.name)
    if trained.template is not None:
        write_template(folder, trained.template)
    if trained.prompt_format:
        write_stop_tokens(folder, trained.prompt_format)


def _is_companion(file: Path) -> bool:
    if file.name in _NOT_COMPANIONS or file.name.endswith(".index.json") or is_sidecar(file):
        return False
    return file.suffix in _COMPANIONS and file.is_file()


def _change_image_processor(changes: dict[str, Any], folder: Path) -> None:
    """Write the run's settings for images into each of the files that may hold them."""
    if not changes:
        return
    for path in folder.glob("*processor_config.json"):
        if is_sidecar(path):
            continue
        settings = json.loads(path.read_bytes())
        if path.name == "preprocessor_config.json":
            settings.update(changes)
        elif "image_processor" in settings:
            settings["image_processor"].update(changes)
        dump_json(path, settings)
