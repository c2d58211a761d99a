"""Load a model's weights, frozen."""

import glob
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlxtune import notices
from mlxtune.errors import InputError, first_line
from mlxtune.layers import as_stored, freeze, is_quantized

_GROUP_SIZE = 64


def load_model(folder: Path, trust_remote_code: bool = False) -> nn.Module:
    """Load the model in `folder`, frozen. No weight is read from disk until `materialize`."""
    with read_by("mlx-lm", folder) as plain:
        model, _ = utils.load_model(plain, lazy=True, trust_remote_code=trust_remote_code)
    freeze(model)
    return model


@contextmanager
def read_by(library: str, folder: Path) -> Iterator[Path]:
    """Yield the path to hand to the library, and explain its failure to load the model."""
    try:
        with _plainly_named(folder) as plain:
            yield plain
    except (OSError, ValueError, RuntimeError, TypeError, KeyError, ImportError) as error:
        raise InputError(
            f"{folder}: {library} cannot load this model: {first_line(error)}. Check that its files"
            " are complete."
        ) from None


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yield a path to `folder` that has no wildcard in it.

    mlx-lm takes the path for a glob pattern, so for `a[1]` it would read the weights of `a1`.
    """
    if not _has_wildcards(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "model")
        link.symlink_to(folder.absolute())
        yield link


def _has_wildcards(folder: Path) -> bool:
    return glob.escape(str(folder)) != str(folder)


def warn_of_wildcards(folder: Path) -> None:
    """Tell the user if mlx-lm would misread the name of a folder that is made for it."""
    if _has_wildcards(folder):
        notices.warn(
            "wildcard-in-path",
            f"mlx-lm takes the [, ? or * in {folder} for a wildcard. Rename the folder before you"
            " load it with mlx-lm's own commands.",
        )


def hollow_model(config: dict[str, Any]) -> nn.Module:
    """Build a model with the right shapes and types from its `config.json`. Never evaluate it."""
    try:
        model_class, arguments_class = utils._get_classes(config)
        model = model_class(arguments_class.from_dict(config))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"config.json does not describe a model: {first_line(error)}. Complete it."
        ) from None
    as_stored(model, config)
    return model


def quantized(model: nn.Module, bits: int) -> nn.Module:
    """Quantize a model lazily, and as `mlx_lm.convert -q` would."""
    with redirect_stdout(None):
        model, _ = utils.quantize_model(model, {}, _GROUP_SIZE, bits)
    if not is_quantized(model):
        raise InputError(
            f"q_bits: no layer of this model has a width that is a multiple of {_GROUP_SIZE}, so"
            " none can be quantized. Leave q_bits out."
        )
    freeze(model)
    return model


def sanitized(model: nn.Module, stored: dict[str, mx.array]) -> dict[str, mx.array]:
    """Turn the tensors of a model's files into its parameters, as mlx-lm does."""
    if not hasattr(model, "sanitize"):
        return stored
    # Gemma 3 drops its head here if the files have none, and fails if it is gone already.
    headless = [
        module
        for module in model.modules()
        if hasattr(module, "sanitize") and "lm_head" not in module
    ]
    try:
        for module in headless:
            module["lm_head"] = None
        return model.sanitize(dict(stored))
    finally:
        for module in headless:
            module.pop("lm_head", None)


def materialize(*trees: Any, but: Iterable[mx.array] = ()) -> None:
    """Evaluate all arrays in the trees, `but` for some.

    They go one at a time, so a conversion holds one source, and the largest go while there is room.
    """
    lazy = set(map(id, but))
    leaves = (leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array))
    for leaf in sorted(leaves, key=lambda leaf: -leaf.nbytes):
        if id(leaf) not in lazy:
            mx.eval(leaf)
