"""`metrics.jsonl`: one event on each line."""

import dataclasses
import errno
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxtune.errors import MlxtuneError
from mlxtune.events import Event

FILE = "metrics.jsonl"


def append(path: Path, event: Event) -> None:
    line = json.dumps(finite(dataclasses.asdict(event))).encode() + b"\n"
    try:
        with path.open("a+b") as file:
            # A line that a full disk left unfinished must not take this one with it.
            is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)
    except OSError as error:
        raise MlxtuneError(f"{path}: {error.strerror}. {remedy_for(error)}") from None


def remedy_for(error: OSError) -> str:
    """Say what to do about a failure to write into a run's folder."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Make room on the disk."
    return "Check that the run's folder is still there, and can be written to."


def read(path: Path) -> list[dict[str, Any]]:
    """Return the events, without any line that a full disk has torn."""
    found = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                found.append(json.loads(line))
    return found


def rewind(path: Path, done: int, repeated: set[str]) -> None:
    """Cut off what a resumed run will report again, and torn lines at the end of the rest.

    That is all after iteration `done`, and the `repeated` kinds of events at that iteration.
    """
    with path.open("a+b") as file:
        file.seek(0)
        kept_bytes = read_bytes = 0
        for line in file:
            read_bytes += len(line)
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                continue  # It stays only if a line after it does.
            if _comes_again(event, done, repeated) or not line.endswith(b"\n"):
                break
            kept_bytes = read_bytes
        file.truncate(kept_bytes)


def _comes_again(event: Any, done: int, repeated: set[str]) -> bool:
    try:
        return event["iter"] > done or (event["iter"] == done and event["event"] in repeated)
    except (KeyError, TypeError):
        return False  # Someone else wrote it.


def finite(value: Any) -> Any:
    """Replace each NaN and infinity within a value by None, since JSON has neither."""
    if isinstance(value, dict):
        return {name: finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
