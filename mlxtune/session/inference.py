"""Use the model between steps: score given tokens, or sample new ones, within the budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.given import BatchReader
from mlxtune.errors import InputError
from mlxtune.generation.sampler import Sample, Sampling, block_by_block
from mlxtune.model.attach import switched_off
from mlxtune.plan.guard import Guard
from mlxtune.session.loss_runner import LossRunner


def logprobs(
    rows: Sequence[Any], adapter: bool, reader: BatchReader, policy: LossRunner, guard: Guard
) -> list[mx.array]:
    examples, parameters = reader.examples(rows), policy.engine.split.parameters
    if not adapter and parameters and not switched_off(policy.engine.model):
        raise InputError("adapter=False needs adapters, and fine_tune_type: full has none.")
    with _leaving_no_trace(guard), parameters.restored():
        guard.admit(examples, trains=False)
        parameters.put({} if adapter else switched_off(policy.engine.model))
        for attempt in guard.attempts():
            with attempt as plan:
                found = policy.logprobs(examples, plan)
    return [mx.array(line) for line in found]


def generate(
    tokens: list[list[int]],
    sampling: Sampling,
    encoder: Encoder,
    policy: LossRunner,
    guard: Guard,
    watch: Callable[[list[list[int]]], object] = len,
) -> list[Sample]:
    """`watch` is shown the answers as they grow."""
    engine, stops = policy.engine, encoder.stops
    lengths = [min(encoder.limit - len(prompt), sampling.max_tokens) for prompt in tokens]
    longest = max(len(prompt) + length for prompt, length in zip(tokens, lengths, strict=True))
    policy.set_mode(training=False)
    with _leaving_no_trace(guard):
        for attempt in guard.sampling_attempts(len(tokens), longest):
            with attempt as (at_once, loader), block_by_block(engine, loader):
                sizes = lengths, at_once, guard.plan.tile_tokens
                for answers in sampling.run(engine.model, stops, tokens, *sizes):
                    watch(answers)
    return [Sample(*pair, encoder.tokenizer, stops) for pair in zip(tokens, answers, strict=True)]


@contextmanager
def _leaving_no_trace(guard: Guard) -> Iterator[None]:
    """MLX's limits are put back afterwards, and its random stream goes on where it was."""
    high, low = mx.random.state[0].tolist()  # type: ignore[index]
    try:
        with guard.limits():
            yield
    finally:
        mx.random.seed(high << 32 | low)  # A key is its seed, in two halves.
