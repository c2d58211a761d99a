"""Turn groups of episodes into the rows that GRPO's loss takes."""

from collections.abc import Sequence

import numpy as np

from mlxtune.objectives.grpo import GRPO
from mlxtune.rl.groups import Group, Scored
from mlxtune.rows import Example, Row

_NEXT_TO_NOTHING = 1e-9  # What a batch counts for in its update if all its tokens are masked.


def is_trained(episode: Scored, objective: GRPO) -> bool:
    return not (episode.is_truncated and objective.mask_truncated_completions)


def policy_rows(
    groups: Sequence[Group], advantages: np.ndarray, objective: GRPO
) -> tuple[list[Row], float]:
    """Return the rows that have a gradient, and the loss's denominator, which counts all rows."""
    episodes = [episode for group in groups for episode in group.episodes]
    origins = [group.origin for group in groups for _ in group.episodes]
    has_sampler = all("sampler" in episode.examples[0].extras for episode in episodes)
    rows = []
    for episode, origin, advantage in zip(episodes, origins, advantages.flat, strict=True):
        for example in episode.examples:
            trained = Example(
                example.tokens,
                example.weights * is_trained(episode, objective),
                advantage=advantage,
                share=np.count_nonzero(example.weights) / episode.sampled_tokens,
                **(example.extras if has_sampler else {}),
            )
            rows.append(Row((trained,), origin))
    count = sum(map(objective.count, rows)) or _NEXT_TO_NOTHING
    rows = [row for row in rows if objective.has_gradient(row)]
    tokens = sum(row.targets for row in rows)
    return [row.with_extras(metric_scale=count / tokens) for row in rows], count
