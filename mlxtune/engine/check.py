"""Find out how finely a model can be cut, by comparing a tiny step with plain autodiff."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.engine.batch import MIN_WIDTH, Batch
from mlxtune.engine.state import UnsupportedError
from mlxtune.engine.step import Engine, Plan, Step, Support

log = logging.getLogger(__name__)

# Modules of mlx_lm.models that the tests prove across every window and tile boundary.
PROVEN = frozenset({"gemma3", "gemma3_text", "gpt2", "llama", "phi3", "qwen2", "qwen3"})

_CONSEQUENCE = {
    Support.BLOCKS: "Each block runs on whole rows, so long rows need more memory.",
    Support.WHOLE: "It trains by plain autodiff, with no saving in memory.",
}


def engine_for(model: nn.Module) -> Engine:
    """The leanest engine that gives this model's exact gradients. Attach adapters first."""
    package, _, name = type(model).__module__.rpartition(".")
    if package == "mlx_lm.models" and name in PROVEN:
        return Engine(model, Support.TILES)
    support, reason = check(model)
    if support is not Support.TILES:
        log.warning("%s cannot run in tiles: %s. %s", name, reason, _CONSEQUENCE[support])
    return Engine(model, support)


def check(model: nn.Module) -> tuple[Support, str]:
    """The finest support that matches plain autodiff, and why the next finer one does not."""
    tokens = np.random.default_rng(0).integers(1, 30, (1, 3 * MIN_WIDTH + 1))
    batch = Batch.pad(list(tokens), list(np.ones(tokens.shape)))
    half = any(p.dtype in (mx.bfloat16, mx.float16) for _, p in tree_flatten(model.parameters()))
    tolerance = 0.1 if half else 1e-3

    def run(support: Support) -> Step:
        return Engine(model, support).step(batch, lambda s: -s.mean(), Plan(True, MIN_WIDTH))

    reason = ""
    with _training_without_dropout(model):
        expected = run(Support.WHOLE)
        for support in (Support.TILES, Support.BLOCKS):
            try:
                error = _relative_error(run(support), expected)
            except UnsupportedError as refusal:
                reason = str(refusal)
            except Exception as failure:  # Model code may raise anything when taken apart.
                reason = f"its forward pass raised {type(failure).__name__} when taken apart"
            else:
                if error <= tolerance:
                    return support, reason
                reason = "its gradients then differ from those of plain autodiff"
    return Support.WHOLE, reason


def _relative_error(found: Step, expected: Step) -> float:
    """NaN, which passes no comparison, if the expected gradient is zero or not finite."""
    pairs = [(found.grads[name], grad) for name, grad in expected.grads.items()]
    difference = mx.stack([mx.square(a - b).sum() for a, b in pairs]).sum()
    size = mx.stack([mx.square(b).sum() for _, b in pairs]).sum()
    return float(mx.maximum(mx.sqrt(difference / size), mx.abs(found.loss / expected.loss - 1)))


@contextmanager
def _training_without_dropout(model: nn.Module) -> Iterator[None]:
    """In evaluation mode some layers take kernels that have no gradient, so stay out of it."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module._training = not isinstance(module, nn.Dropout)
    try:
        yield
    finally:
        for module, training in modes:
            module._training = training
