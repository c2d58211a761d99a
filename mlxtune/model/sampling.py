"""Sample from a model as it stands, with mlx-lm's batch generator."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.sample_utils import make_sampler

from mlxtune.engine import Engine, WeightLoader
from mlxtune.engine.patches import intercept, original
from mlxtune.errors import InputError
from mlxtune.rows import Example

_COPIES = 2  # mlx-lm copies the caches whenever a sequence joins or leaves the batch.
_BYTES_FOR_A_LOGIT = 32  # In float32, and sorted for top-p.

Stops = list[list[int]]
"""The runs of tokens that end an answer."""


class Sample(Example):
    """A prompt with what the model wrote after it. Only the sampled tokens have the weight 1.

    `text` is the answer alone. If `finish_reason` is `stop`, the last token is the one at which the
    model stopped, and is not part of `text`. Otherwise it is `length`.
    """

    def __init__(self, prompt: list[int], answer: list[int], tokenizer: Any, stops: Stops) -> None:
        super().__init__(prompt + answer, np.arange(len(prompt) + len(answer)) >= len(prompt))
        stop = next((stop for stop in stops if answer[-len(stop) :] == stop), [])
        self.finish_reason = "stop" if stop else "length"
        self.text: str = tokenizer.decode(answer[: len(answer) - len(stop)])

    def __repr__(self) -> str:
        return f"<Sample {self.text!r}>"


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 1), ("top_k", 0), ("seed", 0)):
            if (
                not isinstance(value := getattr(self, name), Integral)
                or not least <= int(value) < 2**63
            ):
                raise InputError(f"{name} is {value!r}, but should be a whole number from {least}.")
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature is {self.temperature!r}, but should be 0 or more.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p!r}, but should be above 0 and at most 1.")

    def run(
        self,
        model: nn.Module,
        stops: Stops,
        prompts: list[list[int]],
        max_tokens: list[int],
        at_once: int,
        tile_tokens: int,
    ) -> Iterator[list[list[int]]]:
        """Yields all the answers so far, each time that they have grown.

        It decodes up to `at_once` sequences together, and reads prompts a tile at a time.
        """
        mx.random.seed(int(self.seed))
        generator = BatchGenerator(
            model,
            stop_tokens=stops,
            sampler=make_sampler(float(self.temperature), self.top_p, top_k=self.top_k),
            completion_batch_size=at_once,
            prefill_batch_size=max(1, min(at_once, tile_tokens // max(map(len, prompts)))),
            prefill_step_size=tile_tokens,
            stream=mx.default_stream(mx.default_device()),
        )
        generator.close()  # This only puts back the wired limit, which the generator has raised.
        answers: dict[int, list[int]] = {uid: [] for uid in generator.insert(prompts, max_tokens)}
        while tokens := [(each.uid, each.token) for each in generator.next_generated()]:
            for uid, token in tokens:
                answers[uid].append(token)
            yield list(answers.values())


@dataclass(frozen=True)
class SequenceCost:
    """What each sequence adds to the memory of a batch that is being decoded."""

    fixed_bytes: int
    bytes_for_a_token: int

    @classmethod
    def of(cls, model: nn.Module) -> "SequenceCost":
        """From the shapes in two graphs that are never evaluated. A cache grows in steps."""
        sizes, step = [], KVCache.step
        for tokens in (step, 2 * step):
            cache = make_prompt_cache(model)
            logits = model(mx.ones((1, tokens), mx.int32), cache=cache)
            states = (value for _, value in tree_flatten([layer.state for layer in cache]))
            sizes.append(_COPIES * sum(x.nbytes for x in states if isinstance(x, mx.array)))
        return cls(sizes[0] + _BYTES_FOR_A_LOGIT * logits.shape[-1], (sizes[1] - sizes[0]) // step)

    def at(self, length: int) -> int:
        return self.fixed_bytes + self.bytes_for_a_token * length


@contextmanager
def block_by_block(engine: Engine, loader: WeightLoader) -> Iterator[None]:
    """Finish each block before the next begins, where that frees a prompt's arrays or weights."""
    blocks = list(engine.model.layers)
    following = dict(zip(map(id, blocks), [*blocks[1:], None], strict=True))

    def run_model(model: nn.Module, tokens: mx.array, **options: Any) -> mx.array:
        is_paced = loader.streamed or tokens.shape[1] > 1
        loader.release()
        loader.need(None)
        with intercept(blocks * is_paced, run_block):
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
