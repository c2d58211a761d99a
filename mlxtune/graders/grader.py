"""Find a grader by its name: a built-in one, or a function in a user's file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlxtune.agents.environment import Environments
from mlxtune.agents.episode import Episode
from mlxtune.config import Config
from mlxtune.errors import InputError, near_miss
from mlxtune.graders.builtin import BUILT_IN
from mlxtune.graders.own_function import OwnFunction, Scores, TrainerState
from mlxtune.user_code.files import UserFiles, is_code, name_of


@dataclass(frozen=True)
class Grader:
    """A metric or a reward. `score` gives a number for each episode, or None where it has none."""

    name: str
    score: Callable[[Sequence[Episode]], Scores]
    is_built_in: bool = False


def metric_flags(config: Config) -> list[str] | None:
    """Return the words that `mlxtune eval RUN` needs after it, to score a run with this config.

    Code runs only if the command names it. The result is None if no command can do that, because
    the rewards are functions that a program passed.
    """
    if not config.method.has_rewards:
        return []
    if not config.rewards:
        return [] if has_only_environment_reward(config) else None
    if any(is_code(name) for name in config.rewards):
        return ["--metric", *dict.fromkeys(config.rewards)]
    return []


def has_only_environment_reward(config: Config) -> bool:
    """Tell whether a run has an environment, and no reward function beside it."""
    has_functions = bool(config.rewards) or "rewards" in config.run_record.passed_from_python
    return config.has_environment and not has_functions


def find_graders(
    wanted: Sequence[str | Callable[..., Any]],
    state: TrainerState | None = None,
    kind: str = "metric",
    files: UserFiles | None = None,
) -> list[Grader]:
    """Return a grader for each function, built-in name or `FILE.py:FUNCTION`.

    Such a file is run, unless it is among the `files` that have run. `kind` is what messages call
    a grader.
    """
    state = state or TrainerState()
    files = files or UserFiles()
    names = [each if isinstance(each, str) else name_of(each) for each in wanted]
    short_names = [name.rpartition(":")[2] for name in names]
    graders = []
    for given, name, short_name in zip(wanted, names, short_names, strict=True):
        if isinstance(given, str) and not is_code(given):
            graders.append(_built_in(given, kind))
            continue
        function = files.find(given) if isinstance(given, str) else given
        if not callable(function):
            place = name.rpartition(":")[0] or f"{kind}s"
            raise InputError(f"{place} has no function {short_name}. Check its name.")
        is_ambiguous = short_names.count(short_name) > 1
        own = OwnFunction(name, function, state)
        graders.append(Grader(name if is_ambiguous else short_name, own.score))
    return graders


def environment_grader(environments: Environments) -> Grader:
    """Return the grader that asks each episode's environment for its reward."""

    def score(episodes: Sequence[Episode]) -> Scores:
        return [each.environment.reward() if each.environment else None for each in episodes]

    return Grader(environments.name, score, is_built_in=True)


def _built_in(name: str, kind: str) -> Grader:
    if name not in BUILT_IN:
        meant = near_miss(name, BUILT_IN)
        hint = f" Did you mean {meant}?" if meant else ""
        raise InputError(
            f"There is no {kind} {name}.{hint} Choose from {', '.join(BUILT_IN)}, or name your"
            " own as FILE.py:FUNCTION."
        )

    def score(episodes: Sequence[Episode]) -> Scores:
        scores: Scores = []
        for episode in episodes:
            # A row's call is the first thing to do, and its answer the last.
            sample = episode.samples[0 if name == "tool_call" else -1]
            verdict = BUILT_IN[name](sample.reply(episode.tools), episode.case)
            scores.append(None if verdict is None else float(verdict))
        return scores

    return Grader(name, score, is_built_in=True)
