"""The rewards of a run: several graders, whose scores are weighted and added up."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.errors import InputError
from mlxtune.generation.sampler import Sample
from mlxtune.graders.grader import TrainerState, find_graders


class Rewards:
    """Those that the config names, or else the `functions` that a program has passed."""

    def __init__(self, config: Config, functions: Sequence[Callable[..., Any]] | None) -> None:
        if functions is not None and (config.rewards or not isinstance(functions, Sequence)):
            raise InputError("rewards should be a list of functions, with none in the config.")
        if not (wanted := functions or config.rewards):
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
        names = [grader.name for grader in self._graders]
        self._names = [name + f"_{n + 1}" * (name in names[:n]) for n, name in enumerate(names)]

    def scores(self, cases: Sequence[Case], samples: Sequence[Sample]) -> np.ndarray:
        """A line for each sample and a column for each grader, with NaN where it does not apply."""
        self.state.logged.clear()
        return np.array([grader.score(cases, samples) for grader in self._graders], float).T

    def of_own_functions(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the columns of the graders that are not built in, by their names."""
        columns = zip(self._names, self._graders, scores.T, strict=True)
        return {name: column for name, grader, column in columns if not grader.is_built_in}

    def totals(self, scores: np.ndarray) -> np.ndarray:
        """NaN where no grader applies."""
        return np.where(np.isnan(scores).all(axis=1), np.nan, np.nan_to_num(scores) @ self._weights)

    def figures(self, scores: np.ndarray) -> dict[str, float]:
        """Means and standard deviations, under TRL's names."""
        columns = {("reward", "reward_std"): self.totals(scores)}
        for name, column in zip(self._names, scores.T, strict=True):
            columns[f"rewards/{name}/mean", f"rewards/{name}/std"] = column
        figures: dict[str, float] = {}
        for (mean, spread), column in columns.items():
            if len(known := column[~np.isnan(column)]):
                figures[mean] = float(known.mean())
                figures[spread] = float(known.std(ddof=len(known) > 1))
        return figures
