"""The rewards of a run: several graders, whose scores are weighted and added up."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from mlxtune.graders.grader import TrainerState, find_graders


class Rewards:
    """Scores samples with the rewards that the config names, or the `functions` of a program."""

    def __init__(self, config: Config, functions: Sequence[Callable[..., Any]] | None) -> None:
        if functions is not None and (config.rewards or not isinstance(functions, Sequence)):
            raise InputError("rewards should be a list of functions, with none in the config.")
        wanted = functions or config.rewards
        if not wanted:
            raise InputError(
                "objective: grpo needs rewards. Name some, such as rewards: [number] or"
                " rewards: [my_rewards.py:is_right]."
            )
        self._weights = np.array(config.reward_weights or [1.0] * len(wanted))
        if len(self._weights) != len(wanted):
            raise InputError(
                f"reward_weights has {len(self._weights)} entries, but rewards has {len(wanted)}."
                " Give one weight for each."
            )
        self.state = TrainerState()
        self._graders = find_graders(wanted, self.state, "reward")
        self._names = _distinct([grader.name for grader in self._graders])

    def scores(self, cases: Sequence[Case], samples: Sequence[Sample]) -> np.ndarray:
        """Score the samples: a line for each, a column for each grader, NaN where none is given."""
        self.state.logged.clear()
        return np.array([grader.score(cases, samples) for grader in self._graders], float).T

    def of_own_functions(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns of the graders that are not built in, by their names."""
        columns = zip(self._names, self._graders, scores.T, strict=True)
        return {name: column for name, grader, column in columns if not grader.is_built_in}

    def totals(self, scores: np.ndarray) -> np.ndarray:
        """Add up each sample's weighted scores. The total is NaN if no grader applies."""
        return np.where(np.isnan(scores).all(axis=1), np.nan, np.nan_to_num(scores) @ self._weights)

    def figures(self, scores: np.ndarray) -> dict[str, float]:
        """Compute the means and standard deviations of the scores, under TRL's names."""
        figures = _mean_and_std(self.totals(scores), "reward", "reward_std")
        for name, column in zip(self._names, scores.T, strict=True):
            figures |= _mean_and_std(column, f"rewards/{name}/mean", f"rewards/{name}/std")
        return figures


def _distinct(names: list[str]) -> list[str]:
    """Add its place in the list to each name that has come before."""
    return [
        f"{name}_{index + 1}" if name in names[:index] else name for index, name in enumerate(names)
    ]


def _mean_and_std(scores: np.ndarray, mean_name: str, std_name: str) -> dict[str, float]:
    known = scores[~np.isnan(scores)]
    if len(known) == 0:
        return {}
    ddof = 1 if len(known) > 1 else 0
    return {mean_name: float(known.mean()), std_name: float(known.std(ddof=ddof))}
