"""Choose a few episodes of a run for its report, and cut them to a size that a page can hold."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlxtune import notices
from mlxtune.output import rollouts
from mlxtune.output.report.tables import OF_A_DAMAGED_FILE
from mlxtune.output.rollouts import Episode
from mlxtune.text import count, one_line

_POINTS = 5
_MOST_BYTES_READ = 20_000_000  # At each point.
_MOST_PARTS = 100
_LONGEST_PROMPT = 5_000  # In characters, as are the next two.
_LONGEST_EPISODE = 20_000
_LONGEST_LABEL = 80
_MOST_FIGURES = 20  # Of the rewards, and of the extra columns.
_ENDINGS = {"length": "cut off at a limit of tokens", "max_turns": "ended at max_turns"}


@dataclass(frozen=True)
class Part:
    """A piece of a message. Its `kind` is `given`, `reasoning`, `answer`, `call` or `result`."""

    kind: str
    label: str
    text: str


@dataclass(frozen=True)
class ShownEpisode:
    """An episode without the prompt that it shares. `figures` is a table, and `course` a phrase."""

    title: str
    course: str
    figures: list[list[str]]
    parts: list[Part]


@dataclass(frozen=True)
class ShownGroup:
    """The best and the worst episode of a row, or only one if all got the same reward."""

    iteration: int
    row: str
    prompt: list[Part]
    episodes: list[ShownEpisode]


def groups(folder: Path) -> list[ShownGroup]:
    """Return a group for each of a few iterations that span the run, the latest first."""
    path = folder / rollouts.FILE
    try:
        with path.open("rb") as file:
            found = [_most_varied_group(file, iteration) for iteration in _points(file)]
        by_iteration = {group[0]["iter"]: group for group in found}
        return [_shown_group(group) for group in reversed(by_iteration.values())]
    except FileNotFoundError:
        return []
    except OF_A_DAMAGED_FILE as error:
        notices.warn("damaged-rollouts", f"The report leaves out {path} ({error}).")
        return []


def _points(file: BinaryIO) -> list[int]:
    """Return evenly spaced iterations, from the file's first to its last."""
    first = next(rollouts.episodes_from(file, 0), None)
    if not first:
        return []
    spaced = np.linspace(first["iter"], rollouts.last_iteration(file), _POINTS)
    return sorted({round(point) for point in spaced.tolist()})


def _most_varied_group(file: BinaryIO, iteration: int) -> list[Episode]:
    """Return the episodes of the row whose rewards differ most, at or just after an iteration."""
    episodes = rollouts.episodes_from(file, iteration)
    first = next(episodes)
    if first["format_version"] > rollouts.FORMAT_VERSION:
        raise ValueError("it was written by a newer mlxtune")
    by_row = {first["row"]: [first]}
    last_offset = file.tell() + _MOST_BYTES_READ
    for episode in episodes:
        if episode["iter"] != first["iter"] or file.tell() > last_offset:
            break
        by_row.setdefault(episode["row"], []).append(episode)
    return max(by_row.values(), key=_spread)


def _spread(group: Sequence[Episode]) -> float:
    rewards = [episode["reward"] for episode in _rated(group)]
    return max(rewards) - min(rewards) if rewards else -1


def _rated(group: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in group if episode["reward"] is not None]


def _shown_group(group: Sequence[Episode]) -> ShownGroup:
    ranked = sorted(_rated(group), key=lambda episode: episode["reward"]) or group
    if _spread(group) > 0:
        chosen = {f"Best of {len(group)}": ranked[-1], f"Worst of {len(group)}": ranked[0]}
    else:
        chosen = {f"One of {len(group)} with the same reward": ranked[0]}

    # An environment may open each episode in its own way.
    prompts = [episode["messages"][: episode["prompt_messages"]] for episode in chosen.values()]
    shared = []
    for message, other in zip(prompts[0], prompts[-1], strict=False):
        if message != other:
            break
        shared.append(message)
    return ShownGroup(
        iteration=group[0]["iter"],
        row=one_line(str(group[0]["row"]), -_LONGEST_LABEL),
        prompt=_fitted(_parts(shared), _LONGEST_PROMPT),
        episodes=[_shown_episode(name, episode, len(shared)) for name, episode in chosen.items()],
    )


