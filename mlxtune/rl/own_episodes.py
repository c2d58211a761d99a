"""Episodes that a program has played and rewarded itself, for `Trainer.step`."""

import math
import reprlib
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from mlxtune.agents.episode import joined
from mlxtune.data.batch_reader import BatchReader
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from mlxtune.image_tokens import is_image
from mlxtune.rl.groups import Group, Scored
from mlxtune.rows import Example


def own_groups(
    episodes: Sequence[Any], rewards: Any, size: int, reader: BatchReader
) -> list[Group]:
    """Check the episodes and their rewards, and make a group of each `size` in a row."""
    if not episodes or len(episodes) % size:
        raise InputError(
            f"There are {len(episodes):,} episodes, but each prompt has a group of"
            f" num_generations, which is {size}. Pass whole groups, one after the other."
        )
    rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    if not isinstance(rewards, list | tuple) or len(rewards) != len(episodes):
        raise InputError(
            f"rewards is {reprlib.repr(rewards)}, but should be a list with a number or None for"
            f" each of the {len(episodes):,} episodes."
        )
    scored = [
        _scored(_turns(episode, index, reader), _reward(reward, index), reader.encoder.tokenizer)
        for index, (episode, reward) in enumerate(zip(episodes, rewards, strict=True))
    ]
    return [
        Group(
            f"rows[{start}:{start + size}]",
            scored[start].record["messages"][0]["content"],
            scored[start : start + size],
        )
        for start in range(0, len(scored), size)
    ]


def _turns(episode: Any, index: int, reader: BatchReader) -> list[Example]:
    turns = list(episode) if isinstance(episode, list | tuple) else [episode]
    if not turns or not all(isinstance(turn, Example) for turn in turns):
        raise InputError(
            f"rows[{index}] is {reprlib.repr(episode)}. With rewards, a row is an episode: a sample"
            " from generate, an Example, or a list with one of those for each turn."
        )
    for turn in turns:
        if turn.extras or not turn.weights.any() or not np.isin(turn.weights, (0, 1)).all():
            raise InputError(
                f"rows[{index}] should have no extras, the weight 1 for each token that the model"
                " wrote, and 0 for the others. For other weights, pass an Objective of your own."
            )
        reader.check_example(turn, f"rows[{index}]")
    return turns


def _reward(reward: Any, index: int) -> float:
    if reward is None:
        return math.nan
    if not isinstance(reward, Real | np.bool_) or not math.isfinite(reward):
        raise InputError(
            f"rewards[{index}] is {reprlib.repr(reward)}, but should be a finite number, or None"
            " for an episode that cannot be judged."
        )
    return float(reward)


def _scored(turns: list[Example], reward: float, tokenizer: Any) -> Scored:
    examples = joined(turns)
    messages = [message for example in examples for message in _as_messages(example, tokenizer)]
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    is_truncated = any(
        isinstance(turn, Sample) and turn.finish_reason == "length" for turn in turns
    )
    record = {
        "messages": messages,
        "prompt_messages": 1,
        "extra": {},
        "finish_reason": "length" if is_truncated else "stop",
        "turns": len(answers),
        "calls": 0,
        "failed_calls": 0,
    }
    return Scored(examples, [reward], record, "\n".join(answers), is_truncated)


def _as_messages(example: Example, tokenizer: Any) -> list[dict[str, str]]:
    """Only tokens are known, so what the model wrote is the assistant's and the rest the user's."""
    edges = np.flatnonzero(np.diff(example.weights)) + 1
    runs = zip(np.split(example.tokens, edges), np.split(example.weights, edges), strict=True)
    return [
        {
            "role": "assistant" if weights[0] else "user",
            "content": tokenizer.decode(tokens[~is_image(tokens)].tolist()),
        }
        for tokens, weights in runs
    ]
