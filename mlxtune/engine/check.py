"""Find out how finely a model can be cut, by comparing a tiny step with plain autodiff."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune import notices
from mlxtune.device import failures
from mlxtune.engine.kernels import training
from mlxtune.engine.layout import arrange
from mlxtune.engine.modality import modality_of
from mlxtune.engine.schedule import Plan
from mlxtune.engine.split import Split
from mlxtune.engine.state import UnsupportedError
from mlxtune.engine.step import Engine, Gradient, Support
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.engine.traversal import NotStreamableError, WeightLoader
from mlxtune.engine.trees import trainable
from mlxtune.errors import InputError, MlxtuneError, first_line

# Modules of mlx_lm.models that the tests prove across every window and tile boundary.
PROVEN = frozenset(
    {
        "deepseek_v3",
        "gemma2",
        "gemma3",
        "gemma3_text",
        "gemma4",
        "gemma4_text",
        "glm4_moe",
        "gpt2",
        "gpt_oss",
        "granite",
        "granitemoehybrid",
        "lfm2",
        "llama",
        "mamba2",
        "ministral3",
        "mistral3",
        "nemotron_h",
        "phi3",
        "pixtral",
        "qwen2",
        "qwen2_moe",
        "qwen2_vl",
        "qwen3",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_moe",
        "qwen3_next",
        "qwen3_vl",
        "qwen3_vl_moe",
    }
)

# In float32 the check finds these wrong in tiles, by less than half precision's rounding may hide.
_SLIGHTLY_WRONG_IN_TILES = frozenset({"plamo3"})

# How far rounding may move the gradient, by the coarsest type among a model's weights.
_TOLERANCES = {mx.bfloat16: 0.1, mx.float16: 0.025}
_FLOAT32_TOLERANCE = 1e-3

_CONSEQUENCE = {
    Support.BLOCKS: "Each block runs on whole rows, so long rows need more memory.",
    Support.WHOLE: "It trains by plain autodiff, with no saving in memory.",
}


def engine_for(model: nn.Module, loader: WeightLoader | None = None, quiet: bool = False) -> Engine:
    """Make the leanest engine that gives this model's exact gradients. Attach adapters first."""
    support, reason = support_of(model, loader)
    if support is not Support.TILES and not quiet:
        name = modality_of(model).family
        notices.warn("no-tiles", f"{name} cannot run in tiles: {reason}. {_CONSEQUENCE[support]}")
    return Engine(model, support, loader)


def support_of(model: nn.Module, loader: WeightLoader | None) -> tuple[Support, str]:
    """Return what `check` would, without running it for a model that the tests prove."""
    is_proven = modality_of(model).prove(PROVEN)
    if _stem_feeds_blocks(model):
        if loader:
            raise NotStreamableError("its embedding or head has adapters")
    elif is_proven:
        return Support.TILES, ""
    return check(model, loader)


def check(model: nn.Module, loader: WeightLoader | None = None) -> tuple[Support, str]:
    """Return the finest support that matches plain autodiff, and why a finer one does not.

    Plain autodiff would load all weights that a `loader` streams, so whole blocks stand in for it.
    """
    # Two rows that part ways, with untrained positions, so that every saving is put to the test.
    tokens = np.random.default_rng(0).integers(1, 30, (2, 3 * MIN_WIDTH + 1))
    tokens[1, : 2 * MIN_WIDTH + 1] = tokens[0, : 2 * MIN_WIDTH + 1]
    trained = [np.arange(tokens.shape[1]) % 3 == 2] * 2
    parameters = tree_flatten(model.parameters())
    tolerance = max(_TOLERANCES.get(value.dtype, _FLOAT32_TOLERANCE) for _, value in parameters)
    is_suspect = type(model).__module__.rpartition(".")[2] in _SLIGHTLY_WRONG_IN_TILES
    plainest = Support.BLOCKS if loader else Support.WHOLE

    def run(support: Support) -> Gradient:
        engine = Engine(model, support, loader)
        batch = arrange(list(tokens), trained, tile_cost=0, share=support is Support.TILES)
        if not trainable(model):
            scores = engine.score(batch, MIN_WIDTH)
            return Gradient(scores.sum(), scores, {"sums": scores.sum(axis=1)})
        plan = Plan(recompute=True, tile_tokens=MIN_WIDTH)
        step = engine.step(batch, lambda scores: -scores.sum() / 2, plan)
        mx.synchronize()  # So that a failure is raised here, and does not pass for a difference.
        return step

    reason = ""
    # An M5 multiplies float32 in TF32, whose rounding alone comes near the tolerance.
    with training(model, dropout=False), mx.config.scoped_update(MLX_ENABLE_TF32=0):
        expected = _reference(partial(run, plainest), streamed=bool(loader))
        for support in (Support.TILES, Support.BLOCKS):
            try:
                error = _relative_error(run(support), expected)
            except Exception as failure:  # Model code may raise anything when taken apart.
                _raise_if_unrelated(failure)
                reason = _reason_for(failure)
            else:
                is_strict = is_suspect and support is Support.TILES
                if error <= (_FLOAT32_TOLERANCE if is_strict else tolerance):
                    return support, reason
                reason = "its gradients then differ from those of plain autodiff"
    return plainest, reason


def _stem_feeds_blocks(model: nn.Module) -> bool:
    """Tell whether a gradient may reach outer layers past the hidden state, as in gemma4."""
    split = Split(model)
    if not split.outer:
        return False
    try:
        _, calls = split.sample()
    except Exception as failure:
        _raise_if_unrelated(failure)
        return True
    return any(call.reads_stem for call in calls)


def _reference(run: Callable[[], Gradient], streamed: bool) -> Gradient:
    """Run the step that the others are compared with. If that fails, the model is refused."""
    try:
        step = run()
    except MlxtuneError:
        raise
    except Exception as failure:
        _raise_if_unrelated(failure)
        if streamed:
            raise NotStreamableError(_reason_for(failure)) from None
        raise InputError(
            f"MLX cannot train this model with these adapters: {first_line(failure)}. Name other"
            " layers in lora_parameters.keys, or choose another model."
        ) from None
    if streamed and not mx.isfinite(step.loss):
        raise NotStreamableError("its forward pass goes around its blocks")
    return step


def _raise_if_unrelated(failure: Exception) -> None:
    """Raise a failure of the device or of a file, which says nothing about the model."""
    is_ours = isinstance(failure, MlxtuneError) and not isinstance(failure, NotStreamableError)
    if is_ours or failures.recognize(failure):
        raise failure


def _reason_for(failure: Exception) -> str:
    if isinstance(failure, UnsupportedError):
        return str(failure)
    return f"its forward pass raised {type(failure).__name__} when taken apart"


def _relative_error(found: Gradient, expected: Gradient) -> float:
    """Return the relative error of the gradient or of the loss, whichever is larger.

    It is NaN, which passes no comparison, if the expected gradient is zero or not finite.
    """
    differences = (found.grads[name] - grad for name, grad in expected.grads.items())
    difference = mx.stack([mx.square(each).sum() for each in differences]).sum()
    size = mx.stack([mx.square(grad).sum() for grad in expected.grads.values()]).sum()
    return float(mx.maximum(mx.sqrt(difference / size), mx.abs(found.loss / expected.loss - 1)))
