"""`rollouts.jsonl`: one sampled episode on each line, in the order of their iterations.

The file may have gigabytes, so an iteration is found in it by bisection.
"""

import json
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from mlxtune.errors import MlxtuneError
from mlxtune.output import metrics

FILE = "rollouts.jsonl"
FORMAT_VERSION = 1

Episode = dict[str, Any]


def append(path: Path, iteration: int, episodes: Sequence[Episode]) -> None:
    """Add the episodes of an iteration. If that fails, none of them stays in the file."""
    heading = {"iter": iteration, "format_version": FORMAT_VERSION}
    size_before = path.stat().st_size if path.exists() else 0
    try:
        # JSON spells a lone surrogate just as backslashreplace does.
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            for episode in episodes:
                file.write(_as_line(heading | episode))
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size_before)
        raise MlxtuneError(
            f"{path} lacks the episodes of iteration {iteration:,}: {error.strerror}."
            f" {metrics.remedy_for(error)}"
        ) from None


def rewind(path: Path, done: int) -> None:
    """Cut off the episodes after iteration `done`, and any line that a kill left unfinished."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        file.truncate(_start_of(file, done + 1))


def episodes_from(file: BinaryIO, iteration: int) -> Iterator[Episode]:
    """Yield the episodes of this iteration and of all later ones, without damaged lines."""
    file.seek(_start_of(file, iteration))
    yield from _episodes(file)


def last_iteration(file: BinaryIO) -> int:
    """Return the iteration of the last whole episode, or 0 if there is none."""
    offsets = range(_size(file))
    past_the_last = bisect_left(offsets, True, key=lambda at: _iteration_at(file, at) is None)
    if not past_the_last:
        return 0
    return _iteration_at(file, past_the_last - 1) or 0


def _as_line(episode: Episode) -> str:
    line = json.dumps(metrics.finite(episode), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Python's `splitlines` would break the line at these.
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line + "\n"


def _start_of(file: BinaryIO, iteration: int) -> int:
    """Return the offset just after the last whole episode that came before this iteration."""

    def is_reached(offset: int) -> bool:
        found = _iteration_at(file, offset)
        return found is None or found >= iteration

    offset = bisect_left(range(_size(file)), True, key=is_reached)
    _seek_line(file, offset)
    return file.tell()


def _iteration_at(file: BinaryIO, offset: int) -> int | None:
    """Return the iteration of the first whole episode that begins at or after `offset`."""
    _seek_line(file, offset)
    episode = next(_episodes(file), None)
    return episode["iter"] if episode else None


def _seek_line(file: BinaryIO, offset: int) -> None:
    """Go to the first line that begins at or after `offset`."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()


def _episodes(file: BinaryIO) -> Iterator[Episode]:
    for line in file:
        try:
            episode = json.loads(line)
            is_whole = line.endswith(b"\n") and isinstance(episode["iter"], int)
        except (ValueError, RecursionError, KeyError, TypeError):
            continue
        if is_whole:
            yield episode


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
