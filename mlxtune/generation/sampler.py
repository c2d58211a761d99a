"""Sample from a model as it stands, on mlx-lm's batched caches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.sample_utils import apply_top_k, apply_top_p

from mlxtune.engine import Engine, WeightLoader
from mlxtune.engine.modality import ImageInputs
from mlxtune.engine.patches import intercept, original
from mlxtune.errors import InputError
from mlxtune.generation import prefill
from mlxtune.generation.replies import Reply, opening, parse_reply
from mlxtune.generation.tool_calls import Tools
from mlxtune.image_tokens import is_image
from mlxtune.rows import Example

_COPIES = 2  # The caches are copied whenever they grow, or a sequence leaves the batch.
_BYTES_FOR_A_LOGIT = 32  # In float32, and sorted for top-p.
_OPENING_TOKENS = 64  # How far back in a prompt a thought or a header may have been opened.

Stops = list[list[int]]
"""The runs of tokens that end an answer."""


class Sample(Example):
    """A prompt with what the model wrote after it. Only the sampled tokens have the weight 1.

    `text` is the answer alone. If `finish_reason` is `stop`, the last token is the one at which the
    model stopped, and is not part of `text`. Otherwise it is `length`. `plain_text` leaves
    out special tokens too. `message` is the answer as a chat's message.
    """

    def __init__(self, prompt: list[int], answer: list[int], tokenizer: Any, stops: Stops) -> None:
        super().__init__(prompt + answer, np.arange(len(prompt) + len(answer)) >= len(prompt))
        stop = next((stop for stop in stops if answer[-len(stop) :] == stop), [])
        self.finish_reason = "stop" if stop else "length"
        self.text: str = tokenizer.decode(said := answer[: len(answer) - len(stop)])
        self.plain_text: str = tokenizer.decode(said, skip_special_tokens=True)
        self._opening = opening_of(prompt, tokenizer)
        self._special_tokens = []
        if self.text != self.plain_text:
            hidden = (t for t in set(said) if not tokenizer.decode([t], skip_special_tokens=True))
            self._special_tokens = sorted(tokenizer.decode([token]) for token in hidden)

    @property
    def message(self) -> dict[str, Any]:
        """The `role` and `content`, and any `reasoning_content` and `tool_calls`."""
        return self.as_message(tools=None)

    def as_message(self, tools: Tools) -> dict[str, Any]:
        """Returns a new `message`, in which the arguments of calls have the types of the tools."""
        reply = self.reply(tools)
        message: dict[str, Any] = {"role": "assistant", "content": self.plain(reply.content)}
        if reply.reasoning:
            message["reasoning_content"] = self.plain(reply.reasoning)
        if reply.calls:
            message["tool_calls"] = [{"type": "function", "function": vars(c)} for c in reply.calls]
        return message

    def reply(self, tools: Tools = None) -> Reply:
        """Returns the parts of `text`, with any special tokens that are not tags left in them."""
        return parse_reply(self._opening + self.text, tools, is_cut=self.finish_reason == "length")

    def plain(self, part: str) -> str:
        """Returns a part of `text` without special tokens."""
        if part == self.text:
            return self.plain_text
        for token in self._special_tokens:
            part = part.replace(token, "")
        return part

    def __repr__(self) -> str:
        return f"<Sample {self.text!r}>"


def opening_of(prompt: list[int], tokenizer: Any) -> str:
    """Returns the tag or the header with which a prompt has begun its answer, if it has."""
    end = np.array(prompt[-_OPENING_TOKENS:], np.int64)
    return opening(tokenizer.decode(end[~is_image(end)].tolist()))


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

        It decodes up to `at_once` sequences together. Each has random numbers of its own, so its
        answer does not depend on which others are in the batch.
        """
        answers = [list[int]() for _ in prompts]
        noises = [
            np.random.default_rng([self.seed, n]) for n in self.numbers or range(len(prompts))
        ]

        image_inputs = prefill.after(model, prompts)

        def step(tokens: mx.array) -> mx.array:
            seen = (
                {"images": ImageInputs.of_texts([image_inputs[n] for n in active])}
                if image_inputs
                else {}
            )
            logits = model(tokens[:, None], cache=cache, **seen)[:, -1]
            mx.async_eval(drawn := self._draw(logits, [noises[n] for n in active]))
            return drawn

        def goes_on(n: int) -> bool:
            has_stopped = any(answers[n][-len(stop) :] == stop for stop in stops)
            return len(answers[n]) < max_tokens[n] and not has_stopped

        for start in range(0, len(prompts), at_once):
            active = list(range(len(prompts)))[start : start + at_once]
            cache = prefill.prefilled(model, [prompts[n][:-1] for n in active], tile_tokens)
            upcoming = step(mx.array([prompts[n][-1] for n in active]))
            while active:
                drawn = upcoming
                if any(len(answers[n]) + 1 < max_tokens[n] for n in active):
                    upcoming = step(drawn)  # The device works on this while Python reads the last.
                for n, token in zip(active, np.array(drawn).tolist(), strict=True):
                    answers[n].append(token)
                yield answers
                kept = [line for line, n in enumerate(active) if goes_on(n)]
                if 0 < len(kept) < len(active):
                    upcoming = upcoming[mx.array(kept)]
                    for layer in cache:
                        layer.filter(kept)
                active = [active[line] for line in kept]
            cache.clear()

    def _draw(self, logits: mx.array, noises: Sequence[np.random.Generator]) -> mx.array:
        """By the Gumbel-max trick, first among blocks of tokens and then within the block.

        That is exact, and takes far fewer random numbers than there are tokens.
        """
        if not self.temperature:
            return logits.argmax(axis=-1)
        logits, (lines, width) = logits.astype(mx.float32) / self.temperature, logits.shape
        if 0 < self.top_k < width:
            logits = apply_top_k(logits, self.top_k)
        if self.top_p < 1:
            logits = apply_top_p(logits - mx.logsumexp(logits, axis=-1, keepdims=True), self.top_p)
        side = math.isqrt(width - 1) + 1
        logits = mx.pad(logits, [(0, 0), (0, side * side - width)], constant_values=-math.inf)
        blocks = mx.maximum(logits, mx.finfo(mx.float32).min).reshape(lines, side, side)
        outer, inner = mx.array(np.stack([each.gumbel(size=(2, side)) for each in noises], axis=1))
        chosen = (mx.logsumexp(blocks, axis=-1) + outer).argmax(axis=-1)
        return side * chosen + (blocks[mx.arange(lines), chosen] + inner).argmax(axis=-1)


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
