"""What each block holds for a token, seen from a forward pass that is never evaluated."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta, ssm
from mlx_lm.models.switch_layers import SwiGLU

from mlxtune import notices
from mlxtune.device.backend import on_gpu
from mlxtune.engine import attention
from mlxtune.engine.activations import Activations
from mlxtune.engine.experts import base_of, layers_of
from mlxtune.engine.patches import intercept, original, swapped
from mlxtune.engine.recipes import recipe_of, recipes_for_norms
from mlxtune.engine.state import KeysValues, Recurrent, UnsupportedError, blank_carriers
from mlxtune.engine.trees import trainable
from mlxtune.model.lora import Adapter

_TOKENS = 64
_FUSED_SCAN_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}


@dataclass
class BlockSizes:
    """What one block holds, in bytes for one token."""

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
    expert_rows: float = 0  # A mixture's input, with a copy for each of the token's experts.
    expert_saved: float = 0  # The inputs of its activation function, which `saved` leaves out.
    has_swiglu_experts: bool = False  # For which we have a gradient rule.
    expert_parameters: int = 0  # How many of the experts' parameters train. It is not by token.


def block_sizes_of(model: nn.Module) -> list[BlockSizes]:
    """Find the sizes of each block. No weight is read, so the model may be one that has none."""
    blocks: list[BlockSizes] = []
    carriers = None
    with suppress(UnsupportedError):
        carriers = blank_carriers(model, 0)

    def run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        sizes = BlockSizes()
        blocks.append(sizes)
        arguments = [leaf for _, leaf in tree_flatten([args, kwargs])]
        with _Observer(sizes).watching(block):
            output = original(block, *args, **kwargs)
        _, hidden = tree_flatten([output])[0]
        sizes.hidden = hidden.nbytes / _TOKENS
        sizes.saved -= 2 * sizes.hidden  # The sums that the first norms read replace two outputs.
        for argument in arguments:
            _note_state(argument, sizes)
        return output

    def trace(tokens: mx.array) -> mx.array:
        recomputed = Activations(model).recomputed()
        with intercept(model.layers, run_block), recomputed, recipes_for_norms():
            model(tokens, cache=carriers)
        return tokens

    try:
        mx.vmap(trace)(mx.ones((1, 1, _TOKENS), mx.int32))  # In here an evaluation would raise.
    except Exception:  # Model code may raise anything when it cannot have values.
        notices.warn(
            "estimate-incomplete",
            "Some sizes are not known without the weights, so the estimate may be too low.",
        )
    # Blocks that the trace has not reached are taken to be like the last that it has.
    blocks = blocks or [BlockSizes()]
    return [blocks[min(index, len(blocks) - 1)] for index in range(len(model.layers))]


def _note_state(carrier: Any, sizes: BlockSizes) -> None:
    """Note attention's window or a scan's state, if this argument of a block carries either."""
    if isinstance(carrier, KeysValues):
        sizes.window = carrier.window
    elif isinstance(carrier, Recurrent) and not (sizes.has_fused_scan or sizes.chunk_score):
        states = [state for state in carrier.cache[1:] if state is not None]
        sizes.loop_state += sum(state.nbytes for state in states)  # The first is a convolution's.


class _Observer:
    """Adds to `sizes` what a block's layers and kernels would hold, as they are called."""

    def __init__(self, sizes: BlockSizes) -> None:
        self._sizes = sizes
        self._saved_inputs: list[mx.array] = []

    @contextmanager
    def watching(self, block: nn.Module) -> Iterator[None]:
        adapters = (module for module in block.modules() if isinstance(module, Adapter))
        wrapped = {id(child) for adapter in adapters for child in adapter.children().values()}
        mixtures = [module for module in block.modules() if layers_of(module)]
        layers = [each for each in block.modules() if _is_layer(each) and id(each) not in wrapped]
        with ExitStack() as stack:
            stack.enter_context(intercept(mixtures, self._run_mixture))
            stack.enter_context(intercept(layers, self._run_layer))
            attend = partial(attention.attend, mx.fast.scaled_dot_product_attention)
            stack.enter_context(swapped(mx.fast, "scaled_dot_product_attention", attend))
            for owner, name, note in (
                (mx.fast, "rms_norm", self._note_norm),
                (mx.fast, "layer_norm", self._note_norm),
                (mx.fast, "scaled_dot_product_attention", self._note_attention),
                (nn, "gelu_approx", self._note_gelu),
                (gated_delta, "gated_delta_ops", self._note_delta_rule),
                (ssm, "ssm_attn", self._note_chunked_scan),
            ):
                stack.enter_context(swapped(owner, name, _noting(note, getattr(owner, name))))
            yield

    def _save(self, *arrays: mx.array, times: float = 1) -> None:
        self._sizes.saved += times * sum(array.nbytes for array in arrays) / _TOKENS

    def _run_layer(self, module: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        y = original(module, x, *args, **kwargs)
        outputs = y if isinstance(y, tuple | list) else [y]  # A router gives experts and weights.
        # A convolution is followed by a SiLU, and DoRA keeps an output to scale it.
        is_dora = "m" in module
        self._save(*outputs, times=2 if isinstance(module, nn.Conv1d) or is_dora else 1)
        is_saved = any(x is each for each in self._saved_inputs)
        if isinstance(module, Adapter) and module.dropout._p_1 < 1:
            self._save(x, times=1 + 1 / x.itemsize)  # Its own copy, and the mask.
        elif trainable(module) and not recipe_of(x) and not is_saved:
            self._saved_inputs.append(x)
            self._save(x)
        return y

    def _run_mixture(self, module: nn.Module, x: mx.array, indices: mx.array) -> mx.array:
        """Note what `engine.experts` holds, and stand in for the outputs."""
        sizes = self._sizes
        first_layers = [base_of(layer) for layer in layers_of(module)[:-1]]
        outputs = mx.zeros((*indices.shape, x.shape[-1]), x.dtype)
        widths = sum(layer.output_dims for layer in first_layers)
        sizes.expert_rows += outputs.nbytes / _TOKENS
        sizes.expert_saved += indices.size * widths * x.itemsize / _TOKENS
        sizes.has_swiglu_experts = isinstance(module.activation, SwiGLU)
        sizes.expert_parameters += sum(value.size for value in trainable(module).values())
        self._save(x)  # In place of the mixture's output, which a dense layer would have saved.
        return outputs

    def _note_norm(self, x: mx.array, *_: Any, **__: Any) -> None:
        self._save(x, times=1 if on_gpu() or x.itemsize == 4 else 3)  # The CPU's needs float32.

    def _note_gelu(self, x: mx.array) -> None:
        self._sizes.unfused += x.nbytes / _TOKENS

    def _note_attention(self, q: mx.array, k: mx.array, v: mx.array, **options: Any) -> None:
        heads, head_size = q.shape[1], q.shape[3]
        self._sizes.keys_and_values += (k.nbytes + v.nbytes) / _TOKENS
        self._sizes.score += heads * q.itemsize
        mask = options.get("mask")
        known = attention.causal_mask_of(mask)
        is_causal = isinstance(mask, str) or bool(known and known.window)
        if options.get("sinks") is None:
            has_kernel = head_size in attention.FUSED_HEAD_DIMS
        else:
            has_kernel = attention.has_room_for_sinks(q, v)
            if has_kernel:  # These are widened. So is the output, of which the model takes a copy.
                self._save(q, k, v, q, times=attention.SINK_DIMS / head_size)
                self._save(q)
        self._sizes.has_fused_attention = on_gpu() and is_causal and has_kernel

    def _note_delta_rule(self, q: mx.array, k: mx.array, v: mx.array, *_: Any) -> None:
        self._save(q, k, v)
        is_usual = q.shape[3] == v.shape[3] == 128 and (q.shape[2], v.shape[2]) in _FUSED_SCAN_HEADS
        self._sizes.has_fused_scan = on_gpu() and is_usual

    def _note_chunked_scan(self, x: mx.array, *_: Any, **__: Any) -> None:
        self._save(x, times=16 / x.itemsize)
        self._sizes.chunk_score += 4 * x.shape[2]


def _is_layer(module: nn.Module) -> bool:
    """Tell whether a module is a matrix product or a convolution, with or without an adapter."""
    weight = module.get("weight")
    is_product = isinstance(weight, mx.array) and weight.ndim > 1
    return isinstance(module, Adapter) or (is_product and not hasattr(module, "as_linear"))


def _noting(note: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, so that `note` sees the arguments of each call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return function(*args, **kwargs)

    return call
