"""How tokens are drawn, and what sampling may use."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.sample_utils import apply_top_k, apply_top_p

from mlxtune.engine import Engine, WeightLoader
from mlxtune.engine.patches import intercept, original
from mlxtune.errors import InputError
from mlxtune.generation.turn import Turn


@dataclass(frozen=True)
class Allowance:
    """What sampling may use: so many `sequences` at once, with caches of so many `bytes` in all.

    It holds for sequences up to this `length`, whose prompts are read `tile_tokens` at a time.
    """

    sequences: int
    bytes: int
    length: int
    tile_tokens: int


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. If the prompts are a share of a batch, `numbers` are their places.

    An answer also ends once its text contains one of the `stop` strings.
    """

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    numbers: Sequence[int] = ()
    stop: Sequence[str] = ()
    with_logprobs: bool = True

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 1), ("top_k", 0), ("seed", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) < 2**63:
                raise InputError(f"{name} is {value!r}, but should be a whole number from {least}.")
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature is {self.temperature!r}, but should be 0 or more.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p!r}, but should be above 0 and at most 1.")
        if not isinstance(self.stop, list | tuple) or not all(
            isinstance(text, str) and text for text in self.stop
        ):
            raise InputError(
                f"stop is {self.stop!r}, but should be a string or a list of strings, none of"
                " them empty."
            )

    def draw(self, logits: mx.array, turns: Sequence[Turn]) -> tuple[mx.array, mx.array]:
        """Return a token for each line, and its log-probability or else 0."""
        scaled = logits.astype(mx.float32)
        if self.temperature:
            scaled = scaled / self.temperature
            tokens = self._draw(scaled, turns)
        else:
            tokens = logits.argmax(axis=-1)
        if not self.with_logprobs:
            return tokens, mx.zeros(len(turns))
        chosen = mx.take_along_axis(scaled, tokens[:, None], axis=-1)[:, 0]
        return tokens, chosen - mx.logsumexp(scaled, axis=-1)

    def _draw(self, logits: mx.array, turns: Sequence[Turn]) -> mx.array:
        """Draw a token for each line, by the Gumbel-max trick.

        It chooses a block of tokens first, and then a token within the block. That is exact, and
        takes far fewer random numbers than there are tokens.
        """
        lines, width = logits.shape
        if 0 < self.top_k < width:
            logits = apply_top_k(logits, self.top_k)
        if self.top_p < 1:
            logits = apply_top_p(logits - mx.logsumexp(logits, axis=-1, keepdims=True), self.top_p)
        side = math.isqrt(width - 1) + 1
        logits = mx.pad(logits, [(0, 0), (0, side * side - width)], constant_values=-math.inf)
        blocks = mx.maximum(logits, mx.finfo(mx.float32).min).reshape(lines, side, side)
        gumbels = np.stack([turn.gumbels((2, side)) for turn in turns], axis=1)
        block_noise, token_noise = mx.array(gumbels)
        block = (mx.logsumexp(blocks, axis=-1) + block_noise).argmax(axis=-1)
        return side * block + (blocks[mx.arange(lines), block] + token_noise).argmax(axis=-1)


@contextmanager
def block_by_block(engine: Engine, loader: WeightLoader) -> Iterator[None]:
    """Finish each block before the next begins, where that frees a prompt's arrays or weights."""
    blocks = list(engine.model.layers)
    following = dict(zip(map(id, blocks), [*blocks[1:], None], strict=True))

    def run_model(model: nn.Module, tokens: mx.array, **options: Any) -> mx.array:
        is_paced = loader.streamed or tokens.shape[1] > 1
        loader.release()
        loader.need(None)
        with intercept(blocks if is_paced else [], run_block):
            return original(model, tokens, **options)

    def run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mx.eval([arg for arg in args if isinstance(arg, mx.array)])  # Frees the block below.
        loader.need(block, following[id(block)])
        output = original(block, *args, **kwargs)
        if following[id(block)] is None:
            loader.need(None)
        return output

    with ExitStack() as stack:
        stack.callback(engine.whole_loader.release)  # This raises if a file has changed.
        stack.callback(engine.whole_loader.drop)
        stack.enter_context(intercept([engine.model], run_model))
        yield
