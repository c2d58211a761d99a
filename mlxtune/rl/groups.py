"""Episodes with their scores, in groups that share a prompt, and what is reported of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mlxtune.agents.episode import Episode, joined
from mlxtune.rows import Example, Row

_SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class Scored:
    """What training keeps of an episode. It holds nothing of the user's, so it can travel.

    `scores` has an entry for each reward, which is NaN if that does not apply. `record` is the
    start of its line in `rollouts.jsonl`.
    """

    examples: list[Example]
    scores: list[float]
    record: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    is_truncated: bool = False
    has_thought: bool = False

    @classmethod
    def of(cls, episode: Episode, scores: list[float], extra: dict[str, Any]) -> Self:
        record = {
            "messages": [*episode.prompt, *episode.messages],
            "prompt_messages": len(episode.prompt),
            "extra": extra,
            "finish_reason": episode.finish_reason,
            "turns": len(episode.samples),
            "calls": episode.calls,
            "failed_calls": episode.failed_calls,
        }
        reply = episode.samples[-1].reply()
        return cls(
            joined(episode.samples),
            scores,
            record,
            episode.text[:_SHOWN_CHARACTERS],
            episode.is_truncated,
            has_thought=bool(reply.reasoning and reply.answer),
        )

    @property
    def sampled_tokens(self) -> int:
        return sum(int(example.weights.sum()) for example in self.examples)

    def as_json(self) -> dict[str, Any]:
        examples = []
        for example in self.examples:
            arrays = {"tokens": example.tokens, "weights": example.weights, **example.extras}
            examples.append({name: array.tolist() for name, array in arrays.items()})
        return vars(self) | {"examples": examples}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), examples=[Example(**each) for each in fields["examples"]])


@dataclass(frozen=True)
class Group:
    """The episodes of the prompt at `origin`, which compete with each other.

    A teacher may read the prompt with a context, as `prompt_for_teacher`.
    """

    origin: str
    prompt: str
    episodes: list[Scored]
    prompt_for_teacher: Row | None = None

    @property
    def scores(self) -> np.ndarray:
        """A line for each episode, and a column for each reward."""
        return np.array([episode.scores for episode in self.episodes])


def rows_of(groups: Sequence[Group]) -> list[Row]:
    """Make a row of each of the groups' examples, without extras."""
    return [
        Row(
            (Example(example.tokens, example.weights),),
            group.origin,
            for_teacher=_for_teacher(group.prompt_for_teacher, example),
        )
        for group in groups
        for episode in group.episodes
        for example in episode.examples
    ]


def _for_teacher(prompt: Row | None, sampled: Example) -> Row | None:
    """Continue the teacher's version of a prompt with the tokens that the student has sampled."""
    if not prompt:
        return None
    tokens = np.append(prompt.examples[0].tokens, sampled.tokens[sampled.weights != 0])
    return replace(prompt, examples=(Example(tokens, np.arange(len(tokens)) >= prompt.length),))


def episode_figures(groups: Sequence[Group], has_turns: bool) -> dict[str, float]:
    """Sum up the episodes' lengths and, if they can have several, their turns and calls."""
    episodes = [episode for group in groups for episode in group.episodes]
    figures = {
        "completion_length": float(np.mean([episode.sampled_tokens for episode in episodes])),
        "truncated_share": float(np.mean([episode.is_truncated for episode in episodes])),
    }
    if has_turns:
        turns, calls, failed_calls = (
            float(np.mean([episode.record[name] for episode in episodes]))
            for name in ("turns", "calls", "failed_calls")
        )
        failed_share = failed_calls / calls if calls else 0.0
        figures |= {"turns": turns, "calls": calls, "failed_calls_share": failed_share}
    return figures


def best_and_worst(groups: Sequence[Group], rewards: np.ndarray) -> dict[str, Any]:
    """Return the fields of a `Completions` event, for the group whose `rewards` differ most."""
    lines = np.ma.masked_invalid(rewards)
    rated = [(line, group) for line, group in zip(lines, groups, strict=True) if line.count()]
    if not rated:
        return {}
    line, group = max(rated, key=lambda pair: pair[0].ptp())
    best, worst = line.argmax(), line.argmin()
    return {
        "row": group.origin,
        "prompt": group.prompt[-_SHOWN_CHARACTERS:],
        "best": group.episodes[best].text,
        "best_reward": float(line[best]),
        "worst": group.episodes[worst].text,
        "worst_reward": float(line[worst]),
    }
