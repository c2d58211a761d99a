"""Sample from a model as it stands, on mlx-lm's batched caches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.sample_utils import apply_top_k, apply_top_p

from mlxtune.engine import Engine, WeightLoader
from mlxtune.engine.modality import ImageInputs, modality_of
from mlxtune.engine.patches import intercept, original
from mlxtune.errors import InputError, MlxtuneError
from mlxtune.generation import prefill
from mlxtune.generation.conversation_cache import ConversationCache
from mlxtune.generation.sample import Stops, stop_at_end

_COPIES = 2  # The caches are copied whenever they grow, or a sequence leaves the batch.
_BYTES_FOR_A_LOGIT = 32  # In float32, and sorted for top-p.


@dataclass(frozen=True)
class BatchLimits:
    """How many `sequences` are decoded together, and how many prompt tokens are read at once."""

    sequences: int
    tile_tokens: int


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. If the prompts are a share of a batch, `numbers` are their places."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    numbers: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 1), ("top_k", 0), ("seed", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) < 2**63:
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
        limits: BatchLimits,
        logprobs: list[list[float]] | None = None,
    ) -> Iterator[list[list[int]]]:
        """Yield all the answers so far, each time that they have grown, and fill `logprobs`.

        Each sequence has random numbers of its own, so its answer does not depend on which others
        are in its batch.
        """
        requests = self._requests(model, prompts, max_tokens)
        answers = [request.answer for request in requests]
        if logprobs is not None:
            logprobs[:] = [request.logprobs for request in requests]
        for start in range(0, len(requests), limits.sequences):
            together = requests[start : start + limits.sequences]
            for decoder in self._decoders(model, together, limits.tile_tokens):
                for _ in decoder.steps(stops):
                    yield answers

    def run_turn(
        self, kept: ConversationCache, stops: Stops, prompt: list[int], most: int, tile_tokens: int
    ) -> Iterator[list[list[int]]]:
        """Do as `run` does for one prompt and at `most` so many tokens, from a `kept` cache."""
        [request] = self._requests(kept.model, [prompt], [most])
        cache = kept.take(prompt[:-1], tile_tokens)
        # The decoder empties its list when it is done.
        for _ in _Decoder(kept.model, list(cache), [request], self._scored).steps(stops):
            yield [request.answer]
        kept.keep(cache, prompt + request.answer[: most - 1])  # No token follows the last allowed.

    def _requests(
        self, model: nn.Module, prompts: list[list[int]], max_tokens: list[int]
    ) -> list["_Request"]:
        numbers = self.numbers or range(len(prompts))
        last_tokens = ((np.array([prompt]), 1) for prompt in prompts)
        image_inputs = modality_of(model).inputs_at(last_tokens)
        return [
            _Request(
                prompt,
                max_tokens[index],
                noise=np.random.default_rng([self.seed, numbers[index]]),
                images=image_inputs[index] if image_inputs else None,
            )
            for index, prompt in enumerate(prompts)
        ]

    def _decoders(
        self, model: nn.Module, requests: list["_Request"], tile_tokens: int
    ) -> Iterator["_Decoder"]:
        """Yield one decoder for all the requests, or one for each if the model takes no batch."""
        starts = [request.prompt[:-1] for request in requests]
        try:
            decoder = _Decoder(
                model, prefill.read_batch(model, starts, tile_tokens), requests, self._scored
            )
        except MlxtuneError:
            raise
        except (ValueError, TypeError):
            # Some models have caches that cannot be joined, or take one offset for all lines.
            # An error with another cause comes again below, and is raised there.
            pass
        else:
            yield decoder
            return
        for request, start in zip(requests, starts, strict=True):
            cache = prefill.read_one(model, start, tile_tokens)
            yield _Decoder(model, cache, [request], self._scored)

    def _scored(
        self, logits: mx.array, noises: Sequence[np.random.Generator]
    ) -> tuple[mx.array, mx.array]:
        """Draw a token for each line, and return them with their log-probabilities."""
        tokens = self._draw(logits, noises)
        logits = logits.astype(mx.float32) / (self.temperature or 1)
        chosen = mx.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
        return tokens, chosen - mx.logsumexp(logits, axis=-1)

    def _draw(self, logits: mx.array, noises: Sequence[np.random.Generator]) -> mx.array:
        """Draw a token for each line, by the Gumbel-max trick.

        It chooses a block of tokens first, and then a token within the block. That is exact, and
        takes far fewer random numbers than there are tokens.
        """
        if not self.temperature:
            return logits.argmax(axis=-1)
        lines, width = logits.shape
        logits = logits.astype(mx.float32) / self.temperature
        if 0 < self.top_k < width:
            logits = apply_top_k(logits, self.top_k)
        if self.top_p < 1:
            logits = apply_top_p(logits - mx.logsumexp(logits, axis=-1, keepdims=True), self.top_p)
        side = math.isqrt(width - 1) + 1
        logits = mx.pad(logits, [(0, 0), (0, side * side - width)], constant_values=-math.inf)
        blocks = mx.maximum(logits, mx.finfo(mx.float32).min).reshape(lines, side, side)
        gumbels = np.stack([noise.gumbel(size=(2, side)) for noise in noises], axis=1)
        block_noise, token_noise = mx.array(gumbels)
        block = (mx.logsumexp(blocks, axis=-1) + block_noise).argmax(axis=-1)
        return side * block + (blocks[mx.arange(lines), block] + token_noise).argmax(axis=-1)


@dataclass
class _Request:
    """A prompt and its growing answer.

    `images` is how the model is given the prompt's last token, and so each later one.
    """

    prompt: list[int]
    max_tokens: int
    noise: np.random.Generator
    images: ImageInputs | None
    answer: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def goes_on(self, stops: Stops) -> bool:
        return len(self.answer) < self.max_tokens and not stop_at_end(self.answer, stops)


class _Decoder:
    """Extends the answers of a batch. The `cache` has each prompt but for its last token.

    It is always one token ahead, so that the device works while Python reads the last token.
    """

    def __init__(
        self,
        model: nn.Module,
        cache: prefill.Cache,
        requests: list[_Request],
        draw: Callable[[mx.array, Sequence[np.random.Generator]], tuple[mx.array, mx.array]],
    ) -> None:
        self._model = model
        self._cache = cache
        self._active = requests
        self._draw = draw
        self._upcoming = self._next_tokens(mx.array([request.prompt[-1] for request in requests]))

    def steps(self, stops: Stops) -> Iterator[None]:
        """Add a token to each unfinished answer and yield, until all are finished."""
        while self._active:
            drawn, logprobs = self._upcoming
            if any(len(request.answer) + 1 < request.max_tokens for request in self._active):
                self._upcoming = self._next_tokens(drawn)
            for request, token in zip(self._active, np.array(drawn).tolist(), strict=True):
                request.answer.append(token)
            for request, logprob in zip(self._active, np.array(logprobs).tolist(), strict=True):
                request.logprobs.append(logprob)
            yield
            self._drop_finished(stops)
        self._cache.clear()

    def _next_tokens(self, tokens: mx.array) -> tuple[mx.array, mx.array]:
        """Start drawing the token that follows each of these."""
        images = [request.images for request in self._active if request.images]
        inputs = {"images": ImageInputs.of_texts(images)} if images else {}
        logits = self._model(tokens[:, None], cache=self._cache, **inputs)[:, -1]
        drawn = self._draw(logits, [request.noise for request in self._active])
        mx.async_eval(drawn)
        return drawn

    def _drop_finished(self, stops: Stops) -> None:
        kept = [line for line, request in enumerate(self._active) if request.goes_on(stops)]
        if 0 < len(kept) < len(self._active):
            drawn, logprobs = self._upcoming
            self._upcoming = drawn[mx.array(kept)], logprobs[mx.array(kept)]
            for layer in self._cache:
                layer.filter(kept)
        self._active = [self._active[line] for line in kept]


@dataclass(frozen=True)
class SequenceCost:
    """What each sequence adds to the memory of a batch that is being decoded."""

    fixed_bytes: int
    bytes_for_a_token: int

    @classmethod
    def of(cls, model: nn.Module) -> "SequenceCost":
        """Work it out from the shapes in two graphs that are never evaluated."""
        step = KVCache.step  # A cache grows by so many tokens at a time.
        sizes = []
        for tokens in (step, 2 * step):
            cache = make_prompt_cache(model)
            logits = model(mx.ones((1, tokens), mx.int32), cache=cache)
            states = tree_flatten([layer.state for layer in cache])
            cache_bytes = sum(state.nbytes for _, state in states if isinstance(state, mx.array))
            sizes.append(_COPIES * cache_bytes)
        return cls(
            fixed_bytes=sizes[0] + _BYTES_FOR_A_LOGIT * logits.shape[-1],
            bytes_for_a_token=(sizes[1] - sizes[0]) // step,
        )

    def at(self, length: int) -> int:
        """Return the bytes for a sequence of this length."""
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
