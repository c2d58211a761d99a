"""`metrics.jsonl`: one event on each line."""

import dataclasses
import json
import math
from pathlib import Path

from mlxtune.errors import MlxtuneError
from mlxtune.events import Event

FILE = "metrics.jsonl"


def append(path: Path, event: Event) -> None:
    fields = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in dataclasses.asdict(event).items()
    }
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")
    except OSError as error:
        raise MlxtuneError(f"{path}: {error.strerror}. Make room on the disk.") from None


def rewind(path: Path, done: int, validated: bool) -> None:
    """Cut off what a resumed run will report again, and a line that a kill left half written."""
    repeated = {"end", "test"} if validated else {"end", "test", "validation"}
    with path.open("a+b") as file:
        file.seek(0)
        kept = 0
        for line in file:
            try:
                event = json.loads(line)
                again = event["iter"] > done or (
                    event["iter"] == done and event["event"] in repeated
                )
            except (ValueError, KeyError, TypeError):
                again = False  # Not ours to judge, unless it is the torn end.
            if again or not line.endswith(b"\n"):
                break
            kept += len(line)
        file.truncate(kept)
