"""The rewards of a run: several graders, whose scores are weighted and added up."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlxtune import notices
from mlxtune.agents.environment import Environments
from mlxtune.agents.episode import Episode
from mlxtune.config import Config
from mlxtune.errors import InputError
from mlxtune.graders.grader import TrainerState, environment_grader, find_graders

NO_REWARDS = (
    "objective: grpo needs rewards. Name some, such as rewards: [number] or"
    " rewards: [my_rewards.py:is_right], or an environment that has step or get_reward."
)


class Rewards:
    """Scores episodes with the rewards that the config names, or the `functions` of a program.

    An environment's own reward comes last, with the weight 1. It is false if it has no reward.
    """

    def __init__(
        self,
        config: Config,
        functions: Sequence[Callable[..., Any]] | None,
        environments: Environments,
    ) -> None:
        if functions is not None and (config.rewards or not isinstance(functions, Sequence)):
            raise InputError("rewards should be a list of functions, with none in the config.")
        wanted = functions or config.rewards or ()
        weights = list(config.reward_weights or [1.0] * len(wanted))
        if len(weights) != len(wanted):
            raise InputError(
                f"reward_weights has {len(weights)} entries, but rewards has {len(wanted)}."
                " Give one weight for each."
            )
        self.state = TrainerState()
        self._graders = find_graders(wanted, self.state, "reward", environments.files)
        if environments.gives_reward:
            self._graders.append(environment_grader(environments))
            weights.append(1.0)
        self._weights = np.array(weights)
        self._names = _distinct([grader.name for grader in self._graders])
        self._once = notices.Once()

    def __bool__(self) -> bool:
        return bool(self._graders)

    def scores(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Score the episodes: a line for each, a column for each grader, NaN where none applies."""
        self.state.logged.clear()
        self.state.extras.clear()
        return np.array([grader.score(episodes) for grader in self._graders], float).T

    def extras(self, count: int) -> list[dict[str, Any]]:
        """Return what `log_extra` was given for each of the `count` episodes last scored."""
        columns = {}
        for name, values in self.state.extras.items():
            if len(values) == count:
                columns[name] = values
            else:
                self._once.warn(
                    f"log-extra-{name}",
                    f"log_extra got {len(values):,} values of {name} for {count:,} completions, so"
                    " they are not kept. Give it a list with one value for each.",
                )
        return [{name: values[n] for name, values in columns.items()} for n in range(count)]

    def by_name(self, scores: Sequence[float]) -> dict[str, float | None]:
        """Name one episode's scores."""
        return dict(zip(self._names, map(known_or_none, scores), strict=True))

    def of_own_functions(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns of the graders that are not built in, by their names."""
        columns = zip(self._names, self._graders, scores.T, strict=True)
        return {name: column for name, grader, column in columns if not grader.is_built_in}

    def totals(self, scores: np.ndarray) -> np.ndarray:
        """Add up each episode's weighted scores. The total is NaN if no grader applies."""
        return np.where(np.isnan(scores).all(axis=1), np.nan, np.nan_to_num(scores) @ self._weights)

    def figures(self, scores: np.ndarray) -> dict[str, float]:
        """Compute the means and standard deviations of the scores, under TRL's names."""
        figures = mean_and_std(self.totals(scores), "reward", "reward_std")
        for name, column in zip(self._names, scores.T, strict=True):
            figures |= mean_and_std(column, f"rewards/{name}/mean", f"rewards/{name}/std")
        return figures


def _distinct(names: list[str]) -> list[str]:
    """Add its place in the list to each name that has come before."""
    return [
        f"{name}_{index + 1}" if name in names[:index] else name for index, name in enumerate(names)
    ]


def known_or_none(score: float) -> float | None:
    return None if np.isnan(score) else float(score)


def mean_and_std(scores: np.ndarray, mean_name: str, std_name: str) -> dict[str, float]:
    known = scores[~np.isnan(scores)]
    if len(known) == 0:
        return {}
    ddof = 1 if len(known) > 1 else 0
    return {mean_name: float(known.mean()), std_name: float(known.std(ddof=ddof))}
