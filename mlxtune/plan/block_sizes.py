"""What each block holds for a token, seen from a forward pass that is never evaluated."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta, ssm

from mlxtune.engine.activations import Activations, recipe_of
from mlxtune.engine.kernels import on_gpu
from mlxtune.engine.patches import intercept, original, swapped
from mlxtune.engine.state import KeysValues, Recurrent, UnsupportedError, blank_carriers
from mlxtune.engine.trees import trainable
from mlxtune.model.lora import Adapter

log = logging.getLogger(__name__)

_TOKENS = 64  # Enough for a mixture to sort its tokens by expert, as it does in training.
_FUSED_HEAD_DIMS = {64, 72, 80, 96, 128, 192, 256}
_FUSED_SCAN_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}


@dataclass
class BlockSizes:
    """One block. Sizes are bytes for one token."""

    hidden: float = 0
    saved: float = 0  # What the backward pass reads, apart from scores and a scan's states.
    unfused: float = 0  # The output of activation functions for which we have no gradient rule.
    keys_and_values: float = 0
    score: float = 0  # Attention's scores of one query for one key.
    has_fused_attention: bool = False
    window: int | None = None
    loop_state: float = 0  # The state of a scan that runs as a loop over tokens.
    chunk_score: float = 0  # Like `score`, for a scan that runs in chunks.
    has_fused_scan: bool = False
    seen: list[mx.array] = field(default_factory=list)

    def save(self, *arrays: mx.array, times: float = 1) -> None:
        self.saved += times * sum(array.nbytes for array in arrays) / _TOKENS


def anatomy_of(model: nn.Module) -> list[BlockSizes]:
    """Each block's. No weight is read, so the model may be one that has none."""
    blocks: list[BlockSizes] = []
    carriers = None
    with suppress(UnsupportedError):
        carriers = blank_carriers(model, 0)

    def enter(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        blocks.append(found := BlockSizes())
        given = [leaf for _, leaf in tree_flatten([args, kwargs])]
        with _observed(block, found):
            output = original(block, *args, **kwargs)
        found.hidden = tree_flatten([output])[0][1].nbytes / _TOKENS
        found.saved -= 2 * found.hidden  # The sums that the first norms read replace two outputs.
        for carrier in given:
            _note_state(carrier, found)
        found.seen.clear()
        return output

    def trace(tokens: mx.array) -> mx.array:
        with intercept(model.layers, enter), Activations(model).recomputed():
            model(tokens, cache=carriers)
        return tokens

    try:
        mx.vmap(trace)(mx.ones((1, 1, _TOKENS), mx.int32))  # In here an evaluation would raise.
    except Exception:  # Model code may raise anything when it cannot have values.
        log.warning("Some sizes are not known without the weights, so the estimate may be too low.")
    blocks = blocks or [BlockSizes()]
    return [blocks[min(index, len(blocks) - 1)] for index in range(len(model.layers))]


def _note_state(carrier: Any, found: BlockSizes) -> None:
    if isinstance(carrier, KeysValues):
        found.window = carrier.window
    elif isinstance(carrier, Recurrent) and not (found.has_fused_scan or found.chunk_score):
        states = [state for state in carrier.cache[1:] if state is not None]
        found.loop_state += sum(state.nbytes for state in states)  # The first is a convolution's.


@contextmanager
def _observed(block: nn.Module, found: BlockSizes) -> Iterator[None]:
    def layer(module: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        y = original(module, x, *args, **kwargs)
        outputs = y if isinstance(y, tuple | list) else [y]  # A router gives experts and weights.
        # A convolution is followed by a SiLU, and DoRA keeps an output to scale it.
        found.save(*outputs, times=2 if isinstance(module, nn.Conv1d) or "m" in module else 1)
        if isinstance(module, Adapter) and module.dropout._p_1 < 1:
            found.save(x, times=1 + 1 / x.itemsize)  # Its own copy, and the mask.
        elif trainable(module) and not recipe_of(x) and all(x is not s for s in found.seen):
            found.seen.append(x)
            found.save(x)
        return y

    def norm(x: mx.array, *_: Any, **__: Any) -> None:
        found.save(x, times=1 if on_gpu() or x.itemsize == 4 else 3)  # The CPU's needs float32.

    def gelu(x: mx.array) -> None:
        found.save(x)
        found.unfused += x.nbytes / _TOKENS

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> None:
        found.keys_and_values += (k.nbytes + v.nbytes) / _TOKENS
        found.score += q.shape[1] * q.itemsize
        is_plain = isinstance(options.get("mask"), str) and options.get("sinks") is None
        found.has_fused_attention = on_gpu() and is_plain and q.shape[3] in _FUSED_HEAD_DIMS

    def delta_rule(q: mx.array, k: mx.array, v: mx.array, *_: Any) -> None:
        found.save(q, k, v)
        is_usual = q.shape[3] == v.shape[3] == 128 and (q.shape[2], v.shape[2]) in _FUSED_SCAN_HEADS
        found.has_fused_scan = on_gpu() and is_usual

    def chunked_scan(x: mx.array, *_: Any, **__: Any) -> None:
        found.save(x, times=16 / x.itemsize)
        found.chunk_score += 4 * x.shape[2]

    adapted = {
        id(m) for a in block.modules() if isinstance(a, Adapter) for m in a.children().values()
    }
    layers = [m for m in block.modules() if _is_layer(m) and id(m) not in adapted]
    with ExitStack() as stack:
        stack.enter_context(intercept(layers, layer))
        for owner, name, note in (
            (mx.fast, "rms_norm", norm),
            (mx.fast, "layer_norm", norm),
            (mx.fast, "scaled_dot_product_attention", attention),
            (nn, "gelu_approx", gelu),
            (gated_delta, "gated_delta_ops", delta_rule),
            (ssm, "ssm_attn", chunked_scan),
        ):
            stack.enter_context(swapped(owner, name, _noting(note, getattr(owner, name))))
        yield


def _is_layer(module: nn.Module) -> bool:
    """Whether it is a product or a convolution, with or without an adapter."""
    weight = module.get("weight")
    is_product = isinstance(weight, mx.array) and weight.ndim > 1
    return isinstance(module, Adapter) or (is_product and not hasattr(module, "as_linear"))


def _noting(note: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return function(*args, **kwargs)

    return call