def _shown_episode(name: str, episode: Episode, shared_messages: int) -> ShownEpisode:
    figures = []
    for column, value in [*_first(episode["rewards"]), *_first(episode["extra"])]:
        figures.append([one_line(column, _LONGEST_LABEL), _figure(value)])
    return ShownEpisode(
        title=f"{name}: reward {_figure(episode['reward'])}",
        course=_course(episode),
        figures=figures,
        parts=_fitted(_parts(episode["messages"][shared_messages:]), _LONGEST_EPISODE),
    )


def _first(figures: dict[str, Any]) -> list[tuple[str, Any]]:
    return list(figures.items())[:_MOST_FIGURES]


def _figure(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return one_line(_as_text(value), _LONGEST_LABEL)


def _course(episode: Episode) -> str:
    """Say how an episode went, as in "3 turns, 2 calls (1 failed), ended at max_turns"."""
    phrases = [count(episode["turns"], "turn")]
    if episode["calls"]:
        phrases.append(count(episode["calls"], "call"))
    if episode["failed_calls"]:
        phrases[-1] += f" ({episode['failed_calls']:,} failed)"
    if ending := _ENDINGS.get(episode["finish_reason"]):
        phrases.append(ending)
    return ", ".join(phrases)


def _parts(messages: Sequence[dict[str, Any]]) -> list[Part]:
    return [part for message in messages for part in _parts_of(message)]


def _parts_of(message: dict[str, Any]) -> Iterator[Part]:
    role, content = str(message["role"]), _content(message.get("content"))
    if role == "tool":
        name = message.get("name")
        yield Part("result", f"Result of {name}" if name else "Result", content)
    elif role == "assistant":
        calls = message.get("tool_calls") or []
        if reasoning := message.get("reasoning_content"):
            yield Part("reasoning", "Reasoning", _as_text(reasoning))
        if content or not calls:
            yield Part("answer", "Assistant", content)
        for call in calls:
            function = call.get("function", call)
            arguments = _as_text(function.get("arguments", {}))
            yield Part("call", f"Call of {function.get('name')}", arguments)
    else:
        yield Part("given", role.capitalize(), content)


def _content(content: Any) -> str:
    """Return a message's text. Of a list of pieces, those that are no text show only their type."""
    if not isinstance(content, list):
        return "" if content is None else _as_text(content)
    texts = []
    for piece in content:
        if isinstance(piece, dict) and "type" in piece:
            texts.append(_as_text(piece.get("text", f"[{piece['type']}]")))
        else:
            texts.append(_as_text(piece))
    return "\n".join(texts)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _fitted(parts: list[Part], characters: int) -> list[Part]:
    """Cut the middle out of the longest texts, until all together have so many `characters`."""
    if len(parts) > _MOST_PARTS:
        kept = _MOST_PARTS // 2
        left_out = count(len(parts) - _MOST_PARTS, "more part")
        parts = [*parts[:kept], Part("given", f"[{left_out}]", ""), *parts[-kept:]]
    longest = _longest_allowed([len(part.text) for part in parts], characters)
    return [
        replace(part, label=one_line(part.label, _LONGEST_LABEL), text=_cut(part.text, longest))
        for part in parts
    ]


def _longest_allowed(lengths: Sequence[int], total: int) -> int:
    """Return the greatest length to which texts can be cut, so that they add up to `total`."""
    room = total
    for shorter, length in enumerate(sorted(lengths)):
        share = room // (len(lengths) - shorter)
        if length > share:
            return share
        room -= length
    return total


def _cut(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    kept = most // 2
    left_out = count(len(text) - 2 * kept, "more character")
    return f"{text[:kept]}\n[{left_out}]\n{text[-kept:]}"
