"""Prepare rows for episodes with tools, and sum up how those went."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from mlxtune import notices
from mlxtune.agents.episode import Episode
from mlxtune.data.cases import Case
from mlxtune.text import count


def before_its_calls(case: Case) -> Case:
    """Take the row's own calls and their results off the prompt, for the model to make them.

    The case's `tokens` stay as they were, since a transcript with tools makes its own.
    """
    if isinstance(case.prompt, str) or case.calls or case.prompt[-1]["role"] != "tool":
        return case
    prompt = list(case.prompt)
    while len(prompt) > 1 and prompt[-1]["role"] in ("assistant", "tool"):
        prompt.pop()
    return replace(case, prompt=prompt)


def episode_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the mean numbers of turns and calls, and the share of the calls that failed."""
    calls = sum(each.calls for each in episodes)
    return {
        "turns": fmean(len(each.samples) for each in episodes),
        "calls": calls / len(episodes),
        "failed_calls_share": sum(each.failed_calls for each in episodes) / max(calls, 1),
    }


def note_unfinished_episodes(name: str, episodes: Sequence[Episode]) -> None:
    """Warn of episodes that ran out of turns, or of room between two answers."""
    out_of_turns = sum(each.finish_reason == "max_turns" for each in episodes)
    out_of_room = sum(
        each.finish_reason == "length" and each.samples[-1].finish_reason == "stop"
        for each in episodes
    )
    for number, limit in ((out_of_turns, "--max-turns"), (out_of_room, "--max-seq-length")):
        if number:
            notices.warn(
                "episode-cut", f"{name} did not finish {count(number, 'episode')} within {limit}."
            )
