"""Load a model's weights, frozen."""

import logging
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import psutil
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlxtune.device import on_cpu
from mlxtune.errors import InputError, first_line

log = logging.getLogger(__name__)


def load_model(folder: Path, cpu_float32: bool, trust_remote_code: bool = False) -> nn.Module:
    """The model in `folder`. Nothing is read from disk until `materialize`."""
    try:
        model, _ = utils.load_model(folder, lazy=True, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, RuntimeError, TypeError, KeyError, ImportError) as error:
        raise InputError(
            f"{folder}: mlx-lm cannot load this model: {first_line(error)}. Check that its files"
            " are complete."
        ) from None
    if cpu_float32 and on_cpu():
        model = _to_float32(model)
    freeze(model)
    return model


def freeze(model: nn.Module) -> None:
    vars(model).setdefault("_no_grad", set())  # Some of mlx-lm's models skip Module.__init__.
    model.freeze()


def materialize(model: nn.Module) -> None:
    for _, parameter in tree_flatten(model.parameters()):
        mx.eval(parameter)  # One at a time, so a conversion holds one source tensor at most.
    mx.eval(model.state)


def is_quantized(module: nn.Module) -> bool:
    return any("scales" in part for part in module.modules())


def _to_float32(model: nn.Module) -> nn.Module:
    types = {parameter.dtype for _, parameter in tree_flatten(model.parameters())}
    if not is_quantized(model) and not types & {mx.bfloat16, mx.float16}:
        return model
    if 4 * utils.get_total_parameters(model) > psutil.virtual_memory().total / 2:
        log.warning("Float32 weights would not fit, so they stay as they are. That is slow here.")
        return model
    log.info("Weights are converted to float32 for speed on the CPU (cpu_float32).")
    model = utils.dequantize_model(model)
    model.set_dtype(mx.float32)
    return model
