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
    fields = finite(dataclasses.asdict(event))
    try:
        with path.open("a+b") as file:
            # A line that a full disk left unfinished must not take this one with it.
            is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * is_torn + json.dumps(fields).encode() + b"\n")
    except OSError as error:
        remedy = "Check that the run's folder is still there, and can be written to."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Make room on the disk."
        raise MlxtuneError(f"{path}: {error.strerror}. {remedy}") from None


def read(path: Path) -> list[dict[str, Any]]:
    """The events, less any line that a full disk has torn."""
    found = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                found.append(json.loads(line))
    return found


def rewind(path: Path, done: int, repeated: set[str]) -> None:
    """Cut off what a resumed run will report again, and torn lines at the end of the rest."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = read = 0
        for line in file:
            read += len(line)
            try:
                event = json.loads(line)
                again = event["iter"] > done or (
                    event["iter"] == done and event["event"] in repeated
                )
            except (ValueError, RecursionError):
                continue  # It stays only if a line after it does.
            except (KeyError, TypeError):
                again = False  # Someone else wrote it.
            if again or not line.endswith(b"\n"):
                break
            kept = read
        file.truncate(kept)


def finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null."""
    if isinstance(value, dict):
        return {name: finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
